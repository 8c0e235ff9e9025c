// The operands of a matmul in 16-bit integers. ops/int16.py has the same arithmetic in plain PyTorch.
//
// A cell is 32 bits that hold two integers: a value from the first half of a slice, and the one at the same place in
// its second half. Cells are typed as floats, so that they are laid out and moved just as the fp32 matmul's values are.
#pragma once
#include "product.h"

// Two slices of this norm, each rounded, have a product below 2^31.
#define INT16_NORM 46000.0f
// A quantised row of activations starts with its cells, and then has its step and its sum. Its length is an odd number
// of cache lines, so that the rows of a tile fall into different sets.
#define ROW_STEP (BLOCK_DEPTH / 2)
#define ROW_SUM (ROW_STEP + 1)
#define ROW_CELLS (ROW_STEP + 16)

// The scales of a group's weights, which the caller keeps from call to call and which start as zeros.
struct int16_table {
    // Packing hashes each value that it reads, so a weight that has changed since `hash` was taken is always noticed.
    // The table is then made anew for each call, until `doubt` calls in a row have met the same weight.
    uint32_t is_made, hash, doubt, unused;
    // For each channel its scale, then for each the inverse, then for each product its columns' centres [n] and
    // factors [slices][n].
    float values[];
};

INLINE int64_t cells_of(int64_t depth) { return ROUND_UP(depth, 32) / 2; }

INLINE float *channel_scales(const product *group) { return group->table->values; }

INLINE float *inverse_scales(const product *group) { return channel_scales(group) + ROUND_UP(group->k, 32); }

// What is taken from each of a member's columns before it is rounded.
INLINE float *column_centres(const product *group, const product *member) {
    float *centres = inverse_scales(group) + ROUND_UP(group->k, 32);
    for (const product *p = group; p < member; p++) centres += (1 + CEIL_DIV(p->k, BLOCK_DEPTH)) * ROUND_UP(p->n, 64);
    return centres;
}

// The factors that make integers of one slice of a member's columns.
INLINE float *column_factors(const product *group, const product *member, int64_t k0) {
    return column_centres(group, member) + (1 + k0 / slice_depth(group->k)) * ROUND_UP(member->n, 64);
}

// The largest factor by which a slice still fits, from the norm and the largest magnitude of the slice over `unit`.
// It is NaN if the slice has an inf or a NaN, and finite if the slice is all zeros.
INLINE float fitting_factor(float squares, float largest, float unit) {
    float factor = MIN(INT16_NORM / sqrtf(squares), INT16_MAX / largest) / unit;
    return isfinite(squares) ? MIN(factor, 0x1p126f) : NAN;
}

// Adding this leaves the nearest integer in a float's low bits.
#define ROUNDER 0x1.8p23f

INLINE vector cells_from(vector low, vector high) {
    return (vector)(((words)low & 0xffff) | (words)high << 16);
}

// A run of a stored row, with zeros from `count` up to `padded`.
INLINE const float *padded_run(const stored_matrix *b, int64_t row, int64_t column, int64_t count, int64_t padded,
                               float *scratch) {
    const float *run = read_run(b, row, column, count, scratch);
    if (count == padded) return run;
    memmove(scratch, run, count * sizeof(float));
    memset(scratch + count, 0, (padded - count) * sizeof(float));
    return scratch;
}

// Fills the group's table from its weights, and returns 0 if memory ran out.
int64_t make_table(int64_t threads, const product *group);

// Makes the group's table, and packs all its weights behind that table and its adapters' `up` into `updates`. Returns 0
// if memory ran out.
int64_t prepack(int64_t threads, const product *group, float *updates);

// Multiplies by what `prepack` has left. The group's `a` is quantised.
void multiply_prepacked(int64_t threads, const product *group, float *updates);

// Quantises one slice of a row of activations.
void quantize_row(float *row, const float *a, const float *scales, int64_t depth);

// block[panel][cells][TILE_COLUMNS] and each column's step, from a window that is one slice deep. Returns a hash of the
// window's values. The hashes of a weight's windows have the same sum however its columns are cut.
uint32_t pack_int16(float *block, float *steps, const product *group, const product *member, window part);
