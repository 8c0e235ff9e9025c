// NF4 quantisation, to the same bytes as the plain form. It reads fp32 or bf16 in either build, so that a
// checkpoint's dtype never calls for a second library.
#include "element.h"
#include "threads.h"

enum { BLOCK = 64, GROUP = 256 };

// Fewer values than this take less time than a thread that has to be woken.
#define WORTH_THREADS (1 << 18)

// Divides by the largest magnitude, and returns it. Magnitudes are ordered as their bits are, with NaN on top.
static inline float normalise(float *values, int count) {
    int32_t most = 0;
    for (int i = 0; i < count; i++) {
        int32_t magnitude = bits_of(values[i]) & 0x7fffffff;
        most = magnitude > most ? magnitude : most;
    }
    float largest = float_from_bits(most), factor = 1.0f / (largest < 1e-37f ? 1e-37f : largest);
    for (int i = 0; i < count; i++) values[i] *= factor;
    return largest;
}

static inline float quantize_block(const void *weight, int is_bf16, int64_t start, int count,
                                   const float *restrict edges, uint8_t *restrict packed) {
    float values[BLOCK];
    const uint16_t *halves = weight;
    if (is_bf16)
        for (int i = 0; i < count; i++) values[i] = float_from_bits((uint32_t)halves[start + i] << 16);
    else
        memcpy(values, (const float *)weight + start, count * sizeof *values);
    for (int i = count; i < BLOCK; i++) values[i] = 0;
    float largest = normalise(values, BLOCK);
    int32_t codes[BLOCK];
#pragma omp simd
    for (int i = 0; i < BLOCK; i++) {
        // Counting down gives NaN the last code, as torch.bucketize does.
        int32_t code = 15;
#pragma GCC unroll 15
        for (int edge = 0; edge < 15; edge++) code -= edges[edge] >= values[i];
        codes[i] = code;
    }
    for (int i = 0; i < (count + 1) / 2; i++) packed[i] = codes[2 * i] << 4 | codes[2 * i + 1];
    return largest;
}

typedef struct {
    const void *weight;
    int64_t is_bf16;
    const float *edges;
    uint8_t *packed;
    float *largest;
    int64_t size;
} values_job;

static void quantize_blocks(const void *data, int64_t first, int64_t end) {
    const values_job job = *(const values_job *)data;
    for (int64_t at = first * BLOCK; at < end * BLOCK; at += BLOCK)
        job.largest[at / BLOCK] = quantize_block(job.weight, job.is_bf16, at, BLOCK, job.edges, job.packed + at / 2);
}

EXPORTED void nf4_quantize_values(int64_t threads, const values_job *job) {
    int64_t whole = job->size / BLOCK, at = whole * BLOCK, rest = job->size - at;
    parallel_for(job->size > WORTH_THREADS ? threads : 1, whole, BLOCK, quantize_blocks, job);
    if (rest)
        job->largest[whole] = quantize_block(job->weight, job->is_bf16, at, rest, job->edges, job->packed + at / 2);
}

typedef struct {
    const float *scales, *edges;
    uint8_t *codes;
    float *largest;
    int64_t size;
} scales_job;

static void quantize_groups(const void *data, int64_t first, int64_t end) {
    const scales_job job = *(const scales_job *)data;
    for (int64_t start = first * GROUP; start < end * GROUP; start += GROUP) {
        int count = job.size - start < GROUP ? job.size - start : GROUP;
        float values[GROUP];
        memcpy(values, job.scales + start, count * sizeof *values);
        job.largest[start / GROUP] = normalise(values, count);
        // A bisection of the 255 edges, a round at a time for all values, so that none waits for its last load.
        int32_t found[GROUP] = {0};
        for (int step = 128; step; step /= 2)
            for (int i = 0; i < count; i++) found[i] += step * !(job.edges[found[i] + step - 1] >= values[i]);
        for (int i = 0; i < count; i++) job.codes[start + i] = found[i];
    }
}

EXPORTED void nf4_quantize_scales(int64_t threads, const scales_job *job) {
    parallel_for(job->size > WORTH_THREADS ? threads : 1, (job->size + GROUP - 1) / GROUP, GROUP, quantize_groups, job);
}
