// Decodes any run of a 4-bit weight's values to fp32.
#pragma once
#include "element.h"
#include "vector.h"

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
#if defined(__AVX2__) && !defined(__clang__)
        // The 16 levels fit in two registers, so a shuffle looks up 8 values at once.
        typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
        typedef int32_t integers __attribute__((vector_size(32)));
        floats low = *(const floats *)codes * scale, high = *(const floats *)(codes + 8) * scale;
        for (; at % 2 == 0 && at + 8 <= end; at += 8, to += 8) {
            int32_t word;
            memcpy(&word, packed + at / 2, sizeof word);
            integers nibbles = ((integers){0} + word) >> (integers){4, 0, 12, 8, 20, 16, 28, 24};
            *(floats *)to = __builtin_shuffle(low, high, nibbles & 15);
        }
#endif
        for (; at < end; at++) *to++ = codes[packed[at / 2] >> (at % 2 ? 0 : 4) & 15] * scale;
    }
}
