// Decodes a block of a weight into the order in which the fp32 matmul reads it.
#ifdef ELEMENT_FP32
#include "product.h"

static void pack_rows(float *block, const stored_matrix *b, window part) {
    float scratch[2 * BLOCK_COLUMNS] ALIGNED;
    int64_t depth = part.depth, columns = part.columns;
    for (int64_t p = 0; p < depth; p++) {
        prefetch_run(b, part.k0 + p + 8, part.n0, columns);
        const float *run = read_run(b, part.k0 + p, part.n0, columns, scratch);
        int64_t j = 0;
        for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS)
            for (int v = 0; v < TILE_VECTORS; v++)
                ((vector *)(block + j * depth + p * TILE_COLUMNS))[v] = ((const vector *)(run + j))[v];
        for (int64_t i = 0; j < columns && i < TILE_COLUMNS; i++)
            block[j * depth + p * TILE_COLUMNS + i] = j + i < columns ? run[j + i] : 0;
    }
}

static void pack_columns(float *block, const stored_matrix *b, window part) {
    static const float zeros[BLOCK_DEPTH];
    float scratch[8][BLOCK_DEPTH] ALIGNED;
    int64_t depth = part.depth;
    for (int64_t j = 0; j < ROUND_UP(part.columns, TILE_COLUMNS); j += 8) {
        const float *runs[8];
        for (int i = 0; i < 8; i++) {
            prefetch_run(b, part.n0 + j + i + 4, part.k0, depth);
            runs[i] = j + i < part.columns ? read_run(b, part.n0 + j + i, part.k0, depth, scratch[i]) : zeros;
        }
        float *to = block + j / TILE_COLUMNS * TILE_COLUMNS * depth + j % TILE_COLUMNS;
        int64_t p = 0;
        for (; p + 8 <= depth; p += 8) transpose(to + p * TILE_COLUMNS, TILE_COLUMNS, runs, p);
        for (; p < depth; p++)
            for (int i = 0; i < 8; i++) to[p * TILE_COLUMNS + i] = runs[i][p];
    }
}

void pack_fp32(float *block, const stored_matrix *b, window part) {
    (b->transposed ? pack_columns : pack_rows)(block, b, part);
}

void pack_update(float *block, const product *p, int64_t n0, int64_t columns) {
    stored_matrix up = {FP32, p->up_stride, p->up_transposed, {(const uint8_t *)p->up}};
    pack_fp32(block, &up, (window){0, p->rank, n0, columns});
    float scale = p->scale;
    for (int64_t i = 0; i < p->rank * ROUND_UP(columns, TILE_COLUMNS); i++) block[i] *= scale;
}
#endif
