// RMSNorm and RoPE. Each reads its row from memory once.
#include "norm.h"
#include "threads.h"

// A token has `groups` rows of `width` values, side by side, and a stride to the next token. In backward, `grad` and
// `skip` have the stride of `out`; `skip` may be null, and `out` may be `grad`.
typedef struct {
    const element *x;
    int64_t x_stride;
    const float *weight;
    const element *grad, *skip;
    element *out;
    int64_t out_stride, tokens, groups, width;
    float eps, offset;
} norm_job;

static void normalise(const void *data, int64_t first, int64_t end) {
    const norm_job job = *(const norm_job *)data;
    for (int64_t token = first; token < end; token++)
        for (int64_t at = 0; at < job.groups * job.width; at += job.width) {
            const element *from = job.x + token * job.x_stride + at;
            element *to = job.out + token * job.out_stride + at;
            float inverse_rms = inverse_rms_of(from, job.width, job.eps);
#pragma omp simd
            for (int64_t i = 0; i < job.width; i++)
                to[i] = downcast(upcast(from[i]) * inverse_rms * (job.weight[i] + job.offset));
        }
}

EXPORTED void rms_norm_forward(int64_t threads, const norm_job *job) {
    parallel_for(threads, job->tokens, job->groups * job->width, normalise, job);
}

static void normalise_backward(const void *data, int64_t first, int64_t end) {
    const norm_job job = *(const norm_job *)data;
    for (int64_t token = first; token < end; token++)
        for (int64_t group = 0; group < job.groups; group++) {
            int64_t at = token * job.out_stride + group * job.width;
            const element *from = job.x + token * job.x_stride + group * job.width, *grad = job.grad + at;
            float squares = 0, products = 0;
#pragma omp simd reduction(+ : squares, products)
            for (int64_t i = 0; i < job.width; i++) {
                squares += upcast(from[i]) * upcast(from[i]);
                products += upcast(from[i]) * upcast(grad[i]) * (job.weight[i] + job.offset);
            }
            float inverse_rms = 1 / sqrtf(squares / job.width + job.eps);
            float along_x = products / job.width * inverse_rms * inverse_rms;
#pragma omp simd
            for (int64_t i = 0; i < job.width; i++) {
                float weighted = upcast(grad[i]) * (job.weight[i] + job.offset);
                float result = (weighted - upcast(from[i]) * along_x) * inverse_rms;
                job.out[at + i] = downcast(job.skip ? result + upcast(job.skip[at + i]) : result);
            }
        }
}

EXPORTED void rms_norm_backward(int64_t threads, const norm_job *job) {
    parallel_for(threads, job->tokens, job->groups * job->width, normalise_backward, job);
}

// Strides are of a token and of a head. `out` may be `x`. `direction` is 1, or -1 for the inverse rotation.
typedef struct {
    const element *x;
    int64_t x_stride, x_head_stride;
    element *out;
    int64_t out_stride, out_head_stride;
    const float *cosines, *sines;
    int64_t tokens, heads, half;
    float direction;
} rope_job;

static void rotate(const void *data, int64_t first, int64_t end) {
    const rope_job job = *(const rope_job *)data;
    for (int64_t token = first; token < end; token++)
        for (int64_t head = 0; head < job.heads; head++) {
            const element *from = job.x + token * job.x_stride + head * job.x_head_stride;
            const float *cosines = job.cosines + token * job.half, *sines = job.sines + token * job.half;
            element *to = job.out + token * job.out_stride + head * job.out_head_stride;
#pragma omp simd
            for (int64_t i = 0; i < job.half; i++) {
                float sine = job.direction * sines[i], low = upcast(from[i]), high = upcast(from[job.half + i]);
                to[i] = downcast(low * cosines[i] - high * sine);
                to[job.half + i] = downcast(high * cosines[i] + low * sine);
            }
        }
}

EXPORTED void rope_rotate(int64_t threads, const rope_job *job) {
    parallel_for(threads, job->tokens, job->heads * job->half, rotate, job);
}
