// The gated activations of an MLP. Tensors are contiguous, and `grad` is null in forward.
#include "gate.h"
#include "threads.h"

typedef struct {
    const element *gate_up, *grad;
    element *out;
    int64_t rows, width, gelu;
} gate_job;

INLINE void activate_row(element *to, const element *gates, int64_t width, int gelu) {
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        float gate = upcast(gates[i]);
        to[i] = downcast(gate * opening(gate, gelu) * upcast(gates[width + i]));
    }
}

static void activate(const void *data, int64_t first, int64_t end) {
    const gate_job job = *(const gate_job *)data;
    for (int64_t at = first * job.width; at < end * job.width; at += job.width)
        if (job.gelu)
            activate_row(job.out + at, job.gate_up + 2 * at, job.width, 1);
        else
            activate_row(job.out + at, job.gate_up + 2 * at, job.width, 0);
}

EXPORTED void gated_forward(int64_t threads, const gate_job *job) {
    parallel_for(threads, job->rows, job->width, activate, job);
}

INLINE void activate_row_backward(element *to, const element *gates, const element *grad, int64_t width, int gelu) {
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        float gate = upcast(gates[i]), open = opening(gate, gelu), passed = upcast(grad[i]) * open;
        to[i] = downcast(passed * upcast(gates[width + i]) * relative_slope(gate, open, gelu));
        to[width + i] = downcast(passed * gate);
    }
}

static void activate_backward(const void *data, int64_t first, int64_t end) {
    const gate_job job = *(const gate_job *)data;
    for (int64_t at = first * job.width; at < end * job.width; at += job.width)
        if (job.gelu)
            activate_row_backward(job.out + 2 * at, job.gate_up + 2 * at, job.grad + at, job.width, 1);
        else
            activate_row_backward(job.out + 2 * at, job.gate_up + 2 * at, job.grad + at, job.width, 0);
}

EXPORTED void gated_backward(int64_t threads, const gate_job *job) {
    parallel_for(threads, job->rows, job->width, activate_backward, job);
}

// NaN stays NaN, which fminf would hide.
static inline float capped(float value, float limit) { return value > limit ? limit : value; }

static inline float clamped(float value, float limit) { return value < -limit ? -limit : capped(value, limit); }

// gpt-oss's activation. Each gate is followed by its up projection, so rows need not be told apart.
typedef struct {
    const element *pairs, *grad;
    element *out;
    int64_t size;
    float steepness, limit;
} clamp_job;

static void activate_clamped(const void *data, int64_t first, int64_t end) {
    const clamp_job job = *(const clamp_job *)data;
#pragma omp simd
    for (int64_t i = first; i < end; i++) {
        float gate = capped(upcast(job.pairs[2 * i]), job.limit), up = clamped(upcast(job.pairs[2 * i + 1]), job.limit);
        job.out[i] = downcast(gate * sigmoid(job.steepness * gate) * (up + 1));
    }
}

EXPORTED void clamped_forward(int64_t threads, const clamp_job *job) {
    parallel_for(threads, job->size, 1, activate_clamped, job);
}

static void activate_clamped_backward(const void *data, int64_t first, int64_t end) {
    const clamp_job job = *(const clamp_job *)data;
#pragma omp simd
    for (int64_t i = first; i < end; i++) {
        float raw_gate = upcast(job.pairs[2 * i]), raw_up = upcast(job.pairs[2 * i + 1]);
        float gate = capped(raw_gate, job.limit), open = sigmoid(job.steepness * gate);
        float passed = upcast(job.grad[i]) * open, slope = 1 + job.steepness * gate * (1 - open);
        job.out[2 * i] = downcast(raw_gate > job.limit ? 0 : passed * (clamped(raw_up, job.limit) + 1) * slope);
        job.out[2 * i + 1] = downcast(fabsf(raw_up) > job.limit ? 0 : passed * gate);
    }
}

EXPORTED void clamped_backward(int64_t threads, const clamp_job *job) {
    parallel_for(threads, job->size, 1, activate_clamped_backward, job);
}
