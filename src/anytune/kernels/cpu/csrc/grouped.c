// matmul.c's product for each expert, on rows that lie sorted by expert. `ends` says where each one's rows end.
//
// An expert's rows are too few to share out well, so threads take whole experts. Only one with more than a thread's
// fair share is worked on by all. No sum depends on which way it was shared.
#ifdef ELEMENT_FP32
#include "product.h"

#define NF4_GROUP 256

// Returns 0 if memory ran out.
typedef int64_t (*expert_task)(const void *job, int64_t threads, int64_t expert, int64_t first, int64_t rows);

typedef struct {
    expert_task task;
    const void *job;
    const int32_t *ends;
    int64_t count, most, *taken, *has_memory;
} expert_loop;

static void run_small_experts(const void *job, int64_t share, int64_t shares) {
    const expert_loop *loop = job;
    for (int64_t e; (e = next_task(loop->taken)) < loop->count;) {
        int64_t first = e ? loop->ends[e - 1] : 0, rows = loop->ends[e] - first;
        if (rows <= loop->most && !loop->task(loop->job, 1, e, first, rows))
            __atomic_store_n(loop->has_memory, 0, __ATOMIC_RELAXED);
    }
}

static int64_t for_each_expert(int64_t threads, const int32_t *ends, int64_t count, expert_task task, const void *job) {
    int64_t most = ends[count - 1] / (2 * threads), taken = 0, has_memory = 1;
    for (int64_t e = 0, first = 0; e < count; first = ends[e++])
        if (ends[e] - first > most) has_memory &= task(job, threads, e, first, ends[e] - first);
    parallel(threads, run_small_experts, &(expert_loop){task, job, ends, count, most, &taken, &has_memory});
    return has_memory;
}

typedef struct {
    // The product of all rows with the first expert's matrices. Each expert's b is dense, and in NF4 is whole blocks.
    // `onto` is null or the biases, and the rank may be any.
    product whole;
    const int32_t *ends;
    // In int16, the bytes from one expert's table to the next.
    int64_t table_stride;
    // One fp32 scale for each block, for experts that begin inside a group of scales.
    float *scratch;
} grouped_product;

static int64_t multiply(const void *arguments, int64_t threads, int64_t expert, int64_t first, int64_t rows) {
    const grouped_product *job = arguments;
    if (!rows) return 1;
    product p = job->whole;
    int64_t size = p.n * p.k, skipped = expert * size;
    nf4_weight *b = &p.b.data;
    b->packed += skipped * bits_per_value(p.b.kind) / 8;
    if (p.b.kind == INT8) {
        b->scales = (const float *)b->scales + expert * (p.b.transposed ? p.n : p.k);
    } else if (p.b.kind == NF4 && job->scratch) {
        float *scales = job->scratch + skipped / b->block;
        for (int64_t i = 0; i < size / b->block; i++) scales[i] = block_scale(b, skipped / b->block + i);
        b->scales = scales, b->group_scales = NULL;
    } else if (p.b.kind == NF4 && b->group_scales) {
        b->scales = (const uint8_t *)b->scales + skipped / b->block, b->group_scales += skipped / b->block / NF4_GROUP;
    } else if (p.b.kind == NF4) {
        b->scales = (const float *)b->scales + skipped / b->block;
    }
    p.m = rows, p.out += first * p.out_stride, p.a += first * p.a_row;
    if (p.onto) p.onto += expert * p.n;
    if (p.rank) p.low += first * p.low_stride, p.up += expert * p.rank * p.n;
    if (p.table) p.table = (int16_table *)((char *)p.table + expert * job->table_stride);
    if (p.rank <= MAX_RANK) return matmul(threads, &p, 1);
    stored_matrix up = {FP32, p.up_stride, p.up_transposed, {(const uint8_t *)p.up}};
    product update = {p.out, p.out, p.low, p.out_stride, p.out_stride, p.low_stride, 1, rows, p.n, p.rank, up,
                      .alpha = p.scale, .group_size = 1};
    p.rank = 0;
    return matmul(threads, (product[]){p, update}, 2);
}

EXPORTED int64_t grouped_matmul(int64_t threads, const grouped_product *job, int64_t experts) {
    return for_each_expert(threads, job->ends, experts, multiply, job);
}

typedef struct {
    // The sum over all rows, into the first expert's dense result.
    outer_product whole;
    const int32_t *ends;
} grouped_outer_product;

static int64_t sum_outer(const void *job, int64_t threads, int64_t expert, int64_t first, int64_t rows) {
    outer_product p = ((const grouped_outer_product *)job)->whole;
    p.m = rows, p.out += expert * p.rank * p.n, p.thin += first * p.thin_stride, p.wide += first * p.wide_stride;
    return outer_products(threads, &p, 1);
}

EXPORTED int64_t grouped_outer(int64_t threads, const grouped_outer_product *job, int64_t experts) {
    return for_each_expert(threads, job->ends, experts, sum_outer, job);
}
#endif
