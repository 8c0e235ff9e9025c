// The gate of an MLP, which is x * opening(x): SiLU, or with `gelu` tanh GELU. `gelu` is a constant wherever these
// functions are inlined.
#pragma once
#include "element.h"
#include "vector.h"

#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC 0.0713548163f

INLINE float opening(float x, int gelu) { return sigmoid(gelu ? x * (GELU_LINEAR + GELU_CUBIC * x * x) : x); }

// The gate's derivative, over its opening.
INLINE float relative_slope(float x, float open, int gelu) {
    return 1 + x * (1 - open) * (gelu ? GELU_LINEAR + 3 * (GELU_CUBIC * x * x) : 1);
}
