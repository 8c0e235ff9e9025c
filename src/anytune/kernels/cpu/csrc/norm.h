// RMSNorm's factor. A stored norm and a deferred one both take it from here, so that they have the same bits.
#pragma once
#include "element.h"
#include "vector.h"

INLINE float inverse_rms_of(const element *values, int64_t width, float eps) {
    vector squares[2] = {0};
    int64_t at = 0;
    for (; at + 2 * LANES <= width; at += 2 * LANES) {
        float run[2 * LANES];
#pragma omp simd
        for (int i = 0; i < 2 * LANES; i++) run[i] = upcast(values[at + i]);
        for (int v = 0; v < 2; v++) squares[v] += ((vector *)run)[v] * ((vector *)run)[v];
    }
    float sum = total_of(squares[0] + squares[1]);
    for (; at < width; at++) sum = fmaf(upcast(values[at]), upcast(values[at]), sum);
    return 1 / sqrtf(sum / width + eps);
}
