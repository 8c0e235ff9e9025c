// The forward pass of joined projections for the few tokens of a decoding step.
//
// Packing a weight would cost more than multiplying by it, and would leave the core waiting for memory. So each output
// is a dot product with a row of the weight as it lies, and the next rows are fetched while these are multiplied.
#ifdef ELEMENT_FP32
#include <stdlib.h>

#include "int16.h"
#include "projection.h"
#include "tile.h"

// A tile has a vector of sums for each pair of a weight's row and a token.
#define ROWS 4
#define TOKENS 3
// In int16 a product needs a register too, and with 16 of them the compiler would spill a sum.
#define ROUNDED_TOKENS (REGISTERS == 16 ? 2 : TOKENS)
// So many rows meet one slice of the activations, which stays in the core's cache meanwhile.
#define BLOCK_ROWS 64
// For fewer tokens, rounding a weight takes longer than int16 saves.
#define WORTH_ROUNDING 8
#define AT(values, i) (*(vector *)((values) + (i)))

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// out[tokens, rows] += x[tokens, depth] @ runs'. In int16, both are cells, and `depth` counts those.
typedef struct {
    float *out;
    const float *x;
    int64_t out_stride, x_stride, rows, depth;
    const void *runs[ROWS];
    // A tile that fetches does so for the runs that lie this many bytes further on.
    int64_t ahead;
    quad steps, centres;
} dots;

// The forms of a run beside FP32 and BF16.
enum { CELLS = INT8 + 1, CELLS_WITH_VNNI };

INLINE vector load(int form, const void *run, int64_t at) {
    if (form == BF16) return (vector)(__builtin_convertvector(*(halves *)((uint16_t *)run + at), words) << 16);
    return AT((float *)run, at);
}

INLINE vector plus_products(int form, vector sums, vector x, vector values) {
#if LANES == 16
    if (form == CELLS) return (vector)((words)sums + (words)_mm512_madd_epi16((__m512i)x, (__m512i)values));
    if (form == CELLS_WITH_VNNI) __asm__("vpdpwssd %2,%1,%0" : "+v"(sums) : "v"(x), "v"(values));
#elif LANES == 8
    if (form == CELLS) return (vector)((words)sums + (words)_mm256_madd_epi16((__m256i)x, (__m256i)values));
    if (form == CELLS_WITH_VNNI) __asm__("%{vex%} vpdpwssd %2,%1,%0" : "+x"(sums) : "x"(x), "x"(values));
#endif
    return form < CELLS ? sums + x * values : sums;
}

// `form`, `tokens` and `fetches` are constants wherever this is inlined.
INLINE void add_tile(int form, int tokens, int fetches, const dots *d) {
    vector sums[TOKENS][ROWS];
    FOR(t, tokens) FOR(r, ROWS) sums[t][r] = (vector){0};
    int64_t at = 0;
#pragma GCC unroll 1
    for (; at + LANES <= d->depth; at += LANES) {
        int64_t ahead = d->ahead + at * (form == BF16 ? 2 : 4);
        if (fetches) FOR(r, ROWS) __builtin_prefetch((char *)d->runs[r] + ahead, 0, 2);
        FOR(r, ROWS) FOR(t, tokens) sums[t][r] =
            plus_products(form, sums[t][r], AT(d->x, t * d->x_stride + at), load(form, d->runs[r], at));
    }
    FOR(t, tokens) {
        const float *x = d->x + t * d->x_stride;
        if (form >= CELLS) FOR(r, ROWS) sums[t][r] = __builtin_convertvector((integers)sums[t][r], vector);
        quad totals = totals_of(sums[t]);
        if (form >= CELLS) totals = totals * d->steps * x[ROW_STEP] + d->centres * x[ROW_SUM];
        for (int64_t i = at; form < CELLS && i < d->depth; i++) FOR(r, ROWS) {
            const void *run = d->runs[r];
            float value = form == FP32 ? ((float *)run)[i] : float_from_bits((uint32_t)((uint16_t *)run)[i] << 16);
            totals[r] += x[i] * value;
        }
        float *out = d->out + t * d->out_stride;
        if (d->rows == ROWS) *(quad *)out += totals;
        for (int64_t r = 0; d->rows < ROWS && r < d->rows; r++) out[r] += totals[r];
    }
}

