// An activation that is made a run at a time by the kernel that reads it.
#pragma once
#include "gate.h"
#include "norm.h"

enum { STORED, NORMED, GATED, GATED_GRAD };

// STORED is `values` itself. NORMED is their RMSNorm with the weight `other`. GATED is the gated activation of
// `values`, whose rows hold the gates and then the up projection; if there is an `other`, it gets them packed.
// GATED_GRAD is the gradient of such `values`, from that of their activation in `other`.
typedef struct {
    int64_t kind;
    const float *values;
    float *other;
    int64_t stride, other_stride, width, gelu;
    // Whether each gate shares 32 bits with its value of the up projection, as ops/deferred.py describes.
    int64_t is_packed;
    float eps, offset;
} activation;

#define PACKED_BIAS (96 << 9)

INLINE uint32_t to_16_bits(float value) {
    int32_t bits = bits_of(value), magnitude = ((((bits & INT32_MAX) >> 13) + 1) >> 1) - PACKED_BIAS;
    return (bits >> 16 & 0x8000) | MIN(MAX(magnitude, 0), 0x7fff);
}

INLINE float from_16_bits(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fff, whole = (bits & 0x8000) << 16 | (magnitude + PACKED_BIAS) << 14;
    return float_from_bits(magnitude == 0x7fff ? UINT32_MAX : magnitude ? whole : 0);
}

#define EACH_VALUE(count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)

// What all of a row's values are multiplied by.
INLINE float row_factor(const activation *a, int64_t row) {
    return a->kind == NORMED ? inverse_rms_of(a->values + row * a->stride, a->width, a->eps) : 1;
}

#define GATE (is_packed ? from_16_bits(bits_of(gates[i])) : gates[i])
#define UP (is_packed ? from_16_bits(bits_of(gates[i]) >> 16) : gates[half + i])

// `gelu` and `is_packed` are constants wherever this is inlined.
INLINE void make_gated_run(float *to, const activation *a, int64_t row, int64_t first, int64_t count, int gelu,
                           int is_packed) {
    const float *gates = a->values + row * a->stride + first;
    int64_t half = a->kind == GATED ? a->width : a->width / 2;
    if (a->kind == GATED) {
        EACH_VALUE(count) to[i] = GATE * opening(GATE, gelu) * UP;
        if (is_packed || !a->other) return;
        float *packed = a->other + row * a->other_stride + first;
        EACH_VALUE(count) packed[i] = float_from_bits(to_16_bits(GATE) | to_16_bits(UP) << 16);
        return;
    }
    // The run may reach from the gates' gradient into the up projection's.
    int64_t of_gates = MIN(MAX(half - first, 0), count);
    const float *grads = a->other + row * a->other_stride + first;
    EACH_VALUE(of_gates) {
        float open = opening(GATE, gelu);
        to[i] = grads[i] * open * UP * relative_slope(GATE, open, gelu);
    }
    to += of_gates, gates += of_gates - half, grads += of_gates - half;
    EACH_VALUE(count - of_gates) to[i] = grads[i] * opening(GATE, gelu) * GATE;
}

// to[:count] = the values of a row from column `first` on.
INLINE void make_run(float *to, const activation *a, int64_t row, int64_t first, int64_t count, float factor) {
    const float *values = a->values + row * a->stride + first;
    if (a->kind == STORED) {
        EACH_VALUE(count) to[i] = values[i];
    } else if (a->kind == NORMED) {
        const float *weight = a->other + first, offset = a->offset;
        EACH_VALUE(count) to[i] = values[i] * factor * (weight[i] + offset);
    } else if (a->is_packed) {
        a->gelu ? make_gated_run(to, a, row, first, count, 1, 1) : make_gated_run(to, a, row, first, count, 0, 1);
    } else {
        a->gelu ? make_gated_run(to, a, row, first, count, 1, 0) : make_gated_run(to, a, row, first, count, 0, 0);
    }
}
