// Rounds activations and blocks of a weight to 16-bit integers.
#ifdef ELEMENT_FP32
#include "counter_hash.h"
#include "int16.h"

#define AT(values, i) (*(vector *)((values) + (i)))

void quantize_row(float *row, const float *a, const float *scales, int64_t depth) {
    float values[BLOCK_DEPTH] ALIGNED, unit = 1;
    int64_t half = cells_of(depth);
    if (depth < 2 * half) {
        memset(values + depth, 0, (2 * half - depth) * sizeof(float));
        a = memcpy(values, a, depth * sizeof(float));
    }
    vector sums[2] = {0}, squares[2] = {0};
    integers most = {0};
    for (int64_t at = 0; at < 2 * half; at += 2 * LANES)
#pragma GCC unroll 2
        for (int i = 0; i < 2; i++) {
            vector plain = AT(a, at + i * LANES), scaled = plain * AT(scales, at + i * LANES);
            AT(values, at + i * LANES) = scaled;
            sums[i] += plain, squares[i] += scaled * scaled;
            most = __builtin_elementwise_max(most, (integers)scaled & INT32_MAX);
        }
    float largest = float_from_bits(__builtin_reduce_max(most));
    vector square = squares[0] + squares[1];
    // Squares of such values overflow or vanish.
    if (largest > 0x1p50f || largest < 0x1p-40f) {
        unit = largest > 1 ? 0x1p80f : 0x1p-90f, square = (vector){0};
        for (int64_t at = 0; at < 2 * half; at += LANES) square += AT(values, at) / unit * (AT(values, at) / unit);
    }
    float factor = fitting_factor(total_of(square), largest / unit, unit);
    for (int64_t i = 0; i < half; i += LANES)
        AT(row, i) = cells_from(AT(values, i) * factor + ROUNDER, AT(values, half + i) * factor + ROUNDER);
    row[ROW_STEP] = 1 / factor, row[ROW_SUM] = total_of(sums[0] + sums[1]);
}

INLINE words stirred(words hash, vector low, vector high) {
    return (hash ^ hash >> 9) + (words)low + ((words)high >> 1);
}

INLINE uint32_t folded(const uint32_t *hashes, int64_t count, uint32_t place) {
    uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int32_t i = 0; i < count; i++) sum += mixed(hashes[i], (place + i) * STRIDE);
    return sum;
}

static const float zeros[BLOCK_DEPTH];

// The part of a table that belongs to a window.
typedef struct {
    const float *inverses, *centres, *factors;
} rounding;

static uint32_t pack_rows(float *block, const stored_matrix *b, window part, rounding by) {
    float scratch[2][2 * BLOCK_COLUMNS] ALIGNED;
    uint32_t hashes[2 * BLOCK_COLUMNS] ALIGNED = {0};
    int64_t half = cells_of(part.depth), padded = ROUND_UP(part.columns, TILE_COLUMNS);
    for (int64_t p = 0; p < half; p++) {
        const float *runs[2];
        for (int64_t i = 0, row = p; i < 2; i++, row += half) {
            prefetch_run(b, part.k0 + row + 10, part.n0, part.columns);
            runs[i] = zeros;
            if (row < part.depth) runs[i] = padded_run(b, part.k0 + row, part.n0, part.columns, padded, scratch[i]);
        }
        float first = by.inverses[p], second = by.inverses[half + p], *to = block + p * TILE_COLUMNS;
        for (int64_t panel = 0; panel < padded; panel += TILE_COLUMNS, to += TILE_COLUMNS * half)
#pragma GCC unroll 4
            for (int v = 0; v < TILE_VECTORS; v++) {
                int64_t j = panel + v * LANES;
                vector low = AT(runs[0], j), high = AT(runs[1], j), factor = AT(by.factors, j);
                *(words *)(hashes + j) = stirred(*(words *)(hashes + j), low, high);
                low = (low - AT(by.centres, j)) * first, high = (high - AT(by.centres, j)) * second;
                AT(to, v * LANES) = cells_from(low * factor + ROUNDER, high * factor + ROUNDER);
            }
    }
    return folded(hashes, part.columns, part.n0 + part.k0 * STRIDE);
}

static uint32_t pack_columns(float *block, const stored_matrix *b, window part, rounding by) {
    float scratch[BLOCK_DEPTH] ALIGNED, cells[8][BLOCK_DEPTH / 2] ALIGNED;
    int64_t half = cells_of(part.depth);
    uint32_t total = 0;
    for (int64_t j = 0; j < ROUND_UP(part.columns, TILE_COLUMNS); j += 8) {
        const float *runs[8];
        for (int i = 0; i < 8; i++) {
            runs[i] = j + i < part.columns ? cells[i] : zeros;
            if (j + i >= part.columns) continue;
            int64_t column = part.n0 + j + i;
            prefetch_run(b, column + 8, part.k0, part.depth);
            const float *run = padded_run(b, column, part.k0, part.depth, 2 * half, scratch);
            float centre = by.centres[j + i], factor = by.factors[j + i];
            words hash = {0};
            for (int64_t p = 0; p < half; p += LANES) {
                vector low = AT(run, p), high = AT(run, half + p);
                hash = stirred(hash, low, high);
                low = (low - centre) * AT(by.inverses, p), high = (high - centre) * AT(by.inverses, half + p);
                AT(cells[i], p) = cells_from(low * factor + ROUNDER, high * factor + ROUNDER);
            }
            uint32_t lanes[LANES];
            memcpy(lanes, &hash, sizeof lanes);
            total += folded(lanes, LANES, column * LANES + part.k0 * STRIDE);
        }
        float *to = block + j / TILE_COLUMNS * TILE_COLUMNS * half + j % TILE_COLUMNS;
        for (int64_t p = 0; p < half; p += 8) transpose(to + p * TILE_COLUMNS, TILE_COLUMNS, runs, p);
    }
    return total;
}

uint32_t pack_int16(float *block, float *steps, const product *group, const product *member, window part) {
    rounding by = {inverse_scales(group) + part.k0, column_centres(group, member) + part.n0,
                   column_factors(group, member, part.k0) + part.n0};
    for (int64_t j = 0; j < ROUND_UP(part.columns, TILE_COLUMNS); j++) steps[j] = 1 / by.factors[j];
    uint32_t hash = (member->b.transposed ? pack_columns : pack_rows)(block, &member->b, part, by);
    return hash * (2 * (member - group) + 1);
}
#endif
