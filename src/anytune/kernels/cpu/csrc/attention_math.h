// The arithmetic on attention's tiles: small matmuls, powers of two, and moves between layouts.
#pragma once
#include "element.h"
#include "vector.h"

// A matmul keeps ROWS rows of a strip of its result in registers.
#define ROWS 6
#define STRIP (2 * LANES)
#define EACH_HALF _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++)
#define AT(address) (((vector *)(address))[half])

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

INLINE void multiply_rows(int rows, float *c, int64_t c_row, matrix a, const float *b, int64_t b_row, int64_t depth,
                          int adds) {
    vector sums[ROWS][2];
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) EACH_HALF sums[i][half] = (vector){0};
    // Each pointer reaches three rows by x86's addressing modes, so the loop has few scalar instructions.
    const float *upper = a.values, *lower = a.values + 3 * a.row;
    // Unrolled, this loop runs out of registers.
#pragma GCC unroll 1
    for (int64_t p = 0; p < depth; p++, upper += a.column, lower += a.column, b += b_row) {
        vector left = ((const vector *)b)[0], right = ((const vector *)b)[1];
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            float factor = (i < 3 ? upper : lower)[i % 3 * a.row];
            sums[i][0] += factor * left, sums[i][1] += factor * right;
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++)
        EACH_HALF {
            if (adds) sums[i][half] += AT(c + i * c_row);
            AT(c + i * c_row) = sums[i][half];
        }
}

// c[rows, STRIP] (+)= a[rows, depth] @ b[depth, STRIP].
INLINE void multiply(int64_t rows, float *c, int64_t c_row, matrix a, const float *b, int64_t b_row, int64_t depth,
                     int adds) {
#define WHILE_THERE_ARE(height)                                                                    \
    for (; rows >= height; rows -= height, c += height * c_row, a.values += height * a.row) \
    multiply_rows(height, c, c_row, a, b, b_row, depth, adds)
    WHILE_THERE_ARE(ROWS);
    WHILE_THERE_ARE(4);
    WHILE_THERE_ARE(2);
    WHILE_THERE_ARE(1);
}

// to[:dim] = from * factor, and zero to the end of the strip.
INLINE void load_row(float *to, const element *from, int64_t dim, float factor) {
#pragma omp simd
    for (int64_t d = 0; d < dim; d++) to[d] = upcast(from[d]) * factor;
    for (int64_t d = dim; d % STRIP; d++) to[d] = 0;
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
