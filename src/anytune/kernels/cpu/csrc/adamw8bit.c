// The update of ops/adamw8bit.py. A block's moments are in fp32 only while it is in the first-level cache.
#include "counter_hash.h"
#include "element.h"
#include "threads.h"
#include "vector.h"

#define BLOCK 256
#define FLOOR 1e-20f

// Each rate is 1 - beta.
typedef struct {
    float *values;
    const float *grad;
    int8_t *first;
    uint8_t *second;
    float *scales;
    const float *step, *skip;
    int64_t size;
    float lr, rate1, rate2, eps, shrink;
} update_job;

static void update(const void *data, int64_t first_block, int64_t end) {
    const update_job job = *(const update_job *)data;
    float *restrict values = job.values;
    const float *restrict grad = job.grad;
    int8_t *restrict first = job.first;
    uint8_t *restrict second = job.second;
    float step_size = job.lr / (1 - pow(1.0 - job.rate1, *job.step));
    float correction = 1 / sqrt(1 - pow(1.0 - job.rate2, *job.step));
    uint32_t number = *job.step;
    for (int64_t at = first_block * BLOCK; at < end * BLOCK; at += BLOCK) {
        int32_t count = MIN(BLOCK, job.size - at);
        float means[BLOCK], squares[BLOCK], *own = job.scales + at / BLOCK * 2;
        float mean_scale = own[0], square_scale = own[1];
        // Magnitudes are compared by their bits, since clang vectorises no reduction to the largest float.
        uint32_t largest_mean = bits_of(FLOOR), largest_square = bits_of(FLOOR);
#pragma omp simd reduction(max : largest_mean, largest_square)
        for (int32_t i = 0; i < count; i++) {
            float g = grad[at + i], mean = first[at + i] * (1.0f / 127), square = second[at + i] * (1.0f / 255);
            mean = mean * mean * mean * fabsf(mean) * mean_scale;
            square *= square, square *= square, square = square * square * square_scale;
            means[i] = mean += (g - mean) * job.rate1;
            squares[i] = square += (g * g - square) * job.rate2;
            values[at + i] = values[at + i] * job.shrink - step_size * mean / (sqrtf(square) * correction + job.eps);
            largest_mean = MAX(bits_of(fabsf(mean)), largest_mean);
            largest_square = MAX(bits_of(square), largest_square);
        }
        own[0] = float_from_bits(largest_mean), own[1] = float_from_bits(largest_square);
        float per_mean = 1 / own[0], per_square = 1 / own[1];
#pragma omp simd
        for (int32_t i = 0; i < count; i++) {
            uint32_t bits = mixed(((uint32_t)at + i) * STRIDE, 0) + number * STRIDE;
            float dither = ((int32_t)(bits >> 16) + 0.5f) / 65536;
            int32_t mean = sqrtf(sqrtf(fabsf(means[i]) * per_mean)) * 127 + dither;
            int32_t square = sqrtf(sqrtf(sqrtf(squares[i] * per_square))) * 255 + dither;
            first[at + i] = means[i] < 0 ? -MIN(mean, 127) : MIN(mean, 127);
            second[at + i] = MIN(square, 255);
        }
    }
}

EXPORTED void adamw8bit(int64_t threads, const update_job *job) {
    if (!*job->skip) parallel_for(threads, CEIL_DIV(job->size, BLOCK), 2 * BLOCK, update, job);
}
