// The matmul's inner loops: a strip of a few rows meets packed panels of b.
#pragma once
#include "product.h"

// Runs of memory that are read later, such as a window that is still to be packed. Each tile fetches one.
typedef struct {
    const uint8_t *next;
    int64_t left, stride, step;
} upcoming;

// A few rows of out, and all that their tiles read.
typedef struct {
    float *out;
    const float *onto, *a, *low, *centres;
    // The packed panels of b and of the adapter's `up`, and in int16 each column's step.
    const float *base, *update, *steps;
    upcoming *runs;
    int64_t out_stride, onto_stride, a_row, a_column, low_stride, depth, rank, columns, ahead;
    float alpha;
} strip;

enum { DENSE, STRIDED, INT16 };

// For each form of a, the strips of 6 rows, of 4 and of 1.
extern void (*const strips[][3])(const strip *);

// Up to TILE_ROWS rows from `row` on.
INLINE void multiply_rows(int form, strip s, int64_t row, int64_t end) {
    for (int64_t done = row; row < end; done = end - row == 6 ? 6 : end - row >= 4 ? 4 : 1, row += done) {
        s.out += done * s.out_stride, s.a += done * s.a_row;
        if (s.onto) s.onto += done * s.onto_stride;
        if (s.rank) s.low += done * s.low_stride;
        strips[form][end - row == 6 ? 0 : end - row >= 4 ? 1 : 2](&s);
    }
}
