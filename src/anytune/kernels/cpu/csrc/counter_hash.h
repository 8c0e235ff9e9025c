// The hash of kernels/counter_hash.py.
#pragma once
#include <stdint.h>

#define STRIDE 0x9e3779b9u

static inline uint32_t mixed(uint32_t bits, uint32_t salt) {
    bits = (bits ^ bits >> 16) * 0x7feb352du ^ salt;
    return (bits ^ bits >> 15) * 0x846ca68bu;
}
