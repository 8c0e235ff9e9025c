// The strips of strip.h. An adapter's update is always in fp32, and joins each sum while that is still in a register.
#ifdef ELEMENT_FP32
#include "strip.h"

#include "int16_tile.h"
#include "tile.h"

// One tile from column j on. `form` is that of a. In int16, `totals` has the sums of the tile's panel.
INLINE void multiply_tile(int form, int rows, int vectors, const strip *s, int64_t j, integer_tile totals) {
    tile sums;
    int64_t panel = j / TILE_COLUMNS * TILE_COLUMNS, inside = j % TILE_COLUMNS;
    const float *b = s->base + panel * s->depth + inside;
    EACH_ROW EACH_VECTOR {
        if (form == INT16) {
            vector total = __builtin_convertvector(totals[i][inside / LANES + v], vector);
            vector step = ((const vector *)(s->steps + j))[v], centre = ((const vector *)(s->centres + j))[v];
            sums[i][v] = total * step * s->a[i * ROW_CELLS + ROW_STEP] + centre * s->a[i * ROW_CELLS + ROW_SUM];
        } else {
            sums[i][v] = (vector){0};
        }
    }
    if (form == DENSE)
        add_product_fetching(rows, vectors, sums, (operands){s->a, b, s->a_row, 1, TILE_COLUMNS, s->depth}, s->ahead);
    if (form == STRIDED)
        add_product(rows, vectors, sums, (operands){s->a, b, s->a_row, s->a_column, TILE_COLUMNS, s->depth});
    const float *up = s->update + panel * s->rank + inside;
    add_product(rows, vectors, sums, (operands){s->low, up, s->low_stride, 1, TILE_COLUMNS, s->rank});

    float *out = s->out + j, alpha = s->alpha;
    const float *onto = s->onto;
    int64_t out_stride = s->out_stride, onto_stride = s->onto_stride;
    if (vectors == 1 && j + LANES > s->columns) {
        float edge[TILE_ROWS][LANES];
        EACH_ROW *(vector *)edge[i] = sums[i][0];
        for (int i = 0; i < rows; i++)
            for (int64_t lane = 0; lane < s->columns - j; lane++)
                out[i * out_stride + lane] = (onto ? onto[i * onto_stride + j + lane] : 0) + alpha * edge[i][lane];
    } else if (onto) {
        EACH_ROW EACH_VECTOR((vector *)(out + i * out_stride))[v] =
            ((const vector *)(onto + i * onto_stride + j))[v] + alpha * sums[i][v];
    } else {
        EACH_ROW EACH_VECTOR((vector *)(out + i * out_stride))[v] = alpha * sums[i][v];
    }
}

INLINE void multiply_strip(int form, int rows, const strip *s) {
    for (int64_t j = 0; j < s->columns; j += TILE_COLUMNS) {
        EACH_ROW for (int at = 0; at < TILE_COLUMNS; at += LINE) {
            __builtin_prefetch(s->out + i * s->out_stride + j + at, 1);
            if (s->onto) __builtin_prefetch(s->onto + i * s->onto_stride + j + at);
        }
        integer_tile totals ALIGNED;
        if (form == INT16) {
            // The first tile fetches the next strip, if there is one.
            const void *ahead = s->a + s->ahead;
            int64_t step = j ? 0 : 64;
            upcoming *runs = s->runs;
            if ((j || !s->ahead) && runs->left)
                ahead = runs->next, step = runs->step, runs->next += runs->stride, runs->left--;
            (rows == 6 ? sum_cells_6 : rows == 4 ? sum_cells_4 : sum_cells_1)(
                totals, s->a, s->base + j * s->depth, s->depth, ahead, step);
        }
        if (j + TILE_COLUMNS <= s->columns)
            multiply_tile(form, rows, TILE_VECTORS, s, j, totals);
        else
            for (int64_t edge = j; edge < s->columns; edge += LANES) multiply_tile(form, rows, 1, s, edge, totals);
    }
}

// Each shape of strip is a function of its own, so that its loops have all the registers.
#define STRIP(form, rows) \
    static void form##_##rows(const strip *s) { multiply_strip(form, rows, s); }
#define STRIPS(form) STRIP(form, 6) STRIP(form, 4) STRIP(form, 1)
STRIPS(DENSE)
STRIPS(STRIDED)
STRIPS(INT16)
void (*const strips[][3])(const strip *) = {
    {DENSE_6, DENSE_4, DENSE_1}, {STRIDED_6, STRIDED_4, STRIDED_1}, {INT16_6, INT16_4, INT16_1}};
#endif
