// Whether a run of KV is finite. finite.py explains the test.
#include "vectors.h"

// `num_words` is a multiple of LANES.
int all_finite(const uint32_t *kv, int64_t num_words, uint32_t exponents, uint32_t lowest_bits, uint32_t signs) {
    words carried = {0};
    for (int64_t i = 0; i < num_words; i += LANES) carried |= ((words)load(kv, i, FLOAT32) & exponents) + lowest_bits;
    return !any_lane((ints)(carried & signs));
}
