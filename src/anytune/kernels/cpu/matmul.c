// out (+)= alpha * a @ b in fp32, where b may be stored as fp32, bf16 or NF4.
//
// A block of b is decoded straight into the order in which the inner loop reads it, and stays in the core's own
// cache while every row of a passes by. So a weight is read once, in its stored form, and no fp32 or packed copy
// of it exists. The order of each sum does not depend on the number of threads.
#ifdef ELEMENT_FP32
#include "nf4.h"

// A tile of out fills the registers: 12 of AVX2's 16, and 24 of the 32 that AVX-512 and Arm have.
#define TILE_ROWS 6
#if LANES == 16 || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#define TILE_COLUMNS (TILE_VECTORS * LANES)
// A block of b takes about half of the second-level cache.
#define BLOCK_DEPTH 576
#define BLOCK_COLUMNS (LANES == 16 ? 192 : 96)
// Waking the other threads costs more than this many products.
#define WORTH_THREADS 500000

enum { FP32, BF16, NF4 };

typedef struct {
    const void *values;
    int64_t kind, stride;
    nf4_weight nf4;
} stored_matrix;

// A run of one stored row, in place or else decoded into `room`.
INLINE const float *read_run(const stored_matrix *b, int64_t row, int64_t column, int64_t count, float *room) {
    int64_t first = row * b->stride + column;
    if (b->kind == FP32) return (const float *)b->values + first;
    if (b->kind == NF4) {
        nf4_read(room, &b->nf4, first, count);
    } else {
        const uint16_t *halves = (const uint16_t *)b->values + first;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) room[i] = float_from_bits((uint32_t)halves[i] << 16);
    }
    return room;
}

// Runs are too short for the processor to learn where the next one lies.
INLINE void prefetch_run(const stored_matrix *b, int64_t row, int64_t column, int64_t count) {
    int64_t bits = b->kind == FP32 ? 32 : b->kind == BF16 ? 16 : 4;
    const char *start = (const char *)b->values + (row * b->stride + column) * bits / 8;
    for (int64_t byte = 0; byte < count * bits / 8 + 63; byte += 64) __builtin_prefetch(start + byte, 0, 2);
}

// block[panel][depth][TILE_COLUMNS] from b stored as [k, n], zero beyond the last column.
static void pack_rows(float *block, const stored_matrix *b, int64_t k0, int64_t depth, int64_t n0, int64_t columns) {
    float room[BLOCK_COLUMNS] __attribute__((aligned(64)));
    for (int64_t p = 0; p < depth; p++) {
        prefetch_run(b, k0 + p + 8, n0, columns);
        const float *run = read_run(b, k0 + p, n0, columns, room);
        int64_t j = 0;
        for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS)
            for (int v = 0; v < TILE_VECTORS; v++)
                ((vector *)(block + j * depth + p * TILE_COLUMNS))[v] = ((const vector *)(run + j))[v];
        for (int64_t i = 0; j < columns && i < TILE_COLUMNS; i++)
            block[j * depth + p * TILE_COLUMNS + i] = j + i < columns ? run[j + i] : 0;
    }
}

// Eight floats, which a CPU with narrower vectors takes as two. These shuffles are one instruction each on x86.
typedef float octet __attribute__((vector_size(32), aligned(4), may_alias));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(32)))){__VA_ARGS__})
#endif
#define LOW(a, b) SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13)
#define HIGH(a, b) SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15)
#define FIRST_HALVES(a, b) SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11)
#define SECOND_HALVES(a, b) SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15)

// to[p, i] = runs[i][at + p], for eight of each.
INLINE void transpose(float *to, const float *const *runs, int64_t at) {
    octet quads[2][4];
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
        octet r0 = *(const octet *)(runs[4 * half] + at), r1 = *(const octet *)(runs[4 * half + 1] + at);
        octet r2 = *(const octet *)(runs[4 * half + 2] + at), r3 = *(const octet *)(runs[4 * half + 3] + at);
        octet even_low = LOW(r0, r2), even_high = HIGH(r0, r2), odd_low = LOW(r1, r3), odd_high = HIGH(r1, r3);
        quads[half][0] = LOW(even_low, odd_low), quads[half][1] = HIGH(even_low, odd_low);
        quads[half][2] = LOW(even_high, odd_high), quads[half][3] = HIGH(even_high, odd_high);
    }
#pragma GCC unroll 4
    for (int p = 0; p < 4; p++) {
        *(octet *)(to + p * TILE_COLUMNS) = FIRST_HALVES(quads[0][p], quads[1][p]);
        *(octet *)(to + (p + 4) * TILE_COLUMNS) = SECOND_HALVES(quads[0][p], quads[1][p]);
    }
}

// The same block from b stored as [n, k].
static void pack_columns(float *block, const stored_matrix *b, int64_t k0, int64_t depth, int64_t n0,
                         int64_t columns) {
    static const float zeros[BLOCK_DEPTH];
    float room[8][BLOCK_DEPTH] __attribute__((aligned(64)));
    for (int64_t j = 0; j < CEIL_DIV(columns, TILE_COLUMNS) * TILE_COLUMNS; j += 8) {
        const float *runs[8];
        for (int i = 0; i < 8; i++) {
            prefetch_run(b, n0 + j + i + 4, k0, depth);
            runs[i] = j + i < columns ? read_run(b, n0 + j + i, k0, depth, room[i]) : zeros;
        }
        float *to = block + j / TILE_COLUMNS * TILE_COLUMNS * depth + j % TILE_COLUMNS;
        int64_t p = 0;
        for (; p + 8 <= depth; p += 8) transpose(to + p * TILE_COLUMNS, runs, p);
        for (; p < depth; p++)
            for (int i = 0; i < 8; i++) to[p * TILE_COLUMNS + i] = runs[i][p];
    }
}

