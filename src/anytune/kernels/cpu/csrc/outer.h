// The inner loops of an outer product, in which `x.a` is [tokens, ranks] and `x.b` is [tokens, columns].
#pragma once
#include "tile.h"

INLINE void add_outer_tile(int rows, int vectors, float *totals, int64_t stride, operands x, int64_t ahead) {
    tile sums;
    EACH_ROW EACH_VECTOR sums[i][v] = ((vector *)(totals + i * stride))[v];
#pragma GCC unroll 1
    for (int64_t p = 0; p < x.depth; p++, x.a += x.a_column, x.b += x.b_row) {
        for (int line = 0; ahead && line < vectors * LANES; line += LINE) __builtin_prefetch(x.b + ahead + line, 0, 2);
        add_step(rows, vectors, sums, x.a, 1, x.b);
    }
    EACH_ROW EACH_VECTOR((vector *)(totals + i * stride))[v] = sums[i][v];
}

// totals[ranks, vectors * LANES] += x.a' x.b. Unless `ahead` is 0, it fetches what lies so many floats after x.b.
INLINE void add_outer_panel(int vectors, float *totals, int64_t stride, operands x, int64_t ranks, int64_t ahead) {
#define TILES(rows)                                                            \
    for (; ranks >= rows; ranks -= rows, x.a += rows, totals += rows * stride) \
    add_outer_tile(rows, vectors, totals, stride, x, ahead)
    TILES(6);
    TILES(4);
    TILES(1);
}
