// Decodes any run of a 4-bit weight's values to fp32.
#pragma once
#include "element.h"
#include "vector.h"
#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

typedef struct {
    const uint8_t *packed;
    // Codes of 8 bits, or floats if there are no group scales.
    const void *scales;
    const float *codes, *scale_codes, *group_scales;
    float offset;
    // A power of two, and at least 8.
    int64_t block;
} nf4_weight;

INLINE float block_scale(const nf4_weight *weight, int64_t block) {
    if (!weight->group_scales) return ((const float *)weight->scales)[block];
    uint8_t code = ((const uint8_t *)weight->scales)[block];
    // volatile keeps the product and the sum from fusing, so that they round as bitsandbytes' do.
    volatile float centred = weight->scale_codes[code] * weight->group_scales[block / 256];
    return centred + weight->offset;
}

// to[:count] = the values from `first` on.
INLINE void nf4_read(float *to, const nf4_weight *weight, int64_t first, int64_t count) {
    const uint8_t *packed = weight->packed;
    const float *codes = weight->codes;
    int64_t last = weight->block - 1, shift = __builtin_ctzll(weight->block);
    for (int64_t at = first; at < first + count;) {
        int64_t end = MIN(first + count, (at | last) + 1);
        float scale = block_scale(weight, at >> shift);
#ifdef __AVX2__
        // The 16 levels fit in two registers, and a nibble's top bit chooses between them.
        __m256 low = _mm256_loadu_ps(codes) * scale, high = _mm256_loadu_ps(codes + 8) * scale;
        const __m256i down = _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24);
        for (; at % 2 == 0 && at + 8 <= end; at += 8, to += 8) {
            int32_t bytes;
            memcpy(&bytes, packed + at / 2, sizeof bytes);
            __m256i nibbles = _mm256_srlv_epi32(_mm256_set1_epi32(bytes), down);
            __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(nibbles, 28));
            __m256 from_low = _mm256_permutevar8x32_ps(low, nibbles);
            _mm256_storeu_ps(to, _mm256_blendv_ps(from_low, _mm256_permutevar8x32_ps(high, nibbles), is_high));
        }
#elif defined(__ARM_NEON)
        // The 16 levels are a table of 64 bytes, in which each lane looks up the four bytes of its level.
        uint8x16x4_t levels;
        for (int i = 0; i < 4; i++) levels.val[i] = (uint8x16_t)(vld1q_f32(codes + 4 * i) * scale);
        const int32x4_t down[] = {{-4, 0, -12, -8}, {-20, -16, -28, -24}};
        for (; at % 2 == 0 && at + 8 <= end; at += 8) {
            uint32_t bytes;
            memcpy(&bytes, packed + at / 2, sizeof bytes);
            for (int i = 0; i < 2; i++, to += 4) {
                uint32x4_t places = (vshlq_u32(vdupq_n_u32(bytes), down[i]) & 15) * 0x04040404 + 0x03020100;
                vst1q_f32(to, (float32x4_t)vqtbl4q_u8(levels, (uint8x16_t)places));
            }
        }
#endif
        for (; at < end; at++) *to++ = codes[packed[at / 2] >> (at % 2 ? 0 : 4) & 15] * scale;
    }
}
