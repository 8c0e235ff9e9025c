// An activation that is made a run at a time by the kernel that reads it.
#pragma once
#include "gate.h"
#include "norm.h"

enum { STORED, NORMED, GATED, GATED_GRAD };

// STORED is `values` itself. NORMED is their RMSNorm with the weight `other`. GATED is the gated activation of
// `values`, whose rows hold the gates and then the up projection. GATED_GRAD is the gradient of such `values`, from
// that of their activation in `other`.
typedef struct {
    int64_t kind;
    const float *values, *other;
    int64_t stride, other_stride, width, gelu;
    float eps, offset;
} activation;

#define EACH_VALUE(count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)

// What all of a row's values are multiplied by.
INLINE float row_factor(const activation *a, int64_t row) {
    return a->kind == NORMED ? inverse_rms_of(a->values + row * a->stride, a->width, a->eps) : 1;
}

INLINE void make_gated_run(float *to, const activation *a, int64_t row, int64_t first, int64_t count, int gelu) {
    const float *gates = a->values + row * a->stride + first;
    if (a->kind == GATED) {
        const float *ups = gates + a->width;
        EACH_VALUE(count) to[i] = gates[i] * opening(gates[i], gelu) * ups[i];
        return;
    }
    // The run may reach from the gates' gradient into the up projection's.
    int64_t half = a->width / 2, of_gates = MIN(MAX(half - first, 0), count);
    const float *grads = a->other + row * a->other_stride + first;
    EACH_VALUE(of_gates) {
        float open = opening(gates[i], gelu);
        to[i] = grads[i] * open * gates[half + i] * relative_slope(gates[i], open, gelu);
    }
    to += of_gates, gates += of_gates - half, grads += of_gates - half;
    EACH_VALUE(count - of_gates) to[i] = grads[i] * opening(gates[i], gelu) * gates[i];
}

// to[:count] = the values of a row from column `first` on.
INLINE void make_run(float *to, const activation *a, int64_t row, int64_t first, int64_t count, float factor) {
    const float *values = a->values + row * a->stride + first;
    if (a->kind == STORED) {
        EACH_VALUE(count) to[i] = values[i];
    } else if (a->kind == NORMED) {
        const float *weight = a->other + first, offset = a->offset;
        EACH_VALUE(count) to[i] = values[i] * factor * (weight[i] + offset);
    } else if (a->gelu) {
        make_gated_run(to, a, row, first, count, 1);
    } else {
        make_gated_run(to, a, row, first, count, 0);
    }
}
