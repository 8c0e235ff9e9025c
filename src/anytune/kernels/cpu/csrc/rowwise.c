// Kernels that work on one row at a time. Each reads its row from memory once. Tensors are contiguous
// unless a stride is given.
#include "element.h"
#include "vector.h"

// Waking the other threads is worth it only above this many elements of work.
#define WORTH_THREADS 16384

// A token has `groups` rows of `width` values, side by side, and a stride to the next token. `weight` is fp32.
void rms_norm_forward(int64_t threads, const element *x, int64_t x_stride, const float *weight, element *out,
                      int64_t out_stride, int64_t tokens, int64_t groups, int64_t width, float eps, float offset) {
#pragma omp parallel for num_threads(threads) if (tokens * groups * width > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t at = 0; at < groups * width; at += width) {
            const element *from = x + token * x_stride + at;
            element *to = out + token * out_stride + at;
            float squares = 0;
#pragma omp simd reduction(+ : squares)
            for (int64_t i = 0; i < width; i++) squares += upcast(from[i]) * upcast(from[i]);
            float inverse_rms = 1 / sqrtf(squares / width + eps);
#pragma omp simd
            for (int64_t i = 0; i < width; i++) to[i] = downcast(upcast(from[i]) * inverse_rms * (weight[i] + offset));
        }
}

// `grad`, `skip` and `out` have one stride. `skip` may be null, and `out` may be `grad`.
void rms_norm_backward(int64_t threads, const element *x, int64_t x_stride, const float *weight, const element *grad,
                       const element *skip, element *out, int64_t stride, int64_t tokens, int64_t groups,
                       int64_t width, float eps, float offset) {
#pragma omp parallel for num_threads(threads) if (tokens * groups * width > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t group = 0; group < groups; group++) {
            const element *from = x + token * x_stride + group * width;
            int64_t at = token * stride + group * width;
            float squares = 0, products = 0;
#pragma omp simd reduction(+ : squares, products)
            for (int64_t i = 0; i < width; i++) {
                squares += upcast(from[i]) * upcast(from[i]);
                products += upcast(from[i]) * upcast(grad[at + i]) * (weight[i] + offset);
            }
            float inverse_rms = 1 / sqrtf(squares / width + eps);
            float along_x = products / width * inverse_rms * inverse_rms;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) {
                float result = (upcast(grad[at + i]) * (weight[i] + offset) - upcast(from[i]) * along_x) * inverse_rms;
                out[at + i] = downcast(skip ? result + upcast(skip[at + i]) : result);
            }
        }
}

// Strides are of a token and of a head. `out` may be `x`. `direction` is 1, or -1 for the inverse rotation.
void rope_rotate(int64_t threads, const element *x, int64_t x_stride, int64_t x_head_stride, element *out,
                 int64_t out_stride, int64_t out_head_stride, const float *cosines, const float *sines,
                 int64_t tokens, int64_t heads, int64_t half, float direction) {
#pragma omp parallel for num_threads(threads) if (tokens * heads * half > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t head = 0; head < heads; head++) {
            const element *from = x + token * x_stride + head * x_head_stride;
            element *to = out + token * out_stride + head * out_head_stride;
#pragma omp simd
            for (int64_t i = 0; i < half; i++) {
                float cosine = cosines[token * half + i], sine = direction * sines[token * half + i];
                float first = upcast(from[i]), second = upcast(from[half + i]);
                to[i] = downcast(first * cosine - second * sine);
                to[half + i] = downcast(second * cosine + first * sine);
            }
        }
}

// SiLU and tanh GELU are both x * sigmoid(x * (linear + cubic * x * x)).
#define LINEAR(gelu) ((gelu) ? 1.59576912f : 1.0f)
#define CUBIC(gelu) ((gelu) ? 0.0713548163f : 0.0f)

void gated_forward(int64_t threads, const element *gate_up, element *out, int64_t rows, int64_t width,
                   int64_t gelu) {
    float linear = LINEAR(gelu), cubic = CUBIC(gelu);
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const element *gates = gate_up + row * 2 * width, *ups = gates + width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            float gate = upcast(gates[i]);
            out[row * width + i] = downcast(gate * sigmoid(gate * (linear + cubic * gate * gate)) * upcast(ups[i]));
        }
    }
}

void gated_backward(int64_t threads, const element *gate_up, const element *grad, element *out, int64_t rows,
                    int64_t width, int64_t gelu) {
    float linear = LINEAR(gelu), cubic = CUBIC(gelu);
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = row * 2 * width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            float gate = upcast(gate_up[at + i]), bend = cubic * gate * gate, open = sigmoid(gate * (linear + bend));
            float passed = upcast(grad[row * width + i]) * open;
            float slope = 1 + gate * (1 - open) * (linear + 3 * bend);
            out[at + i] = downcast(passed * upcast(gate_up[at + width + i]) * slope);
            out[at + width + i] = downcast(passed * gate);
        }
    }
}

static inline float transform(element raw, float scale, float cap) {
    float logit = upcast(raw) * scale;
    return cap ? cap * (2 * sigmoid(2 * logit / cap) - 1) : logit;
}

// Inlined into both of its calls, so that the usual case is compiled without the soft cap.
INLINE float row_cross_entropy(element *logits, int64_t width, int64_t target, float scale, float cap,
                               float grad_scale) {
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < width; i++) {
        float logit = transform(logits[i], scale, cap);
        largest = logit > largest ? logit : largest;
    }
    // Short runs are summed in fp32 and their sums in fp64, so a large vocabulary loses no digits.
    double total = 0;
    for (int64_t start = 0; start < width; start += 512) {
        int64_t end = start + 512 < width ? start + 512 : width;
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

void cross_entropy(int64_t threads, element *logits, const int64_t *targets, float *losses, int64_t rows,
                   int64_t width, float scale, float cap, float grad_scale) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        element *start = logits + row * width;
        losses[row] = cap ? row_cross_entropy(start, width, targets[row], scale, cap, grad_scale)
                          : row_cross_entropy(start, width, targets[row], scale, 0, grad_scale);
    }
}

// NaN stays NaN, which fminf would hide.
static inline float capped(float value, float limit) { return value > limit ? limit : value; }

static inline float clamped(float value, float limit) { return value < -limit ? -limit : capped(value, limit); }

// gpt-oss's activation. Each gate is followed by its up projection, so rows need not be told apart.
void clamped_forward(int64_t threads, const element *pairs, element *out, int64_t size, float steepness, float limit) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > WORTH_THREADS)
    for (int64_t i = 0; i < size; i++) {
        float gate = capped(upcast(pairs[2 * i]), limit), up = clamped(upcast(pairs[2 * i + 1]), limit);
        out[i] = downcast(gate * sigmoid(steepness * gate) * (up + 1));
    }
}

void clamped_backward(int64_t threads, const element *pairs, const element *grad, element *out, int64_t size,
                      float steepness, float limit) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > WORTH_THREADS)
    for (int64_t i = 0; i < size; i++) {
        float raw_gate = upcast(pairs[2 * i]), raw_up = upcast(pairs[2 * i + 1]), gate = capped(raw_gate, limit);
        float open = sigmoid(steepness * gate), passed = upcast(grad[i]) * open;
        float slope = 1 + steepness * gate * (1 - open);
        out[2 * i] = downcast(raw_gate > limit ? 0 : passed * (clamped(raw_up, limit) + 1) * slope);
        out[2 * i + 1] = downcast(fabsf(raw_up) > limit ? 0 : passed * gate);
    }
}
