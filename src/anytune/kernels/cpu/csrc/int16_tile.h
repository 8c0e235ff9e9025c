// The inner loop of the int16 matmul: sums[i][j] = the products of the cells of row i and of column j.
//
// It is assembly because compilers spill the sums of a tile to the stack, at a quarter to a half of the rate. The
// number of cells is even. Meanwhile the loop fetches from `ahead` on, and goes `step` bytes further every two cells.
#pragma once
#include "int16.h"

typedef integers integer_tile[TILE_ROWS][TILE_VECTORS];

#if LANES > 4
// Registers are named by number. The sums come first, then the vectors of b, then a cell of a, then products.
#if LANES == 16
#define R(number) "%%zmm" #number
#define LEFT R(28)
#define PRODUCT R(29)
#define OTHER_PRODUCT R(30)
#define ZERO "vpxord"
#define ROWS(DO) \
    DO(0, 0, 1, 2, 3) DO(1, 4, 5, 6, 7) DO(2, 8, 9, 10, 11) DO(3, 12, 13, 14, 15) DO(4, 16, 17, 18, 19) \
    DO(5, 20, 21, 22, 23)
#define VECTORS(DO, i, w, x, y, z) DO(i, 0, 24, w) DO(i, 1, 25, x) DO(i, 2, 26, y) DO(i, 3, 27, z)
#define DOT "vpdpwssd"
#define ADD_VECTORS(w, x, y, z) ADD_TWO(24, 25, w, x) ADD_TWO(26, 27, y, z)
#define MORE_CLOBBERS \
    , "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26", "xmm27", \
    "xmm28", "xmm29", "xmm30"
#else
#define R(number) "%%ymm" #number
#define LEFT R(14)
#define PRODUCT R(15)
#define OTHER_PRODUCT LEFT
#define ZERO "vpxor"
#define ROWS(DO) DO(0, 0, 1, , ) DO(1, 2, 3, , ) DO(2, 4, 5, , ) DO(3, 6, 7, , ) DO(4, 8, 9, , ) DO(5, 10, 11, , )
#define VECTORS(DO, i, w, x, y, z) DO(i, 0, 12, w) DO(i, 1, 13, x)
#define DOT "%{vex%} vpdpwssd"
#define ADD_VECTORS(w, x, y, z) ADD_TWO(12, 13, w, x)
#define MORE_CLOBBERS
#endif

#define OP(name, first, second, result) name " " first "," second "," result "\n"
// Without VNNI, this order is 7% faster on Zen 3 than an addition after each product.
#define ADD_TWO(b, c, w, x)                                                                 \
    ".if %c[vnni]\n" OP(DOT, R(b), LEFT, R(w)) OP(DOT, R(c), LEFT, R(x))                    \
    ".else\n" OP("vpmaddwd", R(b), LEFT, PRODUCT) OP("vpmaddwd", R(c), LEFT, OTHER_PRODUCT) \
    OP("vpaddd", PRODUCT, R(w), R(w)) OP("vpaddd", OTHER_PRODUCT, R(x), R(x)) ".endif\n"
#define CLEAR(i, v, right, sum) OP(ZERO, R(sum), R(sum), R(sum))
#define LOAD(i, v, right, sum) "vmovups (\\cell*%c[vectors]+" #v ")*%c[bytes](%[b])," R(right) "\n"
#define STORE(i, v, right, sum) "vmovups " R(sum) ",(" #i "*%c[vectors]+" #v ")*%c[bytes](%[sums])\n"
#define IF_ROW(i, code) ".if " #i " < %c[rows]\n" code ".endif\n"
#define CLEAR_ROW(i, ...) IF_ROW(i, VECTORS(CLEAR, i, __VA_ARGS__))
#define STORE_ROW(i, ...) IF_ROW(i, VECTORS(STORE, i, __VA_ARGS__))
#define ADD_ROW(i, ...) \
    IF_ROW(i, "vbroadcastss " #i "*%c[a_row]+4*\\cell(%[a])," LEFT "\n" ADD_VECTORS(__VA_ARGS__))

#define LOOP(height, with_vnni)                                                                    \
    __asm__ volatile(ROWS(CLEAR_ROW) ".p2align 5\n1:\nprefetcht0 (%[ahead])\n"                     \
                     ".irp cell,0,1\n" VECTORS(LOAD, , , , , ) ROWS(ADD_ROW) ".endr\n"             \
                     "add %[step],%[ahead]\nadd $8,%[a]\nadd $2*%c[vectors]*%c[bytes],%[b]\n"      \
                     "sub $2,%[cells]\njnz 1b\n" ROWS(STORE_ROW)                                   \
                     : [a] "+&r"(a), [b] "+&r"(b), [cells] "+&r"(cells), [ahead] "+&r"(ahead)      \
                     : [sums] "r"(sums), [step] "r"(step), [rows] "i"(height), [vnni] "i"(with_vnni), \
                       [vectors] "i"(TILE_VECTORS), [bytes] "i"(4 * LANES), [a_row] "i"(4 * ROW_CELLS) \
                     : "cc", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", \
                       "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15" MORE_CLOBBERS)

#define SUM_CELLS(height)                                                                            \
    static void sum_cells_##height(integer_tile sums, const float *a, const float *b, int64_t cells, \
                                   const void *ahead, int64_t step) {                                \
        if (has_vnni) LOOP(height, 1);                                                               \
        else LOOP(height, 0);                                                                        \
    }
#else
// For any other CPU, on which it is right but not fast.
INLINE words low_halves(words cells) { return (words)((integers)(cells << 16) >> 16); }

INLINE words high_halves(words cells) { return (words)((integers)cells >> 16); }

#define SUM_CELLS(height)                                                                                            \
    static void sum_cells_##height(integer_tile sums, const float *a, const float *b, int64_t cells,                 \
                                   const void *ahead, int64_t step) {                                                \
        for (int i = 0; i < height; i++)                                                                             \
            for (int v = 0; v < TILE_VECTORS; v++) {                                                                 \
                words sum = {0};                                                                                     \
                for (int64_t p = 0; p < cells; p++) {                                                                \
                    words left = (words){0} + bits_of(a[i * ROW_CELLS + p]);                                         \
                    words right = ((const words *)b)[p * TILE_VECTORS + v];                                          \
                    sum += low_halves(left) * low_halves(right) + high_halves(left) * high_halves(right);            \
                }                                                                                                    \
                sums[i][v] = (integers)sum;                                                                          \
            }                                                                                                        \
    }
#endif

SUM_CELLS(6)
SUM_CELLS(4)
SUM_CELLS(1)
