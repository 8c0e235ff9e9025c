// The forward pass of joined projections for a few tokens, as in generation.
//
// Such a pass is bound by memory, and packing a weight would cost more than multiplying by it. So each output is a dot
// product with a row of the weight as it lies, and each thread reads one long run of memory.
#ifdef ELEMENT_FP32
#include <stdlib.h>

#include "projection.h"

// A tile has a vector of sums for each pair of a weight's row and a token.
#define ROWS 4
#define TOKENS 3
// The values of a row that are decoded at a time.
#define RUN 1024
#define FOR(name, count) _Pragma("GCC unroll 4") for (int name = 0; name < (count); name++)

// out[tokens, rows] += alpha * x[tokens, depth] @ weight[rows, depth]'.
typedef struct {
    float *out;
    const float *x;
    int64_t out_stride, x_stride, tokens, depth;
    float alpha;
} dots;

// `tokens` is a constant wherever this is inlined. Meanwhile `step` bytes from `ahead` on are fetched for each vector.
INLINE void add_tile(int tokens, dots d, const float *const *runs, int64_t rows, const uint8_t *ahead, int64_t step) {
    vector sums[TOKENS][ROWS];
    FOR(t, tokens) FOR(r, ROWS) sums[t][r] = (vector){0};
    int64_t at = 0;
#pragma GCC unroll 1
    for (; at + LANES <= d.depth; at += LANES, ahead += step) {
        FOR(line, CEIL_DIV(LANES, 8)) __builtin_prefetch(ahead + 64 * line, 0, 2);
        vector x[TOKENS];
        FOR(t, tokens) x[t] = *(const vector *)(d.x + t * d.x_stride + at);
        FOR(r, ROWS) FOR(t, tokens) sums[t][r] += x[t] * *(const vector *)(runs[r] + at);
    }
    float totals[TOKENS][ROWS];
    FOR(t, tokens) FOR(r, ROWS) totals[t][r] = total_of(sums[t][r]);
    for (; at < d.depth; at++) FOR(t, tokens) FOR(r, ROWS) totals[t][r] += d.x[t * d.x_stride + at] * runs[r][at];
    FOR(t, tokens) for (int64_t r = 0; r < rows; r++) d.out[t * d.out_stride + r] += d.alpha * totals[t][r];
}

// The products with the weight's rows from `first` up to `end`.
static void add_dots(dots whole, const stored_matrix *weight, int64_t first, int64_t end) {
    float scratch[ROWS][RUN] ALIGNED;
    int64_t bits = bits_per_value(weight->kind), passes = CEIL_DIV(whole.tokens, TOKENS);
    for (int64_t row = first; row < end; row += ROWS)
        for (int64_t k0 = 0; k0 < whole.depth; k0 += RUN) {
            int64_t rows = MIN(ROWS, end - row);
            dots d = whole;
            d.out += row, d.x += k0, d.depth = MIN(RUN, whole.depth - k0);
            const float *runs[ROWS];
            for (int64_t r = 0; r < ROWS; r++)
                runs[r] = r < rows ? read_run(weight, row + r, k0, d.depth, scratch[r]) : runs[0];
            // The passes over this tile share out the fetching of the tile after the next.
            const uint8_t *ahead = weight->data.packed + ((row + 2 * ROWS) * weight->stride + ROWS * k0) * bits / 8;
            int64_t step = CEIL_DIV(ROWS * LANES * bits / 8, passes);
            for (int64_t left = d.tokens; left > 0; left -= TOKENS, ahead += d.depth / LANES * step) {
                if (left == 1) add_tile(1, d, runs, rows, ahead, step);
                if (left == 2) add_tile(2, d, runs, rows, ahead, step);
                if (left > 2) add_tile(3, d, runs, rows, ahead, step);
                d.out += TOKENS * d.out_stride, d.x += TOKENS * d.x_stride;
            }
        }
}

typedef struct {
    const projection_job *job;
    int64_t count, width, ranks;
    // The activation, and its products with the As times their scales.
    float *x, *low;
} pass;

INLINE stored_matrix dense(const float *values, int64_t depth) {
    return (stored_matrix){FP32, depth, 1, {(const uint8_t *)values}};
}

static void shrink_share(const void *data, int64_t share, int64_t shares) {
    const pass *p = data;
    int64_t depth = p->job->x.width;
    float *low = p->low;
    for (const member *m = p->job->members; m < p->job->members + p->count; low += m++->rank) {
        stored_matrix a = dense(m->a, depth);
        dots d = {low, p->x, p->ranks, depth, p->job->tokens, depth, m->scale};
        add_dots(d, &a, m->rank * share / shares, m->rank * (share + 1) / shares);
    }
}

static void output_share(const void *data, int64_t share, int64_t shares) {
    const pass *p = data;
    const projection_job *job = p->job;
    int64_t depth = job->x.width, column = 0, rank = 0;
    for (const member *m = job->members; m < job->members + p->count; column += m->width, rank += m++->rank) {
        int64_t first = m->width * share / shares, end = m->width * (share + 1) / shares;
        float *out = job->out + column;
        for (int64_t t = 0; t < job->tokens; t++)
            for (int64_t j = first; j < end; j++)
                out[t * p->width + j] = job->onto ? job->onto[t * job->onto_stride + column + j] : 0;
        add_dots((dots){out, p->x, p->width, depth, job->tokens, depth, 1}, &m->weight, first, end);
        stored_matrix b = dense(m->b, m->rank);
        add_dots((dots){out, p->low + rank, p->width, p->ranks, job->tokens, m->rank, 1}, &b, first, end);
    }
}

// Returns 0 if memory ran out.
EXPORTED int64_t project_few(int64_t threads, const projection_job *job, int64_t count) {
    pass p = {job, count};
    int64_t depth = job->x.width, tokens = job->tokens;
    for (int64_t i = 0; i < count; i++) p.width += job->members[i].width, p.ranks += job->members[i].rank;
    void *memory = calloc(tokens * (depth + p.ranks) * sizeof(float) + 64, 1);
    if (!memory) return 0;
    p.x = (float *)ROUND_UP((uintptr_t)memory, 64), p.low = p.x + tokens * depth;
    for (int64_t t = 0; t < tokens; t++) make_run(p.x + t * depth, &job->x, t, 0, depth, row_factor(&job->x, t));
    if (p.width * depth < WORTH_THREADS / 8) threads = 1;
    if (p.ranks) parallel(threads, shrink_share, &p);
    parallel(threads, output_share, &p);
    free(memory);
    return 1;
}
#endif
