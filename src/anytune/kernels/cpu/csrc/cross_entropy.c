// Cross-entropy of each row of logits, which are overwritten with their gradient.
#include "element.h"
#include "threads.h"
#include "vector.h"

#define RUN 512

static inline float transform(element raw, float scale, float cap) {
    float logit = upcast(raw) * scale;
    return cap ? cap * (2 * sigmoid(2 * logit / cap) - 1) : logit;
}

// Inlined into both of its calls, so that the usual case is compiled without the soft cap.
INLINE float row_cross_entropy(element *logits, int64_t width, int64_t target, float scale, float cap,
                               float grad_scale) {
    // Each lane keeps its own maximum, since clang vectorises no reduction to the largest float.
    float most[RUN], largest = -INFINITY;
    for (int i = 0; i < RUN; i++) most[i] = -INFINITY;
    for (int64_t start = 0; start < width; start += RUN)
#pragma omp simd
        for (int64_t i = 0; i < MIN(RUN, width - start); i++) {
            float logit = transform(logits[start + i], scale, cap);
            most[i] = logit > most[i] ? logit : most[i];
        }
    for (int i = 0; i < RUN; i++) largest = MAX(most[i], largest);
    // Short runs are summed in fp32 and their sums in fp64, so a large vocabulary loses no digits.
    double total = 0;
    for (int64_t start = 0; start < width; start += RUN) {
        int64_t end = MIN(start + RUN, width);
        float part = 0;
#pragma omp simd reduction(+ : part)
        for (int64_t i = start; i < end; i++) part += exp_negative(transform(logits[i], scale, cap) - largest);
        total += part;
    }
    float chosen = transform(logits[target], scale, cap), inverse_total = 1 / total;
    if (grad_scale) {
        int32_t hot = target;
#pragma omp simd
        for (int32_t i = 0; i < (int32_t)width; i++) {
            float logit = transform(logits[i], scale, cap);
            float grad = exp_negative(logit - largest) * inverse_total - (i == hot ? 1.0f : 0.0f);
            float slope = cap ? 1 - (logit / cap) * (logit / cap) : 1;
            logits[i] = downcast(grad * slope * (scale * grad_scale));
        }
    }
    return log(total) + (largest - chosen);
}

typedef struct {
    element *logits;
    const int64_t *targets;
    float *losses;
    int64_t rows, width;
    float scale, cap, grad_scale;
} loss_job;

static void loss_rows(const void *data, int64_t first, int64_t end) {
    const loss_job job = *(const loss_job *)data;
    for (int64_t row = first; row < end; row++) {
        element *start = job.logits + row * job.width;
        int64_t target = job.targets[row];
        job.losses[row] = job.cap ? row_cross_entropy(start, job.width, target, job.scale, job.cap, job.grad_scale)
                                  : row_cross_entropy(start, job.width, target, job.scale, 0, job.grad_scale);
    }
}

EXPORTED void cross_entropy(int64_t threads, const loss_job *job) {
    parallel_for(threads, job->rows, job->width, loss_rows, job);
}
