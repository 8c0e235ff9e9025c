// Finds the centres and scales with which a group's weights are rounded to 16-bit integers. They depend on the weights
// alone. ops/int16.py says what each is for.
#ifdef ELEMENT_FP32
#include <float.h>
#include <stdlib.h>

#include "int16.h"

// The least scale of a channel. The greatest is 1.
#define LEAST_SCALE 0x1p-30f
// A column is centred if its mean is this many standard errors from zero.
#define CLEAR_MEAN 6
// The depth of a window.
#define CHANNELS 96

typedef struct {
    const product *group, *member;
    // For each of the member's columns, 1 / its largest distance from its centre, or 0 if that is not finite.
    float *inverses;
    // For each channel, its sum of squares.
    float *squares;
} table_job;

#define EACH_COLUMN _Pragma("omp simd") for (int j = 0; j < TILE_COLUMNS; j++)

static window panel_of(const product *p, int64_t panel, int64_t k0, int64_t depth) {
    return (window){k0, MIN(depth, p->k - k0), panel * TILE_COLUMNS, MIN(TILE_COLUMNS, p->n - panel * TILE_COLUMNS)};
}

static void measure_columns(const void *arguments, int64_t first, int64_t end) {
    const table_job *job = arguments;
    float values[CHANNELS][TILE_COLUMNS] ALIGNED;
    for (int64_t panel = first; panel < end; panel++) {
        double sums[TILE_COLUMNS] = {0}, squares[TILE_COLUMNS] = {0};
        float least[TILE_COLUMNS], most[TILE_COLUMNS];
        EACH_COLUMN least[j] = INFINITY, most[j] = -INFINITY;
        for (int64_t k0 = 0; k0 < job->member->k; k0 += CHANNELS) {
            window part = panel_of(job->member, panel, k0, CHANNELS);
            pack_fp32(values[0], &job->member->b, part);
            for (int64_t p = 0; p < part.depth; p++) EACH_COLUMN {
                float value = values[p][j];
                sums[j] += value, squares[j] += (double)value * value;
                least[j] = MIN(value, least[j]), most[j] = MAX(value, most[j]);
            }
        }
        for (int j = 0; j < TILE_COLUMNS; j++) {
            float centre = sums[j] * sums[j] > CLEAR_MEAN * CLEAR_MEAN * squares[j] ? sums[j] / job->member->k : 0;
            float reach = MAX(MAX(most[j] - centre, centre - least[j]), FLT_MIN);
            column_centres(job->group, job->member)[panel * TILE_COLUMNS + j] = centre;
            job->inverses[panel * TILE_COLUMNS + j] = isfinite(sums[j]) ? 1 / reach : 0;
        }
    }
}

static void measure_channels(const void *arguments, int64_t first, int64_t end) {
    const table_job *job = arguments;
    float values[CHANNELS][TILE_COLUMNS] ALIGNED;
    for (int64_t k0 = first * CHANNELS; k0 < end * CHANNELS; k0 += CHANNELS) {
        float sums[CHANNELS][TILE_COLUMNS] ALIGNED = {0};
        int64_t depth = MIN(CHANNELS, job->member->k - k0);
        for (int64_t panel = 0; panel < CEIL_DIV(job->member->n, TILE_COLUMNS); panel++) {
            const float *inverses = job->inverses + panel * TILE_COLUMNS;
            const float *centres = column_centres(job->group, job->member) + panel * TILE_COLUMNS;
            pack_fp32(values[0], &job->member->b, panel_of(job->member, panel, k0, CHANNELS));
            for (int64_t p = 0; p < depth; p++) EACH_COLUMN {
                float value = (values[p][j] - centres[j]) * inverses[j];
                sums[p][j] += value == value ? value * value : 0;
            }
        }
        for (int64_t p = 0; p < depth; p++)
            for (int j = 0; j < TILE_COLUMNS; j++) job->squares[k0 + p] += sums[p][j];
    }
}

static void find_factors(const void *arguments, int64_t first, int64_t end) {
    const table_job *job = arguments;
    const float *channels = inverse_scales(job->group);
    float values[CHANNELS][TILE_COLUMNS] ALIGNED;
    int64_t k = job->member->k, slice = slice_depth(k);
    for (int64_t panel = first; panel < end; panel++)
        for (int64_t start = 0; start < k; start += slice) {
            const float *inverses = job->inverses + panel * TILE_COLUMNS;
            const float *centres = column_centres(job->group, job->member) + panel * TILE_COLUMNS;
            float squares[TILE_COLUMNS] = {0}, most[TILE_COLUMNS] = {0};
            for (int64_t k0 = start; k0 < MIN(start + slice, k); k0 += CHANNELS) {
                window part = panel_of(job->member, panel, k0, MIN(CHANNELS, start + slice - k0));
                pack_fp32(values[0], &job->member->b, part);
                for (int64_t p = 0; p < part.depth; p++) EACH_COLUMN {
                    float value = fabsf((values[p][j] - centres[j]) * channels[k0 + p]) * inverses[j];
                    squares[j] += value * value, most[j] = MAX(value, most[j]);
                }
            }
            float *factors = column_factors(job->group, job->member, start) + panel * TILE_COLUMNS;
            // A slice that is tiny beside the rest of its column may have lost its squares.
            for (int j = 0; j < TILE_COLUMNS; j++)
                factors[j] = inverses[j] ? fitting_factor(squares[j] + 0x1p-100f, most[j], 1 / inverses[j]) : NAN;
        }
}

int64_t make_table(int64_t threads, const product *group) {
    const product *end = group + group->group_size;
    int64_t k = group->k, size = k;
    for (const product *p = group; p < end; p++) size += ROUND_UP(p->n, TILE_COLUMNS);
    float *squares = calloc(size, sizeof(float)), largest = FLT_MIN;
    if (!squares) return 0;
    table_job job = {group, group, squares + k, squares};
    for (; job.member < end; job.inverses += ROUND_UP(job.member->n, TILE_COLUMNS), job.member++) {
        parallel_for(threads, CEIL_DIV(job.member->n, TILE_COLUMNS), k * TILE_COLUMNS, measure_columns, &job);
        parallel_for(threads, CEIL_DIV(k, CHANNELS), job.member->n * CHANNELS, measure_channels, &job);
    }
    for (int64_t i = 0; i < k; i++) largest = MAX(largest, squares[i]);
    for (int64_t i = 0; i < k; i++) {
        float scale = MAX(sqrtf(squares[i] / largest), LEAST_SCALE);
        channel_scales(group)[i] = scale, inverse_scales(group)[i] = 1 / scale;
    }
    job = (table_job){group, group, squares + k, squares};
    for (; job.member < end; job.inverses += ROUND_UP(job.member->n, TILE_COLUMNS), job.member++)
        parallel_for(threads, CEIL_DIV(job.member->n, TILE_COLUMNS), k * TILE_COLUMNS, find_factors, &job);
    free(squares);
    return 1;
}
#endif
