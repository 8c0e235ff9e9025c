// Decodes a whole weight of 8-bit floats.
#include "element.h"

// Waking the other threads costs more than this many values.
#define WORTH_THREADS 16384

void decode_fp8(int64_t threads, element *restrict out, const uint8_t *restrict packed, const float *restrict levels,
                const float *scales, int64_t run, int64_t rows, int64_t width) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const float *scale = scales + row * ((width + run - 1) / run);
        for (int64_t first = row * width, last = first + width; first < last; first += run, scale++) {
            int64_t end = first + run < last ? first + run : last;
            float factor = *scale;
#pragma omp simd
            for (int64_t i = first; i < end; i++) out[i] = narrow(levels[packed[i]] * factor);
        }
    }
}
