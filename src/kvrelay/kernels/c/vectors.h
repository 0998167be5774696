// Vectors of floats, from and to the model's type: sixteen with AVX-512, and eight with AVX2, FMA and F16C.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// With constant arguments these are templates: each call compiles to loops of fixed length over registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#ifdef __AVX512F__
enum { LANES = 16, REGISTERS = 32 };
typedef __m512 vec;
typedef __m512i whole_vec;
typedef __m256i half_vec;
#define WIDE(name) _mm512_##name
#else
enum { LANES = 8, REGISTERS = 16 };
typedef __m256 vec;
typedef __m256i whole_vec;
typedef __m128i half_vec;
#define WIDE(name) _mm256_##name
#endif

enum { FLOAT32, BFLOAT16, FLOAT16 };
enum { CACHE_LINE = 64 };
enum { WORTH_THREADS = 1 << 16 };  // products; fewer are done before other threads have woken
enum { DONE, NO_MEMORY, NO_SUCH_PAGE };

typedef uint32_t words __attribute__((vector_size(sizeof(vec))));
typedef int32_t ints __attribute__((vector_size(sizeof(vec))));

INLINE int64_t item_bytes(int64_t type) { return type == FLOAT32 ? 4 : 2; }

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE void *allocate(int64_t bytes) { return aligned_alloc(CACHE_LINE, ceil_div(bytes + 1, CACHE_LINE) * CACHE_LINE); }

INLINE vec splat(float value) { return WIDE(set1_ps)(value); }

INLINE vec larger(vec a, vec b) { return WIDE(max_ps)(a, b); }

INLINE vec choose(ints is_first, vec first, vec second) {
    return (vec)((is_first & (ints)first) | (~is_first & (ints)second));
}

INLINE int any_lane(ints flags) {
    int32_t any = 0;
    for (int lane = 0; lane < LANES; lane++) any |= flags[lane];
    return any != 0;
}

INLINE half_vec load_half(const void *from) {
    half_vec shorts;
    memcpy(&shorts, from, sizeof shorts);
    return shorts;
}

// The bits of the 16-bit values at `from`, each in the low half of a lane.
INLINE words load_shorts(const void *from) { return (words)WIDE(cvtepu16_epi32)(load_half(from)); }

INLINE vec load(const void *from, int64_t index, int64_t type) {
    if (type == FLOAT32) return WIDE(loadu_ps)((const float *)from + index);
    if (type == BFLOAT16) return (vec)(load_shorts((const uint16_t *)from + index) << 16);
    return WIDE(cvtph_ps)(load_half((const uint16_t *)from + index));
}

// To the nearest bfloat16, and ties to the even one, as torch rounds. It is in the high half of each lane.
INLINE words round_to_bfloat16(vec values) {
    words bits = (words)values, is_nan = (words)(values != values);
    return ((bits + 0x7FFF + (bits >> 16 & 1)) | is_nan) & ~0xFFFF;
}

INLINE half_vec narrow(vec values, int64_t type) {
    if (type == FLOAT16) return WIDE(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
    whole_vec bits = (whole_vec)(round_to_bfloat16(values) >> 16);
#ifdef __AVX512F__
    return _mm512_cvtepi32_epi16(bits);
#else
    return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
#endif
}

INLINE void store(void *to, int64_t index, vec values, int64_t type) {
    half_vec shorts = narrow(values, type);
    if (type == FLOAT32) WIDE(storeu_ps)((float *)to + index, values);
    else memcpy((uint16_t *)to + index, &shorts, sizeof shorts);
}

// As if stored and loaded again, for kernels that round wherever transformers does.
INLINE vec rounded(vec values, int64_t type) {
    if (type == FLOAT16) return WIDE(cvtph_ps)(narrow(values, type));
    return type == BFLOAT16 ? (vec)round_to_bfloat16(values) : values;
}

// e^x for x <= 0, to a relative error of about 1e-7 times (2 - x). It is 0 below -60, as subnormal products are slow.
INLINE vec exponential(vec x) {
    const float ROUNDER = 0x1.8p23f + 127;  // added to a number, it leaves that, whole and biased, in the low bits
    vec power = x * 1.44269504f, shifted = power + ROUNDER, f = power - (shifted - ROUNDER);
    vec y = (((((1.5403530e-4f * f + 1.3400432e-3f) * f + 9.6181291e-3f) * f + 5.5503272e-2f) * f + 0.24022651f) * f +
             0.69314718f) * f + 1;
    return choose(x < -60, splat(0), y * (vec)((words)shifted << 23));
}

// Products are taken of *cells* of 32 bits: a float, or a pair of bfloat16 where the processor multiplies those.
INLINE int per_cell(int64_t type) {
#ifdef __AVX512BF16__
    if (type == BFLOAT16) return 2;
#endif
    return 1;
}

// sum + a * b, of cells. Left to itself, the compiler reads the operands from memory again for each product.
INLINE vec add_product(vec sum, vec a, vec b, int per_cell) {
    if (per_cell == 2) __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
