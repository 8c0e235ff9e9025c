// out (+)= alpha * (a @ b + scale * low @ up) in fp32, where b may be stored as fp32, bf16, NF4 or int8. The
// second product is an adapter's, and joins each sum while that is still in a register.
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
#define MAX_RANK 64
// Waking the other threads is worth it only above this many products.
#define WORTH_THREADS 500000

enum { FP32, BF16, NF4, INT8 };

typedef struct {
    const void *values;
    int64_t kind, stride;
    nf4_weight nf4;
    const float *row_scales;
} stored_matrix;

// A run of one stored row, in place or else decoded into `scratch`.
INLINE const float *read_run(const stored_matrix *b, int64_t row, int64_t column, int64_t count, float *scratch) {
    int64_t first = row * b->stride + column;
    if (b->kind == FP32) return (const float *)b->values + first;
    if (b->kind == NF4) {
        nf4_read(scratch, &b->nf4, first, count);
    } else if (b->kind == INT8) {
        const int8_t *bytes = (const int8_t *)b->values + first;
        float scale = b->row_scales[row];
#pragma omp simd
        for (int64_t i = 0; i < count; i++) scratch[i] = bytes[i] * scale;
    } else {
        const uint16_t *halves = (const uint16_t *)b->values + first;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) scratch[i] = float_from_bits((uint32_t)halves[i] << 16);
    }
    return scratch;
}

// Runs are too short for the processor to learn where the next one lies.
INLINE void prefetch_run(const stored_matrix *b, int64_t row, int64_t column, int64_t count) {
    int64_t bits = b->kind == FP32 ? 32 : b->kind == BF16 ? 16 : b->kind == INT8 ? 8 : 4;
    const char *start = (const char *)b->values + (row * b->stride + column) * bits / 8;
    for (int64_t byte = 0; byte < count * bits / 8 + 63; byte += 64) __builtin_prefetch(start + byte, 0, 2);
}

// block[panel][depth][TILE_COLUMNS] from b stored as [k, n], zero beyond the last column.
static void pack_rows(float *block, const stored_matrix *b, int64_t k0, int64_t depth, int64_t n0, int64_t columns) {
    float scratch[BLOCK_COLUMNS] __attribute__((aligned(64)));
    for (int64_t p = 0; p < depth; p++) {
        prefetch_run(b, k0 + p + 8, n0, columns);
        const float *run = read_run(b, k0 + p, n0, columns, scratch);
        int64_t j = 0;
        for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS)
            for (int v = 0; v < TILE_VECTORS; v++)
                ((vector *)(block + j * depth + p * TILE_COLUMNS))[v] = ((const vector *)(run + j))[v];
        for (int64_t i = 0; j < columns && i < TILE_COLUMNS; i++)
            block[j * depth + p * TILE_COLUMNS + i] = j + i < columns ? run[j + i] : 0;
    }
}

// The same block from b stored as [n, k].
static void pack_columns(float *block, const stored_matrix *b, int64_t k0, int64_t depth, int64_t n0,
                         int64_t columns) {
    static const float zeros[BLOCK_DEPTH];
    float scratch[8][BLOCK_DEPTH] __attribute__((aligned(64)));
    for (int64_t j = 0; j < CEIL_DIV(columns, TILE_COLUMNS) * TILE_COLUMNS; j += 8) {
        const float *runs[8];
        for (int i = 0; i < 8; i++) {
            prefetch_run(b, n0 + j + i + 4, k0, depth);
            runs[i] = j + i < columns ? read_run(b, n0 + j + i, k0, depth, scratch[i]) : zeros;
        }
        float *to = block + j / TILE_COLUMNS * TILE_COLUMNS * depth + j % TILE_COLUMNS;
        int64_t p = 0;
        for (; p + 8 <= depth; p += 8) transpose(to + p * TILE_COLUMNS, TILE_COLUMNS, runs, p);
        for (; p < depth; p++)
            for (int i = 0; i < 8; i++) to[p * TILE_COLUMNS + i] = runs[i][p];
    }
}

// Rows of a left operand, and the packed block that they meet.
typedef struct {
    const float *a, *block;
    int64_t row, column, depth;
} product;

INLINE product from_row(product whole, int64_t row) {
    whole.a += row * whole.row;
    return whole;
}

// `rows` and `vectors` are constants wherever these are inlined.
INLINE void add_product(int rows, int vectors, vector sums[TILE_ROWS][TILE_VECTORS], product part, int64_t j) {
    const float *panel = part.block + j / TILE_COLUMNS * TILE_COLUMNS * part.depth + j % TILE_COLUMNS;
    // Unrolled, this loop runs out of registers.
#pragma GCC unroll 1
    for (int64_t p = 0; p < part.depth; p++) {
        vector b[TILE_VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) b[v] = ((const vector *)(panel + p * TILE_COLUMNS))[v];
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            float factor = part.a[i * part.row + p * part.column];
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sums[i][v] += factor * b[v];
        }
    }
}

// One tile, from column j of the blocks on, summed in registers.
INLINE void multiply_tile(int rows, int vectors, float *out, int64_t out_stride, product base, product update,
                          int64_t j, float alpha, int accumulate) {
    vector sums[TILE_ROWS][TILE_VECTORS];
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            __builtin_prefetch(out + i * out_stride + v * LANES, 1);
            sums[i][v] = (vector){0};
        }
    add_product(rows, vectors, sums, update, j);
    add_product(rows, vectors, sums, base, j);
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            vector *to = (vector *)(out + i * out_stride) + v;
            *to = accumulate ? *to + alpha * sums[i][v] : alpha * sums[i][v];
        }
}

