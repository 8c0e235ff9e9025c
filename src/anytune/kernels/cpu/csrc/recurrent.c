// The short convolution and the gated norm of recurrent layers. Each tensor has a stride from token to token.
#include "element.h"
#include "vector.h"

#define WORTH_THREADS 16384
#define TILE 512

enum { PLAIN, SILU, SILU_BACKWARD, REVERSED };

// Under SILU_BACKWARD, `out` is multiplied by the SiLU's slope. `taps` is [count, width], and `bias` may be null.
void short_conv(int64_t threads, const element *x, int64_t x_stride, const float *taps, const float *bias,
                const int64_t *offsets, element *out, int64_t out_stride, int64_t tokens, int64_t width, int64_t count,
                int64_t mode) {
#pragma omp parallel for num_threads(threads) if (tokens * width > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t start = 0; start < width; start += TILE) {
            int64_t size = MIN(TILE, width - start);
            float totals[TILE];
            for (int64_t i = 0; i < size; i++) totals[i] = bias ? bias[start + i] : 0;
            for (int64_t lag = 0; lag < count; lag++) {
                int64_t later = mode == REVERSED ? token + lag : token;
                if (later >= tokens || offsets[later] < lag) break;
                const element *from = x + (mode == REVERSED ? later : token - lag) * x_stride + start;
                const float *weights = taps + (count - 1 - lag) * width + start;
#pragma omp simd
                for (int64_t i = 0; i < size; i++) totals[i] += upcast(from[i]) * weights[i];
            }
            element *to = out + token * out_stride + start;
            if (mode == SILU) {
#pragma omp simd
                for (int64_t i = 0; i < size; i++) to[i] = downcast(totals[i] * sigmoid(totals[i]));
            } else if (mode == SILU_BACKWARD) {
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

INLINE float inverse_rms(const element *x, int64_t width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += upcast(x[i]) * upcast(x[i]);
    return 1 / sqrtf(squares / width + eps);
}

void gated_norm_forward(int64_t threads, const element *x, int64_t x_stride, const element *gate, int64_t gate_stride,
                        element *out, int64_t out_stride, const float *weight, int64_t tokens, int64_t heads,
                        int64_t width, float eps, int64_t silu) {
    int32_t is_silu = silu;
#pragma omp parallel for num_threads(threads) if (tokens * heads * width > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t at = 0; at < heads * width; at += width) {
            const element *from = x + token * x_stride + at, *gates = gate + token * gate_stride + at;
            element *to = out + token * out_stride + at;
            float inverse = inverse_rms(from, width, eps);
#pragma omp simd
            for (int64_t i = 0; i < width; i++) {
                float z = upcast(gates[i]);
                to[i] = downcast(upcast(from[i]) * inverse * weight[i] * sigmoid(z) * (is_silu ? z : 1));
            }
        }
}

void gated_norm_backward(int64_t threads, const element *x, int64_t x_stride, const element *gate, int64_t gate_stride,
                         const element *grad, int64_t grad_stride, element *x_grad, int64_t x_grad_stride,
                         element *gate_grad, int64_t gate_grad_stride, const float *weight, int64_t tokens,
                         int64_t heads, int64_t width, float eps, int64_t silu) {
    int32_t is_silu = silu;
#pragma omp parallel for num_threads(threads) if (tokens * heads * width > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t at = 0; at < heads * width; at += width) {
            const element *from = x + token * x_stride + at, *gates = gate + token * gate_stride + at;
            const element *outer = grad + token * grad_stride + at;
            element *to = x_grad + token * x_grad_stride + at, *to_gate = gate_grad + token * gate_grad_stride + at;
            float inverse = inverse_rms(from, width, eps), products = 0, inner[width];
#pragma omp simd reduction(+ : products)
            for (int64_t i = 0; i < width; i++) {
                float z = upcast(gates[i]), open = sigmoid(z), weighted = upcast(outer[i]) * weight[i] * open;
                inner[i] = weighted * (is_silu ? z : 1);
                products += inner[i] * upcast(from[i]);
                to_gate[i] = downcast(weighted * upcast(from[i]) * inverse * (is_silu ? 1 + z * (1 - open) : 1 - open));
            }
            float along_x = products / width * inverse * inverse;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) to[i] = downcast((inner[i] - upcast(from[i]) * along_x) * inverse);
        }
}