// One tile, summed in registers. `rows` and `vectors` are constants wherever it is inlined.
INLINE void multiply_tile(int rows, int vectors, float *out, int64_t out_stride, const float *a, int64_t a_row,
                          int64_t a_column, const float *panel, int64_t depth, float alpha, int accumulate) {
    vector sums[TILE_ROWS][TILE_VECTORS];
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            __builtin_prefetch(out + i * out_stride + v * LANES, 1);
            sums[i][v] = (vector){0};
        }
    // Unrolled, this loop runs out of registers.
#pragma GCC unroll 1
    for (int64_t p = 0; p < depth; p++) {
        vector b[TILE_VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) b[v] = ((const vector *)(panel + p * TILE_COLUMNS))[v];
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            float factor = a[i * a_row + p * a_column];
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sums[i][v] += factor * b[v];
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            vector *to = (vector *)(out + i * out_stride) + v;
            *to = accumulate ? *to + alpha * sums[i][v] : alpha * sums[i][v];
        }
}

// Some rows of a against a whole block.
INLINE void multiply_strip(int rows, float *out, int64_t out_stride, const float *a, int64_t a_row, int64_t a_column,
                           const float *block, int64_t depth, int64_t columns, float alpha, int accumulate) {
    int64_t j = 0;
    for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS)
        multiply_tile(rows, TILE_VECTORS, out + j, out_stride, a, a_row, a_column, block + j * depth, depth, alpha,
                      accumulate);
    for (const float *panel = block + j * depth; j < columns; j += LANES, panel += LANES) {
        float edge[TILE_ROWS * LANES];
        multiply_tile(rows, 1, edge, LANES, a, a_row, a_column, panel, depth, alpha, 0);
        for (int i = 0; i < rows; i++)
            for (int64_t lane = 0; lane < MIN(LANES, columns - j); lane++) {
                float *to = out + i * out_stride + j + lane;
                *to = accumulate ? *to + edge[i * LANES + lane] : edge[i * LANES + lane];
            }
    }
}

INLINE void multiply_block(float *out, int64_t out_stride, const float *a, int64_t a_row, int64_t a_column,
                           int64_t rows, const float *block, int64_t depth, int64_t columns, float alpha,
                           int accumulate) {
    int64_t i = 0;
#define STRIPS(height)                                                                                  \
    for (; i + height <= rows; i += height)                                                             \
    multiply_strip(height, out + i * out_stride, out_stride, a + i * a_row, a_row, a_column, block, depth, \
                   columns, alpha, accumulate)
    STRIPS(TILE_ROWS);
    STRIPS(4);
    STRIPS(1);
}

// a is [m, k] with any strides, and k is at least 1. b is stored as [k, n], or with `transposed` as [n, k].
void matmul(int64_t threads, float *out, int64_t out_stride, const float *a, int64_t a_row, int64_t a_column, int64_t m,
            int64_t n, int64_t k, float alpha, int64_t accumulate, int64_t transposed, int64_t kind, int64_t stride,
            const void *values, const float *codes, const uint8_t *scales, const float *scale_codes,
            const float *group_scales, float offset) {
    stored_matrix b = {values, kind, stride, {values, scales, codes, scale_codes, group_scales, offset}};
    if (m * n * k < WORTH_THREADS) threads = 1;
    // A task is a range of columns. Rows are split only when there are too few columns to go round, since each
    // range of rows decodes b again.
    int64_t panels = CEIL_DIV(n, TILE_COLUMNS), strips = CEIL_DIV(m, TILE_ROWS);
    int64_t across = CEIL_DIV(n, BLOCK_COLUMNS), down = 1;
    if (n >= 48 * threads || m < n) across = MIN(CEIL_DIV(across, threads) * threads, panels);
    if (across < threads) down = MIN(CEIL_DIV(threads, across), strips);
    int64_t slices = CEIL_DIV(k, BLOCK_DEPTH), slice = CEIL_DIV(CEIL_DIV(k, slices), 16) * 16;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < across * down; task++) {
        static _Thread_local float block[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
        int64_t column = task % across, row = task / across;
        int64_t n0 = panels * column / across * TILE_COLUMNS, m0 = strips * row / down * TILE_ROWS;
        int64_t columns = MIN(panels * (column + 1) / across * TILE_COLUMNS, n) - n0;
        int64_t rows = MIN(strips * (row + 1) / down * TILE_ROWS, m) - m0;
        for (int64_t k0 = 0; k0 < k; k0 += slice) {
            int64_t depth = MIN(slice, k - k0), adds = accumulate || k0;
            (transposed ? pack_columns : pack_rows)(block, &b, k0, depth, n0, columns);
            float *to = out + m0 * out_stride + n0;
            const float *from = a + m0 * a_row + k0 * a_column;
            // The usual stride gets code of its own.
            if (a_column == 1)
                multiply_block(to, out_stride, from, a_row, 1, rows, block, depth, columns, alpha, adds);
            else
                multiply_block(to, out_stride, from, a_row, a_column, rows, block, depth, columns, alpha, adds);
        }
    }
}
#endif
