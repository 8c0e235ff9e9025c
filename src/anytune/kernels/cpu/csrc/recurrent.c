// The short convolution and the gated norm of recurrent layers. Each tensor has a stride from token to token.
#include "element.h"
#include "threads.h"
#include "vector.h"

#define TILE 512

enum { PLAIN, SILU, SILU_BACKWARD, REVERSED };

// Under SILU_BACKWARD, `out` is multiplied by the SiLU's slope. `taps` is [count, width], and `bias` may be null.
typedef struct {
    const element *x;
    int64_t x_stride;
    const float *taps, *bias;
    const int64_t *offsets;
    element *out;
    int64_t out_stride, tokens, width, count, mode;
} conv_job;

static void convolve(const void *data, int64_t first, int64_t end) {
    const conv_job job = *(const conv_job *)data;
    for (int64_t token = first; token < end; token++)
        for (int64_t start = 0; start < job.width; start += TILE) {
            int64_t size = MIN(TILE, job.width - start);
            float totals[TILE];
            for (int64_t i = 0; i < size; i++) totals[i] = job.bias ? job.bias[start + i] : 0;
            for (int64_t lag = 0; lag < job.count; lag++) {
                int64_t later = job.mode == REVERSED ? token + lag : token;
                if (later >= job.tokens || job.offsets[later] < lag) break;
                const element *from = job.x + (job.mode == REVERSED ? later : token - lag) * job.x_stride + start;
                const float *weights = job.taps + (job.count - 1 - lag) * job.width + start;
#pragma omp simd
                for (int64_t i = 0; i < size; i++) totals[i] += upcast(from[i]) * weights[i];
            }
            element *to = job.out + token * job.out_stride + start;
            if (job.mode == SILU) {
#pragma omp simd
                for (int64_t i = 0; i < size; i++) to[i] = downcast(totals[i] * sigmoid(totals[i]));
            } else if (job.mode == SILU_BACKWARD) {
#pragma omp simd
                for (int64_t i = 0; i < size; i++) {
                    float open = sigmoid(totals[i]);
                    to[i] = downcast(upcast(to[i]) * open * (1 + totals[i] * (1 - open)));
                }
            } else {
#pragma omp simd
                for (int64_t i = 0; i < size; i++) to[i] = downcast(totals[i]);
            }
        }
}

EXPORTED void short_conv(int64_t threads, const conv_job *job) {
    parallel_for(threads, job->tokens, job->width, convolve, job);
}

INLINE float inverse_rms(const element *x, int64_t width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += upcast(x[i]) * upcast(x[i]);
    return 1 / sqrtf(squares / width + eps);
}

typedef struct {
    element *values;
    int64_t stride;
} strided;

// In backward, `out` is the gradient of `x`.
typedef struct {
    const float *weight;
    int64_t tokens, heads, width, silu;
    float eps;
    strided x, gate, out, grad, gate_grad;
} gated_norm_job;

#define AT(tensor) (job.tensor.values + token * job.tensor.stride + at)

static void normalise(const void *data, int64_t first, int64_t end) {
    const gated_norm_job job = *(const gated_norm_job *)data;
    int32_t is_silu = job.silu;
    for (int64_t token = first, width = job.width; token < end; token++)
        for (int64_t at = 0; at < job.heads * width; at += width) {
            const element *from = AT(x), *gates = AT(gate);
            element *to = AT(out);
            float inverse = inverse_rms(from, width, job.eps);
#pragma omp simd
            for (int64_t i = 0; i < width; i++) {
                float z = upcast(gates[i]);
                to[i] = downcast(upcast(from[i]) * inverse * job.weight[i] * sigmoid(z) * (is_silu ? z : 1));
            }
        }
}

EXPORTED void gated_norm_forward(int64_t threads, const gated_norm_job *job) {
    parallel_for(threads, job->tokens, job->heads * job->width, normalise, job);
}

static void normalise_backward(const void *data, int64_t first, int64_t end) {
    const gated_norm_job job = *(const gated_norm_job *)data;
    int32_t is_silu = job.silu;
    for (int64_t token = first, width = job.width; token < end; token++)
        for (int64_t at = 0; at < job.heads * width; at += width) {
            const element *from = AT(x), *gates = AT(gate), *outer = AT(grad);
            element *to = AT(out), *to_gate = AT(gate_grad);
            float inverse = inverse_rms(from, width, job.eps), products = 0, inner[width];
#pragma omp simd reduction(+ : products)
            for (int64_t i = 0; i < width; i++) {
                float z = upcast(gates[i]), open = sigmoid(z), weighted = upcast(outer[i]) * job.weight[i] * open;
                inner[i] = weighted * (is_silu ? z : 1);
                products += inner[i] * upcast(from[i]);
                to_gate[i] = downcast(weighted * upcast(from[i]) * inverse * (is_silu ? 1 + z * (1 - open) : 1 - open));
            }
            float along_x = products / width * inverse * inverse;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) to[i] = downcast((inner[i] - upcast(from[i]) * along_x) * inverse);
        }
}

EXPORTED void gated_norm_backward(int64_t threads, const gated_norm_job *job) {
    parallel_for(threads, job->tokens, job->heads * job->width, normalise_backward, job);
}
