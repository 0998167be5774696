// The part of a page's checksum that depends on its bytes. checksum.py defines it.
#include "vectors.h"

typedef uint64_t longs __attribute__((vector_size(32)));

// A word times the low half of its multiplier takes 64 bits. Of its product with the high half only 32 count.
static uint64_t weighted_sum(const uint32_t *head, const uint64_t *multipliers, int64_t num_words) {
    longs low = {0}, high = {0};
    int64_t i = 0;
    for (; i + 4 <= num_words; i += 4) {
        __m256i four = _mm256_cvtepu32_epi64(_mm_loadu_si128((const void *)(head + i)));
        __m256i factors = _mm256_loadu_si256((const void *)(multipliers + i));
        low += (longs)_mm256_mul_epu32(four, factors);
        high += (longs)_mm256_mul_epu32(four, _mm256_srli_epi64(factors, 32));
    }
    longs sums = low + (high << 32);
    uint64_t sum = sums[0] + sums[1] + sums[2] + sums[3];
    for (; i < num_words; i++) sum += head[i] * multipliers[i];
    return sum;
}

int weighted_sums(uint64_t *sums, const uint32_t *kv, const uint64_t *multipliers, int64_t heads, int64_t num_words) {
    for (int64_t head = 0; head < heads; head++)
        sums[head] = weighted_sum(kv + head * num_words, multipliers, num_words);
    return DONE;
}
