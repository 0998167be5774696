// Eight floats at a time, from and to the model's type. Needs AVX2, FMA and F16C.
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

enum { FLOAT32, BFLOAT16, FLOAT16 };
enum { LANES = 8, CACHE_LINE = 64 };
enum { WORTH_THREADS = 1 << 16 };  // products; fewer are done before other threads have woken
enum { DONE, NO_MEMORY, NO_SUCH_PAGE };

typedef __m256 vec;
typedef uint32_t words __attribute__((vector_size(32)));
typedef int32_t ints __attribute__((vector_size(32)));

INLINE int64_t item_bytes(int64_t type) { return type == FLOAT32 ? 4 : 2; }

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE void *allocate(int64_t bytes) { return aligned_alloc(CACHE_LINE, ceil_div(bytes + 1, CACHE_LINE) * CACHE_LINE); }

INLINE vec splat(float value) { return _mm256_set1_ps(value); }

// sum + a * b. Left to itself, the compiler reads the operands from memory again for each product.
INLINE vec add_product(vec sum, vec a, vec b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vec load(const void *from, int64_t index, int64_t type) {
    if (type == FLOAT32) return _mm256_loadu_ps((const float *)from + index);
    __m128i halves = _mm_loadu_si128((const void *)((const uint16_t *)from + index));
    if (type == FLOAT16) return _mm256_cvtph_ps(halves);
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

// To the nearest value, and ties to the even one, as torch rounds.
INLINE __m128i narrow(vec values, int64_t type) {
    if (type == FLOAT16) return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    words bits = (words)values, is_nan = (words)(values != values);
    __m256i rounded = (__m256i)(((bits + 0x7FFF + (bits >> 16 & 1)) | is_nan) >> 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

INLINE void store(void *to, int64_t index, vec values, int64_t type) {
    if (type == FLOAT32) _mm256_storeu_ps((float *)to + index, values);
    else _mm_storeu_si128((void *)((uint16_t *)to + index), narrow(values, type));
}
