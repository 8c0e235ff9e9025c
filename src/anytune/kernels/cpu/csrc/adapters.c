// Element-wise work of adapters: dropout, and DoRA's scaling of columns. Tensors are contiguous.
#include "counter_hash.h"
#include "element.h"
#include "vector.h"

#define WORTH_THREADS 16384

void masked(int64_t threads, const element *x, element *out, const uint32_t *key, int64_t rows, int64_t width,
            int64_t threshold, float if_kept, float if_dropped, int64_t accumulate) {
    int32_t least = threshold, count = width;
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        uint32_t start = mixed(row * STRIDE + key[0], key[1]), salt = mixed(row * STRIDE + key[1], key[0]);
        const element *from = x + row * width;
        element *to = out + row * width;
#define VALUE(i) (upcast(from[i]) * ((int32_t)mixed(start + i * STRIDE, salt) >= least ? if_kept : if_dropped))
        if (accumulate) {
#pragma omp simd
            for (int32_t i = 0; i < count; i++) to[i] = downcast(upcast(to[i]) + VALUE(i));
        } else {
#pragma omp simd
            for (int32_t i = 0; i < count; i++) to[i] = downcast(VALUE(i));
        }
    }
}

void scale_columns(int64_t threads, const element *x, const float *factors, const element *bias, element *out,
                   int64_t rows, int64_t width) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = row * width;
        if (bias) {
#pragma omp simd
            for (int64_t i = 0; i < width; i++)
                out[at + i] = downcast(upcast(x[at + i]) * factors[i] + upcast(bias[i]));
        } else {
#pragma omp simd
            for (int64_t i = 0; i < width; i++) out[at + i] = downcast(upcast(x[at + i]) * factors[i]);
        }
    }
}

// Threads share out the columns, so the order of each sum does not depend on their number.
void scale_columns_backward(int64_t threads, const element *grad, const element *x, const float *factors,
                            element *x_grad, float *sums, int64_t rows, int64_t width) {
    int64_t share = CEIL_DIV(width, 64 * threads) * 64;
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t first = 0; first < width; first += share) {
        int64_t end = MIN(first + share, width);
        memset(sums + first, 0, (end - first) * sizeof(float));
        for (int64_t at = 0; at < rows * width; at += width)
#pragma omp simd
            for (int64_t i = first; i < end; i++) {
                sums[i] += upcast(grad[at + i]) * upcast(x[at + i]);
                x_grad[at + i] = downcast(upcast(grad[at + i]) * factors[i]);
            }
    }
}
