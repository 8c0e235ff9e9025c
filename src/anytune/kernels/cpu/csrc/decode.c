// Decodes whole quantised weights.
#include "nf4.h"
#include "threads.h"

#define NF4_RUN 1024

typedef struct {
    element *out;
    int64_t size;
    nf4_weight weight;
} nf4_job;

static void nf4_runs(const void *arguments, int64_t start, int64_t end) {
    const nf4_job job = *(const nf4_job *)arguments;
    for (int64_t first = start * NF4_RUN; first < end * NF4_RUN; first += NF4_RUN) {
        float values[NF4_RUN];
        int64_t count = MIN(NF4_RUN, job.size - first);
        nf4_read(values, &job.weight, first, count);
#pragma omp simd
        for (int64_t i = 0; i < count; i++) job.out[first + i] = downcast(values[i]);
    }
}

EXPORTED void decode_nf4(int64_t threads, const nf4_job *job) {
    parallel_for(threads, CEIL_DIV(job->size, NF4_RUN), NF4_RUN, nf4_runs, job);
}

typedef struct {
    element *out;
    const int8_t *packed;
    const float *scales;
    int64_t rows, width;
} int8_job;

static void int8_rows(const void *arguments, int64_t start, int64_t end) {
    const int8_job job = *(const int8_job *)arguments;
    for (int64_t row = start; row < end; row++) {
        float scale = job.scales[row];
#pragma omp simd
        for (int64_t i = row * job.width; i < (row + 1) * job.width; i++) job.out[i] = downcast(job.packed[i] * scale);
    }
}

EXPORTED void decode_int8(int64_t threads, const int8_job *job) {
    parallel_for(threads, job->rows, job->width, int8_rows, job);
}

typedef struct {
    element *out;
    const uint8_t *packed;
    const float *levels, *scales;
    int64_t run, rows, width;
} fp8_job;

static void fp8_rows(const void *arguments, int64_t start, int64_t end) {
    const fp8_job job = *(const fp8_job *)arguments;
    for (int64_t row = start; row < end; row++) {
        const float *scale = job.scales + row * CEIL_DIV(job.width, job.run);
        for (int64_t first = row * job.width, last = first + job.width; first < last; first += job.run, scale++) {
            int64_t stop = MIN(first + job.run, last);
            float factor = *scale;
#pragma omp simd
            for (int64_t i = first; i < stop; i++) job.out[i] = downcast(job.levels[job.packed[i]] * factor);
        }
    }
}

EXPORTED void decode_fp8(int64_t threads, const fp8_job *job) {
    parallel_for(threads, job->rows, job->width, fp8_rows, job);
}
