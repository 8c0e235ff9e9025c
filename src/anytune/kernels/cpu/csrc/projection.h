// The arguments of joined projections, which kernels/cpu/projection.py writes.
#pragma once
#include "deferred.h"
#include "product.h"

// One projection. Without an adapter its rank is 0. A, B and their gradients are dense.
typedef struct {
    stored_matrix weight;
    int64_t width;
    int16_table *table;
    const float *a, *b;
    float *a_grad, *b_grad;
    int64_t rank;
    float scale;
} member;

// Forward makes `low`, which is x times each A, and then `out`, with `onto` added. Backward, which has a `grad`, makes
// `low_grad` and the adapters' gradients, and `out` is the gradient of x. If `out` is null, no frozen weight is read.
typedef struct {
    activation x, grad;
    float *out, *low, *low_grad;
    const float *onto;
    // Room for what the frozen weights meet, in cells or in fp32. If it is null, they meet the activation as stored.
    float *operand;
    // Room for the packed adapters, and then for the sums of each of the `shares` into which the tokens are cut.
    float *work;
    int64_t onto_stride, tokens, ranks, shares;
    member members[];
} projection_job;
