// matmul.c's product for each expert, on rows that lie sorted by expert. `ends` says where each one's rows end.
//
// An expert's rows are too few to share out well, so threads take whole experts. Only one with more than a thread's
// fair share is worked on by all. No sum depends on which way it was shared.
#ifdef ELEMENT_FP32
#include "nf4.h"

#define MAX_RANK 64
#define NF4_GROUP 256

enum { FP32, BF16, NF4, INT8 };

void matmul(int64_t threads, float *out, int64_t out_stride, const float *a, int64_t a_row, int64_t a_column, int64_t m,
            int64_t n, int64_t k, float alpha, int64_t accumulate, int64_t transposed, int64_t kind, int64_t stride,
            const void *values, const float *codes, const void *scales, const float *scale_codes,
            const float *group_scales, float offset, int64_t nf4_block, const float *low, int64_t low_row, int64_t rank,
            const float *up, int64_t up_stride, int64_t up_transposed, float scale);

typedef void (*expert_task)(const void *job, int64_t threads, int64_t expert, int64_t first, int64_t rows);

static void for_each_expert(int64_t threads, const int32_t *ends, int64_t count, expert_task task, const void *job) {
    int64_t most = ends[count - 1] / (2 * threads);
    for (int64_t e = 0, first = 0; e < count; first = ends[e++])
        if (ends[e] - first > most) task(job, threads, e, first, ends[e] - first);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t e = 0; e < count; e++) {
        int64_t first = e ? ends[e - 1] : 0;
        if (ends[e] - first <= most) task(job, 1, e, first, ends[e] - first);
    }
}

typedef struct {
    float *out;
    const float *a, *bias, *low, *up;
    int64_t n, k, transposed, kind, rank, up_transposed;
    // The weight in any format, though the fields have NF4's names.
    nf4_weight b;
    // One fp32 scale for each block, for experts that begin inside a group of scales.
    float *scratch;
} product;

static void multiply(const void *job, int64_t threads, int64_t expert, int64_t first, int64_t rows) {
    const product *p = job;
    if (!rows) return;
    int64_t n = p->n, k = p->k, rank = p->rank, skipped = expert * n * k;
    int64_t bits = p->kind == FP32 ? 32 : p->kind == BF16 ? 16 : p->kind == INT8 ? 8 : 4;
    nf4_weight b = p->b;
    b.packed += skipped * bits / 8;
    if (p->kind == INT8) {
        b.scales = (const float *)b.scales + expert * (p->transposed ? n : k);
    } else if (p->kind == NF4 && p->scratch) {
        float *scales = p->scratch + skipped / b.block;
        for (int64_t i = 0; i < n * k / b.block; i++) scales[i] = block_scale(&p->b, skipped / b.block + i);
        b.scales = scales, b.group_scales = NULL;
    } else if (p->kind == NF4 && b.group_scales) {
        b.scales = (const uint8_t *)b.scales + skipped / b.block, b.group_scales += skipped / b.block / NF4_GROUP;
    } else if (p->kind == NF4) {
        b.scales = (const float *)b.scales + skipped / b.block;
    }
    float *out = p->out + first * n;
    for (int64_t row = 0; p->bias && row < rows; row++) memcpy(out + row * n, p->bias + expert * n, n * sizeof(float));
    const float *low = rank ? p->low + first * rank : NULL, *up = rank ? p->up + expert * rank * n : NULL;
    int64_t up_stride = p->up_transposed ? rank : n;
    matmul(threads, out, n, p->a + first * k, k, 1, rows, n, k, 1, p->bias != NULL, p->transposed, p->kind,
           p->transposed ? k : n, b.packed, b.codes, b.scales, b.scale_codes, b.group_scales, b.offset, b.block, low,
           rank, rank > MAX_RANK ? 0 : rank, up, up_stride, p->up_transposed, 1);
    if (rank > MAX_RANK)
        matmul(threads, out, n, low, rank, 1, rows, n, rank, 1, 1, p->up_transposed, FP32, up_stride, up, NULL, NULL,
               NULL, NULL, 0, 0, NULL, 0, 0, NULL, 0, 0, 0);
}

// out = a @ b + bias + low @ up, all dense. Each expert's b is stored as [k, n], or with `transposed` as [n, k], and
// in NF4 is whole blocks. `up` is stored either way too. `bias` may be null, and the rank 0.
void grouped_matmul(int64_t threads, const int32_t *ends, int64_t count, float *out, const float *a, int64_t n,
                    int64_t k, int64_t transposed, int64_t kind, const uint8_t *values, const float *codes,
                    const void *scales, const float *scale_codes, const float *group_scales, float offset,
                    int64_t block, float *scratch, const float *bias, const float *low, int64_t rank, const float *up,
                    int64_t up_transposed) {
    nf4_weight b = {values, scales, codes, scale_codes, group_scales, offset, block};
    product job = {out, a, bias, low, up, n, k, transposed, kind, rank, up_transposed, b, scratch};
    for_each_expert(threads, ends, count, multiply, &job);
}

typedef struct {
    float *out;
    const float *a, *b;
    int64_t m, n;
} outer_product;

static void sum_outer(const void *job, int64_t threads, int64_t expert, int64_t first, int64_t rows) {
    const outer_product *p = job;
    int64_t m = p->m, n = p->n;
    if (!rows)
        memset(p->out + expert * m * n, 0, m * n * sizeof(float));
    else
        matmul(threads, p->out + expert * m * n, n, p->a + first * m, 1, m, m, n, rows, 1, 0, 0, FP32, n,
               p->b + first * n, NULL, NULL, NULL, NULL, 0, 0, NULL, 0, 0, NULL, 0, 0, 0);
}

// out[expert] = a' b over its rows, for dense a of [rows, m] and b of [rows, n].
void grouped_outer(int64_t threads, const int32_t *ends, int64_t count, float *out, const float *a, const float *b,
                   int64_t m, int64_t n) {
    outer_product job = {out, a, b, m, n};
    for_each_expert(threads, ends, count, sum_outer, &job);
}
#endif
