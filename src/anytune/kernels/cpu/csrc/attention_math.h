// The arithmetic on attention's tiles: small matmuls, powers of two, and moves between layouts.
#pragma once
#include "element.h"
#include "vector.h"

// A matmul keeps ROWS rows of a strip of its result in registers: 12 of AVX2's 16, and 24 of the 32 of AVX-512 or NEON.
#define ROWS (LANES == 16 ? 8 : 6)
#define VECTORS (REGISTERS * 3 / 4 / ROWS)
#define STRIP (VECTORS * LANES)
#define EACH_VECTOR _Pragma("GCC unroll 4") for (int v = 0; v < VECTORS; v++)
#define AT(address) (((vector *)(address))[v])

typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

INLINE vector splat(float value) { return value - (vector){0}; }

INLINE vector where(integers mask, vector yes, vector no) {
    return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

// 2^x for x up to about 0. As with `exp_negative`, NaN stays NaN and the smallest results are zero.
INLINE vector power_of_two(vector x) {
    vector shifted = x + TO_EXPONENT, r = x - (shifted - TO_EXPONENT);
    return (vector)(~(x < -86.0f) & (integers)(SMALL_POWER(r) * (vector)((words)shifted << 23)));
}

// Near zero, where most scores of a wide cap lie, the form with exp would lose digits.
INLINE float soft_capped(float score, float cap) {
    float x = score * (1 / cap), square = x * x;
    float series = 1 + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
    return square < 0.0625f ? score * series : cap * (2 * sigmoid(2 * x) - 1);
}

// A matrix with any strides.
typedef struct {
    const float *values;
    int64_t row, column;
} matrix;

// c[rows, vectors * LANES] (+)= a[rows, depth] @ b.
typedef struct {
    float *c;
    int64_t c_row;
    matrix a;
    const float *b;
    int64_t b_row, depth, adds;
    // Unless `ahead` is 0, what lies so many floats after a is fetched meanwhile, `step` floats further at each depth.
    int64_t ahead, step;
} small_product;

#define EACH_SUM \
    _Pragma("GCC unroll 8") for (int i = 0; i < rows; i++) _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++)

INLINE void multiply_rows(int rows, int vectors, small_product x) {
    vector sums[8][4];
    EACH_SUM sums[i][v] = (vector){0};
    // Each pointer reaches three rows by x86's addressing modes, so the loop has few scalar instructions.
    const float *threes[] = {x.a.values, x.a.values + 3 * x.a.row, x.a.values + 6 * x.a.row};
    // Unrolled, this loop runs out of registers.
#pragma GCC unroll 1
    for (int64_t p = 0; p < x.depth; p++, x.b += x.b_row) {
        if (x.ahead) __builtin_prefetch(x.a.values + x.ahead + p * x.step, 0, 2);
        EACH_SUM sums[i][v] += threes[i / 3][i % 3 * x.a.row] * AT(x.b);
        threes[0] += x.a.column, threes[1] += x.a.column, threes[2] += x.a.column;
    }
    EACH_SUM {
        if (x.adds) sums[i][v] += AT(x.c + i * x.c_row);
        AT(x.c + i * x.c_row) = sums[i][v];
    }
}

// `vectors` is a constant wherever this is inlined.
INLINE void multiply(int64_t rows, int vectors, small_product x) {
#define WHILE_THERE_ARE(height)                                                                     \
    for (; rows >= height; rows -= height, x.c += height * x.c_row, x.a.values += height * x.a.row) \
    multiply_rows(height, vectors, x)
    WHILE_THERE_ARE((vectors == VECTORS ? ROWS : 6));
    WHILE_THERE_ARE(4);
    WHILE_THERE_ARE(2);
    WHILE_THERE_ARE(1);
}

// to[:dim] = from * factor, and zero to the end of a pair of vectors.
INLINE void load_row(float *to, const element *from, int64_t dim, float factor) {
#pragma omp simd
    for (int64_t d = 0; d < dim; d++) to[d] = upcast(from[d]) * factor;
    for (int64_t d = dim; d % (2 * LANES); d++) to[d] = 0;
}

INLINE void store_row(element *to, const float *from, int64_t dim, float factor) {
#pragma omp simd
    for (int64_t d = 0; d < dim; d++) to[d] = downcast(from[d] * factor);
}

// to[column, row] = from[row, column], with a stride for each. Both sizes are multiples of 8.
static void flip(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += 8) {
        const float *runs[8];
        for (int i = 0; i < 8; i++) runs[i] = from + (row + i) * from_stride;
        for (int64_t at = 0; at < columns; at += 8) transpose(to + at * to_stride + row, to_stride, runs, at);
    }
}
