// The element type of this build, and fp32 maths written so that the compiler vectorises it.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

#ifdef ELEMENT_BF16
typedef uint16_t element;

static inline float upcast(element value) { return float_from_bits((uint32_t)value << 16); }

// Rounds to nearest, ties to even, as torch does.
static inline element downcast(float value) {
    uint32_t bits = bits_of(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float element;

static inline float upcast(element value) { return value; }

static inline element downcast(float value) { return value; }
#endif

// exp(x) for x <= 0, to a relative error of 3e-7. NaN stays NaN. Results under e^-60 are zero, which keeps
// slow subnormal numbers out of the matmuls that follow.
static inline float exp_negative(float x) {
    // Adding 1.5 * 2^23 leaves round(x / ln 2) in the low bits.
    float shifted = x * 1.44269504f + 12582912.0f;
    float n = shifted - 12582912.0f;
    // ln 2 is split in two so that the first product is exact.
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 120 + r * (1.0f / 720);
    series = 1.0f / 6 + r * (1.0f / 24 + r * series);
    series = 1.0f + r * (1.0f + r * (0.5f + r * series));
    float result = series * float_from_bits((bits_of(shifted) + 127) << 23);
    return x < -60.0f ? 0.0f : result;
}

static inline float sigmoid(float x) {
    float small = exp_negative(-fabsf(x));
    return (x < 0 ? small : 1.0f) / (1.0f + small);
}
