// A tile of fp32 sums in registers. `rows` and `vectors` are constants wherever these functions are inlined.
#pragma once
#include "product.h"

#define EACH_ROW _Pragma("GCC unroll 6") for (int i = 0; i < rows; i++)
#define EACH_VECTOR _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++)
// The floats in a cache line.
#define LINE 16

typedef vector tile[TILE_ROWS][TILE_VECTORS];

// Rows of a left operand, and the columns of a right one that they meet.
typedef struct {
    const float *a, *b;
    int64_t a_row, a_column, b_row, depth;
} operands;

// Adds the products at one depth.
INLINE void add_step(int rows, int vectors, tile sums, const float *a, int64_t a_row, const float *b) {
    vector right[TILE_VECTORS];
    EACH_VECTOR right[v] = ((const vector *)b)[v];
    EACH_ROW {
        float left = a[i * a_row];
        EACH_VECTOR sums[i][v] += left * right[v];
    }
}

INLINE void add_product(int rows, int vectors, tile sums, operands x) {
    // Unrolled, this loop runs out of registers.
#pragma GCC unroll 1
    for (int64_t p = 0; p < x.depth; p++)
        add_step(rows, vectors, sums, x.a + p * x.a_column, x.a_row, x.b + p * x.b_row);
}

// The same for dense rows. Meanwhile it fetches the rows that lie `ahead` floats further on.
INLINE void add_product_fetching(int rows, int vectors, tile sums, operands x, int64_t ahead) {
    for (; x.depth >= LINE; x.depth -= LINE, x.a += LINE, x.b += LINE * x.b_row) {
        EACH_ROW __builtin_prefetch(x.a + ahead + i * x.a_row, 0, 2);
        add_product(rows, vectors, sums, (operands){x.a, x.b, x.a_row, 1, x.b_row, LINE});
    }
    add_product(rows, vectors, sums, x);
}
