// The gradients of adapters' matrices: sums over tokens, of which one side is only as wide as the rank.
//
// Each value of the wide side meets so few others that packing it would cost as much as the products, so it is read in
// place. A task has its own part of the result, and no sum depends on the number of threads.
#ifdef ELEMENT_FP32
#include "outer.h"

#define TASK_RANK 48
// Tokens that are added at a time. Their rows stay in the cache for all of a task's ranks.
#define TOKENS 16

typedef struct {
    const outer_product *products;
    int64_t count, *taken;
} outer_job;

typedef float task_sums[TASK_RANK][BLOCK_COLUMNS];

static void sum_task(const outer_product *p, int64_t r0, int64_t n0) {
    int64_t ranks = MIN(TASK_RANK, p->rank - r0), columns = MIN(BLOCK_COLUMNS, p->n - n0);
    task_sums totals ALIGNED;
    memset(totals, 0, ranks * sizeof totals[0]);
    for (int64_t t0 = 0; t0 < p->m; t0 += TOKENS) {
        const float *thin = p->thin + t0 * p->thin_stride + r0, *wide = p->wide + t0 * p->wide_stride + n0;
        operands x = {thin, wide, 1, p->thin_stride, p->wide_stride, MIN(TOKENS, p->m - t0)};
        int64_t j = 0, ahead = TOKENS * p->wide_stride;
        for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS, x.b += TILE_COLUMNS)
            add_outer_panel(TILE_VECTORS, totals[0] + j, BLOCK_COLUMNS, x, ranks, ahead);
        for (; j + LANES <= columns; j += LANES, x.b += LANES)
            add_outer_panel(1, totals[0] + j, BLOCK_COLUMNS, x, ranks, ahead);
        for (; j < columns; j++)
            for (int64_t t = 0; t < x.depth; t++)
                for (int64_t r = 0; r < ranks; r++) totals[r][j] += thin[t * x.a_column + r] * wide[t * x.b_row + j];
    }
    float *out = p->out + r0 * p->out_row + n0 * p->out_column, scale = p->scale;
    for (int64_t r = 0; r < ranks; r++)
        for (int64_t j = 0; j < columns; j++) out[r * p->out_row + j * p->out_column] = scale * totals[r][j];
}

static void run_tasks(const void *arguments, int64_t share, int64_t shares) {
    const outer_job *job = arguments;
    int64_t task = 0, own = next_task(job->taken);
    for (const outer_product *p = job->products; p < job->products + job->count; p++)
        for (int64_t n0 = 0; n0 < p->n; n0 += BLOCK_COLUMNS)
            for (int64_t r0 = 0; r0 < p->rank; r0 += TASK_RANK)
                if (task++ == own) sum_task(p, r0, n0), own = next_task(job->taken);
}

EXPORTED int64_t outer_products(int64_t threads, const outer_product *products, int64_t count) {
    int64_t taken = 0, work = 0;
    for (int64_t i = 0; i < count; i++) work += products[i].m * products[i].rank * products[i].n;
    parallel(work < WORTH_THREADS ? 1 : threads, run_tasks, &(outer_job){products, count, &taken});
    return 1;
}
#endif
