// The widest fp32 vector of this CPU. It may lie at any address. Also a fast transpose.
#pragma once
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// A short loop that is unrolled, so that what it indexes stays in registers.
#define FOR(name, count) _Pragma("GCC unroll 4") for (int name = 0; name < (count); name++)

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

// The sum of a vector's lanes. Compilers would add them one after another, which takes as long as a short row's loop.
INLINE float total_of(vector values) {
    union {
        vector whole;
        quad parts[LANES / 4];
    } lanes = {values};
    quad sum = lanes.parts[0];
    for (int i = 1; i < LANES / 4; i++) sum += lanes.parts[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Eight floats, which a CPU with narrower vectors takes as two. These shuffles are one instruction each on x86.
typedef float octet __attribute__((vector_size(32), aligned(4), may_alias));
#define SHUFFLE __builtin_shufflevector
#define LOW(a, b) SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13)
#define HIGH(a, b) SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15)
#define FIRST_HALVES(a, b) SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11)
#define SECOND_HALVES(a, b) SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15)

// to[p * stride + i] = runs[i][at + p], for eight of each.
INLINE void transpose(float *to, int64_t stride, const float *const *runs, int64_t at) {
    octet quads[2][4];
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
        octet r0 = *(const octet *)(runs[4 * half] + at), r1 = *(const octet *)(runs[4 * half + 1] + at);
        octet r2 = *(const octet *)(runs[4 * half + 2] + at), r3 = *(const octet *)(runs[4 * half + 3] + at);
        octet even_low = LOW(r0, r2), even_high = HIGH(r0, r2), odd_low = LOW(r1, r3), odd_high = HIGH(r1, r3);
        quads[half][0] = LOW(even_low, odd_low), quads[half][1] = HIGH(even_low, odd_low);
        quads[half][2] = LOW(even_high, odd_high), quads[half][3] = HIGH(even_high, odd_high);
    }
#pragma GCC unroll 4
    for (int p = 0; p < 4; p++) {
        *(octet *)(to + p * stride) = FIRST_HALVES(quads[0][p], quads[1][p]);
        *(octet *)(to + (p + 4) * stride) = SECOND_HALVES(quads[0][p], quads[1][p]);
    }
}

// `total_of` for four vectors, in about the time of two.
INLINE quad totals_of(const vector *sums) {
    octet eights[4];
#if LANES == 16
    FOR(i, 4) eights[i] = SHUFFLE(sums[i], sums[i], 0, 1, 2, 3, 4, 5, 6, 7) +
                          SHUFFLE(sums[i], sums[i], 8, 9, 10, 11, 12, 13, 14, 15);
#else
    FOR(i, 4) eights[i] = SHUFFLE(sums[i], (vector){0}, 0, 1, 2, 3, 4, 5, 6, 7);
#endif
    octet even = LOW(eights[0], eights[2]) + HIGH(eights[0], eights[2]);
    octet odd = LOW(eights[1], eights[3]) + HIGH(eights[1], eights[3]), all = LOW(even, odd) + HIGH(even, odd);
    return SHUFFLE(all, all, 0, 1, 2, 3) + SHUFFLE(all, all, 4, 5, 6, 7);
}
