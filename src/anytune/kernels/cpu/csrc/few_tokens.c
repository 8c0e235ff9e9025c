// The forward pass of joined projections for the few tokens of a decoding step, in fp32.
//
// Packing a weight would cost more than multiplying by it, and would leave the core waiting for memory. So each output
// is a dot product with a row of the weight as it lies, and the next rows are fetched while these are multiplied.
#ifdef ELEMENT_FP32
#include <stdlib.h>

#include "projection.h"
#include "tile.h"

// A tile has a vector of sums for each pair of a weight's row and a token.
#define ROWS 4
#define TOKENS 3
// So many rows meet one slice of the activations, which stays in the core's cache meanwhile.
#define BLOCK_ROWS 64
#define AT(values, i) (*(vector *)((values) + (i)))

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// out[tokens, rows] += x[tokens, depth] @ runs'.
typedef struct {
    float *out;
    const float *x;
    int64_t out_stride, x_stride, rows, depth;
    const void *runs[ROWS];
    // A tile that fetches does so for the runs that lie this many bytes further on.
    int64_t ahead;
} dots;

INLINE vector load(int form, const void *run, int64_t at) {
    if (form == BF16) return (vector)(__builtin_convertvector(*(halves *)((uint16_t *)run + at), words) << 16);
    return AT((float *)run, at);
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
        FOR(r, ROWS) FOR(t, tokens) sums[t][r] += AT(d->x, t * d->x_stride + at) * load(form, d->runs[r], at);
    }
    FOR(t, tokens) {
        const float *x = d->x + t * d->x_stride;
        quad totals = totals_of(sums[t]);
        for (int64_t i = at; i < d->depth; i++) FOR(r, ROWS) {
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

// The same as `add_as_stored`, for any tokens and any kind of weight.
static void add_products(const product *p, int64_t first, int64_t end) {
    if (p->m <= TOKENS && p->b.kind <= BF16) return add_as_stored(p, first, end);
    float scratch[ROWS][BLOCK_DEPTH] ALIGNED;
    int64_t slice = slice_depth(p->k), bits = bits_per_value(p->b.kind), stride = p->b.stride;
    int64_t lines = CEIL_DIV(slice * bits / 8, 64) + 1, lines_in_a_pass = CEIL_DIV(lines, CEIL_DIV(p->m, TOKENS));
    for (int64_t block = first; block < end; block += BLOCK_ROWS)
        for (int64_t k0 = 0, last = MIN(block + BLOCK_ROWS, end); k0 < p->k; k0 += slice) {
            dots d = {.out_stride = p->out_stride, .x_stride = p->a_row, .depth = MIN(slice, p->k - k0)};
            for (int64_t row = block; row < last; row += ROWS) {
                d.out = p->out + row, d.x = p->a + k0, d.rows = MIN(ROWS, last - row);
                for (int r = 0; r < ROWS; r++)
                    d.runs[r] = read_run(&p->b, row + MIN(r, d.rows - 1), k0, d.depth, scratch[r]);
                // The next tile lies below this one, or at the top of the next slice, or starts the next block.
                int64_t beside = k0 + slice < p->k ? block * stride + k0 + slice : last * stride;
                int64_t start = row + ROWS < last ? (row + ROWS) * stride + k0 : beside;
                const uint8_t *next = p->b.data.packed + start * bits / 8;
                for (int64_t left = p->m, line = 0; left > 0; left -= TOKENS) {
                    for (int64_t stop = MIN(line + lines_in_a_pass, lines); line < stop; line++)
                        FOR(r, ROWS) __builtin_prefetch(next + r * stride * bits / 8 + 64 * line, 0, 2);
                    decoded[MIN(left, TOKENS) - 1](&d);
                    d.out += TOKENS * d.out_stride, d.x += TOKENS * d.x_stride;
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
    for (int64_t t = first; t < end; t++) {
        make_run(now->x + t * group->k, &now->job->x, t, 0, group->k, row_factor(&now->job->x, t));
        memset(now->low + t * group->low_stride, 0, group->low_stride * sizeof(float));
    }
}

static void shrink_share(const void *data, int64_t share, int64_t shares) {
    const pass *now = data;
    for (int64_t i = 0; i < now->group->group_size; i++) {
        const product *p = now->group + i;
        stored_matrix a = {FP32, p->k, 1, {(const uint8_t *)now->job->members[i].a}};
        product thin = {(float *)p->low, NULL, now->x, p->low_stride, .a_row = p->k, .m = p->m, .k = p->k, .b = a};
        int64_t tiles = CEIL_DIV(p->rank, ROWS);
        add_products(&thin, tiles * share / shares * ROWS, MIN(tiles * (share + 1) / shares * ROWS, p->rank));
    }
}

static void output_share(const void *data, int64_t share, int64_t shares) {
    const pass *now = data;
    int64_t total = now->group->out_stride;
    for (range own; own = take_shrinking(now->taken, total, shares, TILE_COLUMNS), own.first < own.end;)
        for (const product *p = now->group; p < now->group + now->group->group_size; p++) {
            int64_t column = p->out - now->group->out;
            int64_t start = MAX(own.first - column, 0), end = MIN(own.end - column, p->n);
            if (start < end) start_output(p, start, end), add_products(p, start, end);
        }
}

// Returns 0 if memory ran out.
EXPORTED int64_t project_few(int64_t threads, const projection_job *job, int64_t count) {
    int64_t depth = job->x.width, tokens = job->tokens, width = 0, ranks = 0;
    for (int64_t i = 0; i < count; i++) width += job->members[i].width, ranks += job->members[i].rank;
    void *memory = malloc(tokens * (depth + ranks) * sizeof(float) + 64);
    if (!memory) return 0;
    float *x = (float *)ROUND_UP((uintptr_t)memory, 64), *low = x + tokens * depth;
    product group[count];
    for (int64_t i = 0, column = 0, rank = 0; i < count; column += group[i].n, rank += group[i++].rank) {
        const member *m = job->members + i;
        group[i] = (product){
            .out = job->out + column, .out_stride = width, .onto = job->onto ? job->onto + column : NULL,
            .onto_stride = job->onto_stride, .a = x, .a_row = depth,
            .m = tokens, .n = m->width, .k = depth, .b = m->weight, .low = low + rank, .low_stride = ranks,
            .rank = m->rank, .up = m->b, .scale = m->scale, .group_size = count};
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
