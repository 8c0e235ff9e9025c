// gpt-oss's activation. Each gate is followed by its up projection, so rows need not be told apart.
#include "element.h"

// Waking the other threads costs more than this many values.
#define WORTH_THREADS 16384

// NaN stays NaN, which fminf would hide.
static inline float capped(float value, float limit) { return value > limit ? limit : value; }

static inline float clamped(float value, float limit) { return value < -limit ? -limit : capped(value, limit); }

void clamped_forward(int64_t threads, const element *pairs, element *out, int64_t size, float steepness, float limit) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > WORTH_THREADS)
    for (int64_t i = 0; i < size; i++) {
        float gate = capped(widen(pairs[2 * i]), limit), up = clamped(widen(pairs[2 * i + 1]), limit);
        out[i] = narrow(gate * sigmoid(steepness * gate) * (up + 1));
    }
}

void clamped_backward(int64_t threads, const element *pairs, const element *grad, element *out, int64_t size,
                      float steepness, float limit) {
#pragma omp parallel for simd num_threads(threads) if (parallel : size > WORTH_THREADS)
    for (int64_t i = 0; i < size; i++) {
        float raw_gate = widen(pairs[2 * i]), raw_up = widen(pairs[2 * i + 1]), gate = capped(raw_gate, limit);
        float open = sigmoid(steepness * gate), passed = widen(grad[i]) * open;
        float slope = 1 + steepness * gate * (1 - open);
        out[2 * i] = narrow(raw_gate > limit ? 0 : passed * (clamped(raw_up, limit) + 1) * slope);
        out[2 * i + 1] = narrow(fabsf(raw_up) > limit ? 0 : passed * gate);
    }
}
