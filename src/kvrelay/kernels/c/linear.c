// out = x @ weight.T + bias, in half precision with sums in float32. The weights are widened in registers, so they
// are read once, as they are stored. A token's result does not depend on the tokens beside it.
#include "vectors.h"

enum {
    STEP = 2 * LANES,  // of the inner dimension
    TILE_ROWS = 4,
    TILE_TOKENS = 3,  // 4 x 3 sums, 3 inputs and a weight fill the 16 registers
    BAND_ROWS = 32,  // stay in the second-level cache while the tokens pass
    BATCH_TOKENS = 96,
};

typedef struct {
    const uint16_t *weight, *bias;
    int64_t rows, width, type;
} Matrix;

// Volatile, so that it is read at each use and takes no register from the sums.
static volatile words HIGH_HALVES = {~0xFFFF, ~0xFFFF, ~0xFFFF, ~0xFFFF, ~0xFFFF, ~0xFFFF, ~0xFFFF, ~0xFFFF};

// Half of a step's values. For bfloat16 the halves are the even and the odd ones, which take one operation each.
INLINE vec load_half(const uint16_t *step, int half, int64_t type) {
    if (type == FLOAT16) return load(step, half * LANES, type);
    words pairs = (words)_mm256_loadu_si256((const void *)step);
    return (vec)(half ? pairs & HIGH_HALVES : pairs << 16);
}

// Into tiles of [steps][halves][TILE_TOKENS], the order in which they are read.
static void widen_token(vec *tiles, const uint16_t *x, int64_t token, int64_t width, int64_t type) {
    vec *to = tiles + token / TILE_TOKENS * TILE_TOKENS * (width / LANES) + token % TILE_TOKENS;
    for (int64_t i = 0; i < width / LANES; i++)
        to[i * TILE_TOKENS] = load_half(x + token * width + i / 2 * STEP, i % 2, type);
}

INLINE __m128 sum_each(vec a, vec b, vec c, vec d) {
    vec sums = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

// Each step also prefetches `pace` bytes from `ahead` on, so that memory is read while the products are computed.
INLINE void multiply_tile(__m128 *out, const vec *x, const uint16_t *weight, int64_t width, const char *ahead,
                          int64_t pace, int tokens, int64_t type) {
    vec sums[TILE_TOKENS][TILE_ROWS] = {0};
    for (const uint16_t *end = weight + width; weight < end; weight += STEP, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        __builtin_prefetch(ahead + CACHE_LINE, 0, 2);
        UNROLLED for (int half = 0; half < 2; half++, x += TILE_TOKENS) {
            vec inputs[TILE_TOKENS];
            UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = x[t];
            UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
                vec w = load_half(weight + row * width, half, type);
                UNROLLED for (int t = 0; t < tokens; t++) sums[t][row] = add_product(sums[t][row], w, inputs[t]);
            }
            __asm__("" ::: "memory");  // or the compiler keeps both halves of the weights, and spills the sums
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        out[t * BAND_ROWS / TILE_ROWS] = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
}

INLINE void multiply_band(uint16_t *out, const vec *x, int64_t tokens, Matrix m, int64_t first_row, int64_t type) {
    int64_t rows = MIN(BAND_ROWS, m.rows - first_row), steps = m.width / STEP;
    const uint16_t *band = m.weight + first_row * m.width;
    const char *ahead = (const char *)(band + rows * m.width);
    int64_t pace = ceil_div(TILE_ROWS * STEP * sizeof *band, ceil_div(tokens, TILE_TOKENS));
    for (int64_t token = 0; token < tokens; token += TILE_TOKENS, x += TILE_TOKENS * 2 * steps) {
        float sums[TILE_TOKENS][BAND_ROWS] __attribute__((aligned(CACHE_LINE)));
        int count = MIN(TILE_TOKENS, tokens - token);
        for (int64_t row = 0; row < rows; row += TILE_ROWS, ahead += pace * steps) {
            __m128 *to = (__m128 *)&sums[0][row];
            if (count == 3) multiply_tile(to, x, band + row * m.width, m.width, ahead, pace, 3, type);
            else if (count == 2) multiply_tile(to, x, band + row * m.width, m.width, ahead, pace, 2, type);
            else multiply_tile(to, x, band + row * m.width, m.width, ahead, pace, 1, type);
        }
        for (int t = 0; t < count; t++)
            for (int64_t row = 0; row < rows; row += LANES) {
                vec bias = m.bias ? load(m.bias, first_row + row, type) : splat(0);
                store(out, (token + t) * m.rows + first_row + row, load(sums[t], row, FLOAT32) + bias, type);
            }
    }
}

// `rows` is a multiple of 8 and `width` of 16. `bias` may be null.
int linear(uint16_t *out, const uint16_t *x, const uint16_t *weight, const uint16_t *bias, int64_t tokens,
           int64_t rows, int64_t width, int64_t type, int64_t threads) {
    Matrix m = {weight, bias, rows, width, type};
    vec *tiles = allocate(MIN(BATCH_TOKENS, tokens + TILE_TOKENS) * width * sizeof(float));
    if (!tiles) return NO_MEMORY;
#pragma omp parallel num_threads(threads) if (tokens * rows * width > WORTH_THREADS)
    for (int64_t first = 0; first < tokens; first += BATCH_TOKENS) {
        int64_t count = MIN(BATCH_TOKENS, tokens - first);
#pragma omp for schedule(static)
        for (int64_t token = 0; token < count; token++) widen_token(tiles, x + first * width, token, width, type);
#pragma omp for schedule(static)
        for (int64_t row = 0; row < rows; row += BAND_ROWS) {
            if (type == BFLOAT16) multiply_band(out + first * rows, tiles, count, m, row, BFLOAT16);
            else multiply_band(out + first * rows, tiles, count, m, row, FLOAT16);
        }
    }
    free(tiles);
    return DONE;
}
