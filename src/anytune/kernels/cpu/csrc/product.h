// What the matmul's sources share: a product's arguments, a weight as it is stored, and the sizes of tiles and blocks.
#pragma once
#include "nf4.h"
#include "threads.h"

// A tile of out fills the registers: 12 of AVX2's 16, and 24 of the 32 that AVX-512 and Arm have.
#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS / 8)
#define TILE_COLUMNS (TILE_VECTORS * LANES)
// A block of b takes about half of the second-level cache. In int16 it has twice the columns.
#define BLOCK_DEPTH 576
#define BLOCK_COLUMNS (LANES == 16 ? 192 : 96)
#define MAX_RANK 64
// Waking the other threads is worth it only above this many multiplications.
#define WORTH_THREADS 500000

#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define ALIGNED __attribute__((aligned(64)))
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

enum { FP32, BF16, FP16, NF4, INT8 };

// A matrix of [k, n], which with `transposed` is stored as [n, k]. `stride` counts the values from row to stored row.
typedef struct {
    int64_t kind, stride, transposed;
    // The values in any format, though the fields have NF4's names. In int8, `scales` has a float for each stored row.
    nf4_weight data;
} stored_matrix;

typedef struct int16_table int16_table;

// out = onto + alpha * (a @ b + scale * low @ up), where no size is 0. The rows of out, onto and low are dense.
typedef struct {
    float *out;
    // `onto` may be null, or `out` itself. A bias has a stride of 0.
    const float *onto, *a;
    int64_t out_stride, onto_stride, a_row, a_column, m, n, k;
    stored_matrix b;
    // An adapter's update, of a rank from 0 to MAX_RANK. `up` is in fp32.
    const float *low, *up;
    int64_t low_stride, rank, up_stride, up_transposed;
    float scale, alpha;
    // A group is products with the same `a`, one after another. Its first product has their number.
    int64_t group_size;
    // With a table, which also its first product has, a group is multiplied in int16. The rows of `a` are then dense.
    int16_table *table;
    // Whether `a` is quantised already, as [slice][m][ROW_CELLS].
    int64_t is_quantized;
} product;

// Runs the products in turn, and returns 0 if memory ran out. In int16 they may all run twice, so none may add to
// what its `out` held before the call.
EXPORTED int64_t matmul(int64_t threads, const product *products, int64_t count);

// The same, after `prepare` has made the products' operands. It is called whenever their tables have become ready.
int64_t matmul_after(int64_t threads, const product *products, int64_t count, void (*prepare)(const void *job),
                     const void *job);

// out [rank, n] = scale * thin' wide, for `thin` of [m, rank] and `wide` of [m, n]. `out` may have any strides.
typedef struct {
    float *out;
    const float *thin, *wide;
    int64_t out_row, out_column, thin_stride, wide_stride, m, rank, n;
    float scale;
} outer_product;

EXPORTED int64_t outer_products(int64_t threads, const outer_product *products, int64_t count);

typedef struct {
    int64_t first, end;
} range;

// The next of `total` things, in whole units. The ranges shrink, so that threads read far in one go and still finish
// together.
INLINE range take_shrinking(int64_t *taken, int64_t total, int64_t shares, int64_t unit) {
    int64_t count = ROUND_UP(MAX((total - __atomic_load_n(taken, __ATOMIC_RELAXED)) / (2 * shares), 1), unit);
    int64_t first = __atomic_fetch_add(taken, count, __ATOMIC_RELAXED);
    return (range){first, MIN(first + count, total)};
}

// The summed dimension is cut into slices of this even depth. The last may be shorter.
INLINE int64_t slice_depth(int64_t k) { return ROUND_UP(CEIL_DIV(k, CEIL_DIV(k, BLOCK_DEPTH)), 32); }

INLINE int64_t bits_per_value(int64_t kind) { return kind == FP32 ? 32 : kind == NF4 ? 4 : kind == INT8 ? 8 : 16; }

// Compilers vectorise this, which they do not all do for a cast of _Float16.
INLINE float float_from_fp16(int32_t half) {
    int32_t bits = half & 0x7fff, rebased = (bits << 13) + ((bits < 0x7c00 ? 127 - 15 : 255 - 31) << 23);
    uint32_t subnormal = bits_of(bits * 0x1p-24f);
    return float_from_bits((bits < 0x400 ? subnormal : (uint32_t)rebased) | (uint32_t)(half & 0x8000) << 16);
}

// A run of one stored row, in place or else decoded into `scratch`.
INLINE const float *read_run(const stored_matrix *b, int64_t row, int64_t column, int64_t count, float *scratch) {
    int64_t first = row * b->stride + column;
    if (b->kind == FP32) return (const float *)b->data.packed + first;
    if (b->kind == NF4) {
        nf4_read(scratch, &b->data, first, count);
    } else if (b->kind == INT8) {
        const int8_t *bytes = (const int8_t *)b->data.packed + first;
        float scale = ((const float *)b->data.scales)[row];
#pragma omp simd
        for (int64_t i = 0; i < count; i++) scratch[i] = bytes[i] * scale;
    } else if (b->kind == FP16) {
        const uint16_t *halves = (const uint16_t *)b->data.packed + first;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) scratch[i] = float_from_fp16(halves[i]);
    } else {
        const uint16_t *halves = (const uint16_t *)b->data.packed + first;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) scratch[i] = float_from_bits((uint32_t)halves[i] << 16);
    }
    return scratch;
}

// Runs are too short for the processor to learn where the next one lies.
INLINE void prefetch_run(const stored_matrix *b, int64_t row, int64_t column, int64_t count) {
    int64_t bits = bits_per_value(b->kind);
    const uint8_t *start = b->data.packed + (row * b->stride + column) * bits / 8;
    for (int64_t byte = 0; byte < count * bits / 8 + 63; byte += 64) __builtin_prefetch(start + byte);
}

// A part of b: `depth` of its rows from k0 on, and `columns` of its columns from n0 on.
typedef struct {
    int64_t k0, depth, n0, columns;
} window;

// block[panel][depth][TILE_COLUMNS] = the window in fp32, zero beyond its last column. It has at most BLOCK_DEPTH rows
// and 2 * BLOCK_COLUMNS columns.
void pack_fp32(float *block, const stored_matrix *b, window part);

// The same for some columns of a product's `up`, times its scale.
void pack_update(float *block, const product *p, int64_t n0, int64_t columns);
