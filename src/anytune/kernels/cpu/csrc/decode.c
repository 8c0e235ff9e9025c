// Decodes whole quantised weights.
#include "nf4.h"

// Waking the other threads is worth it only above this many values.
#define WORTH_THREADS 16384

void decode_nf4(int64_t threads, element *restrict out, const uint8_t *restrict packed, const float *codes,
                const void *scales, const float *scale_codes, const float *group_scales, float offset,
                int64_t block, int64_t size) {
    nf4_weight weight = {packed, scales, codes, scale_codes, group_scales, offset, block};
#pragma omp parallel for num_threads(threads) if (size > WORTH_THREADS)
    for (int64_t first = 0; first < size; first += 1024) {
        float values[1024];
        int64_t count = MIN(1024, size - first);
        nf4_read(values, &weight, first, count);
#pragma omp simd
        for (int64_t i = 0; i < count; i++) out[first + i] = downcast(values[i]);
    }
}

void decode_int8(int64_t threads, element *restrict out, const int8_t *restrict packed, const float *scales,
                 int64_t rows, int64_t width) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        float scale = scales[row];
#pragma omp simd
        for (int64_t i = 0; i < width; i++) out[row * width + i] = downcast(packed[row * width + i] * scale);
    }
}

void decode_fp8(int64_t threads, element *restrict out, const uint8_t *restrict packed, const float *restrict levels,
                const float *scales, int64_t run, int64_t rows, int64_t width) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const float *scale = scales + row * ((width + run - 1) / run);
        for (int64_t first = row * width, last = first + width; first < last; first += run, scale++) {
            int64_t end = first + run < last ? first + run : last;
            float factor = *scale;
#pragma omp simd
            for (int64_t i = first; i < end; i++) out[i] = downcast(levels[packed[i]] * factor);
        }
    }
}
