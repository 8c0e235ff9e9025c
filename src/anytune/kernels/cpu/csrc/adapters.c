// Element-wise work of adapters: dropout, and DoRA's scaling of columns. Tensors are contiguous.
#include "counter_hash.h"
#include "element.h"
#include "threads.h"
#include "vector.h"

typedef struct {
    const element *x;
    element *out;
    const uint32_t *key;
    int64_t rows, width, threshold;
    float if_kept, if_dropped;
    int64_t accumulate;
} mask_job;

static void mask_rows(const void *arguments, int64_t first, int64_t end) {
    const mask_job job = *(const mask_job *)arguments;
    const uint32_t *key = job.key;
    int32_t least = job.threshold, count = job.width;
    float if_kept = job.if_kept, if_dropped = job.if_dropped;
    for (int64_t row = first; row < end; row++) {
        uint32_t start = mixed(row * STRIDE + key[0], key[1]), salt = mixed(row * STRIDE + key[1], key[0]);
        const element *from = job.x + row * job.width;
        element *to = job.out + row * job.width;
#define VALUE(i) (upcast(from[i]) * ((int32_t)mixed(start + i * STRIDE, salt) >= least ? if_kept : if_dropped))
        if (job.accumulate) {
#pragma omp simd
            for (int32_t i = 0; i < count; i++) to[i] = downcast(upcast(to[i]) + VALUE(i));
        } else {
#pragma omp simd
            for (int32_t i = 0; i < count; i++) to[i] = downcast(VALUE(i));
        }
    }
}

EXPORTED void masked(int64_t threads, const mask_job *job) {
    parallel_for(threads, job->rows, job->width, mask_rows, job);
}

typedef struct {
    const element *x;
    const float *factors;
    const element *bias;
    element *out;
    int64_t rows, width;
} scaling_job;

static void scale_rows(const void *arguments, int64_t first, int64_t end) {
    const scaling_job job = *(const scaling_job *)arguments;
    for (int64_t at = first * job.width; at < end * job.width; at += job.width) {
        if (job.bias) {
#pragma omp simd
            for (int64_t i = 0; i < job.width; i++)
                job.out[at + i] = downcast(upcast(job.x[at + i]) * job.factors[i] + upcast(job.bias[i]));
        } else {
#pragma omp simd
            for (int64_t i = 0; i < job.width; i++) job.out[at + i] = downcast(upcast(job.x[at + i]) * job.factors[i]);
        }
    }
}

EXPORTED void scale_columns(int64_t threads, const scaling_job *job) {
    parallel_for(threads, job->rows, job->width, scale_rows, job);
}

#define COLUMNS 64

typedef struct {
    const element *grad, *x;
    const float *factors;
    element *x_grad;
    float *sums;
    int64_t rows, width;
} scaling_backward_job;

static void sum_columns(const void *arguments, int64_t start, int64_t stop) {
    const scaling_backward_job job = *(const scaling_backward_job *)arguments;
    int64_t first = start * COLUMNS, end = MIN(stop * COLUMNS, job.width);
    for (int64_t i = first; i < end; i++) job.sums[i] = 0;
    for (int64_t at = 0; at < job.rows * job.width; at += job.width)
#pragma omp simd
        for (int64_t i = first; i < end; i++) {
            job.sums[i] += upcast(job.grad[at + i]) * upcast(job.x[at + i]);
            job.x_grad[at + i] = downcast(upcast(job.grad[at + i]) * job.factors[i]);
        }
}

// Threads share out the columns, so the order of each sum does not depend on their number.
EXPORTED void scale_columns_backward(int64_t threads, const scaling_backward_job *job) {
    parallel_for(threads, CEIL_DIV(job->width, COLUMNS), job->rows * COLUMNS, sum_columns, job);
}
