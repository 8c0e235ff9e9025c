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

#define LOG2_E 1.44269504089f
// Added to x, 1.5 * 2^23 + 127 leaves in the low bits the biased exponent of the power of two that is nearest to 2^x.
#define TO_EXPONENT 12583039.0f
// 2^r for |r| <= 1/2, to a relative error of 2e-7. It takes a float or a vector.
#define SMALL_POWER(r) \
    (1.0f + r * (0.693146978f + r * (0.240222421f + r * (0.0555073374f + r * (0.00967151281f + r * 0.00132647272f)))))

// exp(x) for |x| < 87, to a relative error of 2e-7 + |x| * 6e-8. NaN stays NaN.
static inline float exp_in_range(float x) {
    float shifted = x * LOG2_E + TO_EXPONENT, r = x * LOG2_E - (shifted - TO_EXPONENT);
    return SMALL_POWER(r) * float_from_bits(bits_of(shifted) << 23);
}

// These two give zero under e^-60, which keeps slow subnormal numbers out of the matmuls that follow.
static inline float exp_negative(float x) {
    float result = exp_in_range(x);
    return x < -60.0f ? 0.0f : result;
}

static inline float sigmoid(float x) {
    float result = 1 / (1 + exp_in_range(-60.0f > -x ? -60.0f : -x));
    return x < -60.0f ? 0.0f : result;
}