// Each shape of tile is a function of its own, so that its loop has all the registers.
#define TILE(name, form, fetches, tokens) \
    static void name##_##tokens(const dots *d) { add_tile(form, tokens, fetches, d); }
#define TILES(name, form, fetches)                                                          \
    TILE(name, form, fetches, 1) TILE(name, form, fetches, 2) TILE(name, form, fetches, 3) \
    static void (*const name[TOKENS])(const dots *) = {name##_1, name##_2, name##_3};
TILES(stored_fp32, FP32, 1)
TILES(stored_bf16, BF16, 1)
TILES(decoded, FP32, 0)
TILES(rounded, CELLS, 0)
TILES(rounded_with_vnni, CELLS_WITH_VNNI, 0)

// The rows of a product's weight from `first` up to `end`, for tokens that fit one tile. Each value is read just once.
static void add_as_stored(const product *p, int64_t first, int64_t end) {
    int64_t row_bytes = p->b.stride * bits_per_value(p->b.kind) / 8;
    dots d = {NULL, p->a, p->out_stride, p->a_row, .depth = p->k, .ahead = ROWS * row_bytes};
    for (int64_t row = first; row < end; row += ROWS) {
        d.out = p->out + row, d.rows = MIN(ROWS, end - row);
        FOR(r, ROWS) d.runs[r] = p->b.data.packed + MIN(row + r, end - 1) * row_bytes;
        (p->b.kind == BF16 ? stored_bf16 : stored_fp32)[p->m - 1](&d);
    }
}

// A slice of a weight's row as cells, rounded just as `pack_int16` rounds it.
INLINE void round_run(int form, float *cells, const void *run, const float *inverses, int64_t half, float centre,
                      float factor) {
#pragma GCC unroll 2
    for (int64_t at = 0; at < half; at += LANES) {
        vector low = (load(form, run, at) - centre) * AT(inverses, at);
        vector high = (load(form, run, half + at) - centre) * AT(inverses, half + at);
        AT(cells, at) = cells_from(low * factor + ROUNDER, high * factor + ROUNDER);
    }
}

// Makes `d`'s runs from the weight's rows from `row` on, in `scratch` unless they can be read as they lie.
INLINE void read_tile(dots *d, const product *group, const product *p, int64_t row, int64_t k0, int64_t depth,
                      float (*scratch)[BLOCK_DEPTH]) {
    const float *factors = group->table ? column_factors(group, p, k0) : NULL;
    for (int64_t r = 0, half = cells_of(depth); r < ROWS; r++) {
        int64_t own = row + MIN(r, d->rows - 1);
        if (!factors) {
            d->runs[r] = read_run(&p->b, own, k0, depth, scratch[r]);
            continue;
        }
        const float *inverses = inverse_scales(group) + k0, centre = column_centres(group, p)[own];
        const uint16_t *stored = (const uint16_t *)p->b.data.packed + own * p->b.stride + k0;
        if (p->b.kind == BF16 && depth == 2 * half && !centre)
            round_run(BF16, scratch[r], stored, inverses, half, 0, factors[own]);
        else
            round_run(FP32, scratch[r], padded_run(&p->b, own, k0, depth, 2 * half, scratch[r]), inverses, half, centre,
                      factors[own]);
        d->runs[r] = scratch[r], d->steps[r] = 1 / factors[own], d->centres[r] = centre;
    }
}

// The same as `add_as_stored`, for any tokens and any kind of weight. If the group has a table, its `a` is quantised.
static void add_products(const product *group, const product *p, int64_t first, int64_t end) {
    if (p->m <= TOKENS && p->b.kind <= BF16) return add_as_stored(p, first, end);
    float scratch[ROWS][BLOCK_DEPTH] ALIGNED;
    int64_t slice = slice_depth(p->k), bits = bits_per_value(p->b.kind), stride = p->b.stride;
    int64_t tokens = group->table ? ROUNDED_TOKENS : TOKENS, lines = CEIL_DIV(slice * bits / 8, 64) + 1;
    int64_t lines_in_a_pass = CEIL_DIV(lines, CEIL_DIV(p->m, tokens));
    void (*const *tiles)(const dots *) = !group->table ? decoded : has_vnni ? rounded_with_vnni : rounded;
    for (int64_t block = first; block < end; block += BLOCK_ROWS)
        for (int64_t k0 = 0, last = MIN(block + BLOCK_ROWS, end); k0 < p->k; k0 += slice) {
            int64_t depth = MIN(slice, p->k - k0);
            const float *x = group->table ? p->a + k0 / slice * p->m * ROW_CELLS : p->a + k0;
            dots d = {.out_stride = p->out_stride, .x_stride = p->a_row};
            d.depth = group->table ? cells_of(depth) : depth;
            for (int64_t row = block; row < last; row += ROWS) {
                d.out = p->out + row, d.x = x, d.rows = MIN(ROWS, last - row);
                read_tile(&d, group, p, row, k0, depth, scratch);
                // The next tile lies below this one, or at the top of the next slice, or starts the next block.
                int64_t beside = k0 + slice < p->k ? block * stride + k0 + slice : last * stride;
                int64_t start = row + ROWS < last ? (row + ROWS) * stride + k0 : beside;
                const uint8_t *next = p->b.data.packed + start * bits / 8;
                for (int64_t left = p->m, line = 0; left > 0; left -= tokens) {
                    for (int64_t stop = MIN(line + lines_in_a_pass, lines); line < stop; line++)
                        FOR(r, ROWS) __builtin_prefetch(next + r * stride * bits / 8 + 64 * line, 0, 2);
                    tiles[MIN(left, tokens) - 1](&d);
                    d.out += tokens * d.out_stride, d.x += tokens * d.x_stride;
                }
            }
        }
}

// out = onto + the adapter's update, in the columns from `first` up to `end`.
static void start_output(const product *p, int64_t first, int64_t end) {
    float up[MAX_RANK * TILE_COLUMNS] ALIGNED;
    stored_matrix b = {FP32, p->rank, 1, {(const uint8_t *)p->up}};
    for (int64_t n0 = first; n0 < end; n0 += TILE_COLUMNS) {
        int64_t columns = MIN(TILE_COLUMNS, end - n0);
        if (p->rank) pack_fp32(up, &b, (window){0, p->rank, n0, columns});
        for (int64_t t = 0; t < p->m; t++) {
            tile sums;
            FOR(v, TILE_VECTORS) sums[0][v] = (vector){0};
            add_product(1, TILE_VECTORS, sums, (operands){p->low + t * p->low_stride, up, 0, 1, TILE_COLUMNS, p->rank});
            float *out = p->out + t * p->out_stride + n0, update[TILE_COLUMNS];
            FOR(v, TILE_VECTORS) AT(update, v * LANES) = p->scale * sums[0][v];
            if (p->onto) EACH_VALUE(columns) update[i] += p->onto[t * p->onto_stride + n0 + i];
            if (columns == TILE_COLUMNS) memcpy(out, update, sizeof update);
            else memcpy(out, update, columns * sizeof(float));
        }
    }
}

typedef struct {
    const projection_job *job;
    // The frozen weights' products.
    const product *group;
    // The activation, and its products with the As.
    float *x, *low;
    int64_t *taken;
} pass;

static void make_rows(const void *data, int64_t first, int64_t end) {
    const pass *now = data;
    const product *group = now->group;
    int64_t depth = group->k, slice = slice_depth(depth);
    for (int64_t t = first; t < end; t++) {
        float *row = now->x + t * depth, *cells = (float *)group->a + t * ROW_CELLS;
        make_run(row, &now->job->x, t, 0, depth, row_factor(&now->job->x, t));
        memset(now->low + t * group->low_stride, 0, group->low_stride * sizeof(float));
        for (int64_t k0 = 0; group->table && k0 < depth; k0 += slice, cells += group->m * ROW_CELLS)
            quantize_row(cells, row + k0, channel_scales(group) + k0, MIN(slice, depth - k0));
    }
}

static void shrink_share(const void *data, int64_t share, int64_t shares) {
    const pass *now = data;
    for (int64_t i = 0; i < now->group->group_size; i++) {
        const product *p = now->group + i;
        stored_matrix a = {FP32, p->k, 1, {(const uint8_t *)now->job->members[i].a}};
        product thin = {(float *)p->low, NULL, now->x, p->low_stride, .a_row = p->k, .m = p->m, .k = p->k, .b = a};
        int64_t tiles = CEIL_DIV(p->rank, ROWS);
        add_products(&thin, &thin, tiles * share / shares * ROWS, MIN(tiles * (share + 1) / shares * ROWS, p->rank));
    }
}

// Threads take runs of the outputs that shrink, so that they read far in one go and still finish together.
static void output_share(const void *data, int64_t share, int64_t shares) {
    const pass *now = data;
    int64_t total = now->group->out_stride;
    for (int64_t first = 0, count; first < total;) {
        count = MAX((total - __atomic_load_n(now->taken, __ATOMIC_RELAXED)) / (2 * shares), 1);
        count = ROUND_UP(count, TILE_COLUMNS);
        first = __atomic_fetch_add(now->taken, count, __ATOMIC_RELAXED);
        for (const product *p = now->group; p < now->group + now->group->group_size; p++) {
            int64_t column = p->out - now->group->out;
            int64_t start = MAX(first - column, 0), end = MIN(first + count - column, p->n);
            if (start < end) start_output(p, start, end), add_products(now->group, p, start, end);
        }
    }
}

// Returns 0 if memory ran out. A table has to be made and current, which a call of `project` sees to.
EXPORTED int64_t project_few(int64_t threads, const projection_job *job, int64_t count) {
    int64_t depth = job->x.width, tokens = job->tokens, width = 0, ranks = 0;
    for (int64_t i = 0; i < count; i++) width += job->members[i].width, ranks += job->members[i].rank;
    int16_table *table = LANES > 4 && tokens > WORTH_ROUNDING ? job->members->table : NULL;
    int64_t cells = table ? CEIL_DIV(depth, BLOCK_DEPTH) * tokens * ROW_CELLS : 0;
    void *memory = malloc((cells + tokens * (depth + ranks)) * sizeof(float) + 64);
    if (!memory) return 0;
    float *quantized = (float *)ROUND_UP((uintptr_t)memory, 64), *x = quantized + cells, *low = x + tokens * depth;
    product group[count];
    for (int64_t i = 0, column = 0, rank = 0; i < count; column += group[i].n, rank += group[i++].rank) {
        const member *m = job->members + i;
        group[i] = (product){
            .out = job->out + column, .out_stride = width, .onto = job->onto ? job->onto + column : NULL,
            .onto_stride = job->onto_stride, .a = table ? quantized : x, .a_row = table ? ROW_CELLS : depth,
            .m = tokens, .n = m->width, .k = depth, .b = m->weight, .low = low + rank, .low_stride = ranks,
            .rank = m->rank, .up = m->b, .scale = m->scale, .group_size = count, .table = table};
    }
    pass now = {job, group, x, low, &(int64_t){0}};
    if (width * depth < WORTH_THREADS / 8) threads = 1;
    parallel_for(threads, tokens, 2 * depth, make_rows, &now);
    if (ranks) parallel(threads, shrink_share, &now);
    parallel(threads, output_share, &now);
    free(memory);
    return 1;
}
#endif