// Some rows against whole blocks.
INLINE void multiply_strip(int rows, float *out, int64_t out_stride, product base, product update, int64_t columns,
                           float alpha, int accumulate) {
    int64_t j = 0;
    for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS)
        multiply_tile(rows, TILE_VECTORS, out + j, out_stride, base, update, j, alpha, accumulate);
    for (; j < columns; j += LANES) {
        float edge[TILE_ROWS * LANES];
        multiply_tile(rows, 1, edge, LANES, base, update, j, alpha, 0);
        for (int i = 0; i < rows; i++)
            for (int64_t lane = 0; lane < MIN(LANES, columns - j); lane++) {
                float *to = out + i * out_stride + j + lane;
                *to = accumulate ? *to + edge[i * LANES + lane] : edge[i * LANES + lane];
            }
    }
}

INLINE void multiply_block(float *out, int64_t out_stride, product base, product update, int64_t rows,
                           int64_t columns, float alpha, int accumulate) {
    int64_t i = 0;
#define STRIPS(height)                                                                                       \
    for (; i + height <= rows; i += height)                                                                  \
    multiply_strip(height, out + i * out_stride, out_stride, from_row(base, i), from_row(update, i), columns, \
                   alpha, accumulate)
    STRIPS(TILE_ROWS);
    STRIPS(4);
    STRIPS(1);
}

static float *own_room(void) {
    static _Thread_local float scratch[(BLOCK_DEPTH + MAX_RANK) * BLOCK_COLUMNS] __attribute__((aligned(64)));
    // Unless it is volatile, gcc looks the address up again inside each tile, and spills the sums to do so.
    float *volatile address = scratch;
    return address;
}

// The next panels to work on, counted through each of `down` ranges of rows; 0 when none is left. Tasks shrink
// towards the end, so that threads finish together even on cores of different speeds.
INLINE int64_t claim(int64_t *claimed, int64_t *first, int64_t panels, int64_t down, int64_t threads) {
    int64_t count;
    *first = __atomic_load_n(claimed, __ATOMIC_RELAXED);
    do {
        int64_t left = panels * down - *first, fair = down > 1 ? left : CEIL_DIV(left, threads);
        count = MIN(MIN(fair, BLOCK_COLUMNS / TILE_COLUMNS), MIN(left, panels - *first % panels));
    } while (!__atomic_compare_exchange_n(claimed, first, *first + count, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return count;
}

// a is [m, k] with any strides, and k is at least 1. b is stored as [k, n], or with `transposed` as [n, k]. So is
// `up`, in fp32. `low` is [m, rank] with dense rows, and the rank may be 0.
void matmul(int64_t threads, float *out, int64_t out_stride, const float *a, int64_t a_row, int64_t a_column, int64_t m,
            int64_t n, int64_t k, float alpha, int64_t accumulate, int64_t transposed, int64_t kind, int64_t stride,
            const void *values, const float *codes, const void *scales, const float *scale_codes,
            const float *group_scales, float offset, int64_t nf4_block, const float *low, int64_t low_row, int64_t rank,
            const float *up, int64_t up_stride, int64_t up_transposed, float scale) {
    stored_matrix b = {values, kind, stride, {values, scales, codes, scale_codes, group_scales, offset, nf4_block}, scales};
    stored_matrix thin = {up, FP32, up_stride};
    if (m * n * k < WORTH_THREADS) threads = 1;
    // A task is a range of panels. Rows are split only when there are too few columns to go round, since each
    // range of rows decodes b again.
    int64_t panels = CEIL_DIV(n, TILE_COLUMNS), strips = CEIL_DIV(m, TILE_ROWS);
    int64_t down = n >= 48 * threads || m < n ? 1 : MIN(CEIL_DIV(2 * threads, CEIL_DIV(n, BLOCK_COLUMNS)), strips);
    int64_t slices = CEIL_DIV(k, BLOCK_DEPTH), slice = CEIL_DIV(CEIL_DIV(k, slices), 16) * 16, claimed = 0;
#pragma omp parallel num_threads(threads)
    for (int64_t first, count; (count = claim(&claimed, &first, panels, down, threads));) {
        float *block = own_room(), *thin_block = block + BLOCK_DEPTH * BLOCK_COLUMNS;
        int64_t n0 = first % panels * TILE_COLUMNS, columns = MIN(count * TILE_COLUMNS, n - n0);
        int64_t m0 = strips * (first / panels) / down * TILE_ROWS;
        int64_t rows = MIN(strips * (first / panels + 1) / down * TILE_ROWS, m) - m0;
        if (rank) (up_transposed ? pack_columns : pack_rows)(thin_block, &thin, 0, rank, n0, columns);
        for (int64_t i = 0; i < rank * CEIL_DIV(columns, TILE_COLUMNS) * TILE_COLUMNS; i++) thin_block[i] *= scale;
        for (int64_t k0 = 0; k0 < k; k0 += slice) {
            int64_t depth = MIN(slice, k - k0), adds = accumulate || k0;
            (transposed ? pack_columns : pack_rows)(block, &b, k0, depth, n0, columns);
            float *to = out + m0 * out_stride + n0;
            const float *from = a + m0 * a_row + k0 * a_column;
            product update = {rank ? low + m0 * low_row : from, thin_block, low_row, 1, k0 ? 0 : rank};
            // The usual stride gets code of its own.
            if (a_column == 1)
                multiply_block(to, out_stride, (product){from, block, a_row, 1, depth}, update, rows, columns, alpha,
                               adds);
            else
                multiply_block(to, out_stride, (product){from, block, a_row, a_column, depth}, update, rows, columns,
                               alpha, adds);
        }
    }
}
#endif
