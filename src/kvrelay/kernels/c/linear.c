// out = x @ weight.T + bias, with sums in float32. The weights are read once, as they are stored, and widened in
// registers where they have to be. A token's result does not depend on the tokens beside it.
#include "vectors.h"

enum {
    STEP = 2 * LANES,  // of the inner dimension
    TILE_ROWS = 4,
    TILE_TOKENS = (REGISTERS - 1) / (TILE_ROWS + 1),  // their sums and inputs, and a weight, fill the registers
    BAND_ROWS = 32,  // stay in the second-level cache while the tokens pass
    BATCH_TOKENS = 96,
};

typedef struct {
    const char *weight, *bias;
    int64_t rows, width, type;
} Matrix;

// Volatile, so that it is read at each use and takes no register from the sums.
static volatile union {
    uint32_t each[LANES];
    words all;
} HIGH_HALVES = {{[0 ... LANES - 1] = 0xFFFF0000}};

// The vectors of cells that a step's values make.
INLINE int parts(int64_t type) { return 2 / per_cell(type); }

// bfloat16 is widened into its even and its odd values, which take one operation each.
INLINE vec load_part(const char *step, int part, int64_t type) {
    if (type != BFLOAT16) return load(step, part * LANES, type);
    words pairs = (words)load(step, 0, FLOAT32);
    return (vec)(parts(type) == 1 ? pairs : part ? pairs & HIGH_HALVES.all : pairs << 16);
}

// Into tiles of [steps][parts][TILE_TOKENS], the order in which they are read.
static void pack_token(vec *tiles, const char *x, int64_t token, int64_t width, int64_t type) {
    vec *to = tiles + token / TILE_TOKENS * TILE_TOKENS * (width / STEP * parts(type)) + token % TILE_TOKENS;
    for (int64_t at = 0; at < width; at += STEP)
        for (int part = 0; part < parts(type); part++, to += TILE_TOKENS)
            *to = load_part(x + (token * width + at) * item_bytes(type), part, type);
}

INLINE __m128 sum_each(vec a, vec b, vec c, vec d) {
    vec ab = WIDE(unpacklo_ps)(a, b) + WIDE(unpackhi_ps)(a, b), cd = WIDE(unpacklo_ps)(c, d) + WIDE(unpackhi_ps)(c, d);
    vec quarters = WIDE(shuffle_ps)(ab, cd, 0x44) + WIDE(shuffle_ps)(ab, cd, 0xEE);
#ifdef __AVX512F__
    __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
#else
    __m256 halves = quarters;
#endif
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// Each step also prefetches `pace` bytes from `ahead` on, so that memory is read while the products are computed.
INLINE void multiply_tile(__m128 *out, const vec *x, const char *weight, int64_t width, const char *ahead,
                          int64_t pace, int tokens, int64_t type) {
    vec sums[TILE_TOKENS][TILE_ROWS] = {0};
    int64_t row_bytes = width * item_bytes(type), step_bytes = STEP * item_bytes(type);
    for (const char *end = weight + row_bytes; weight < end; weight += step_bytes, ahead += pace) {
        UNROLLED for (int at = 0; at < TILE_ROWS * step_bytes; at += CACHE_LINE) __builtin_prefetch(ahead + at, 0, 2);
        UNROLLED for (int part = 0; part < parts(type); part++, x += TILE_TOKENS) {
            vec inputs[TILE_TOKENS];
            UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = x[t];
            UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
                vec w = load_part(weight + row * row_bytes, part, type);
                UNROLLED for (int t = 0; t < tokens; t++)
                    sums[t][row] = add_product(sums[t][row], w, inputs[t], per_cell(type));
            }
            __asm__("" ::: "memory");  // or the compiler keeps both parts of the weights, and spills the sums
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        out[t * BAND_ROWS / TILE_ROWS] = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
}

INLINE void multiply_band(char *out, const vec *x, int64_t tokens, Matrix m, int64_t first_row, int64_t type) {
    int64_t rows = MIN(BAND_ROWS, m.rows - first_row), steps = m.width / STEP, row_bytes = m.width * item_bytes(type);
    const char *band = m.weight + first_row * row_bytes, *ahead = band + rows * row_bytes;
    int64_t pace = ceil_div(TILE_ROWS * STEP * item_bytes(type), ceil_div(tokens, TILE_TOKENS));
    for (int64_t token = 0; token < tokens; token += TILE_TOKENS, x += TILE_TOKENS * parts(type) * steps) {
        float sums[TILE_TOKENS][BAND_ROWS] __attribute__((aligned(CACHE_LINE)));
        int count = MIN(TILE_TOKENS, tokens - token);
        for (int64_t row = 0; row < rows; row += TILE_ROWS, ahead += pace * steps)
            UNROLLED for (int fixed = 1; fixed <= TILE_TOKENS; fixed++)
                if (count == fixed)
                    multiply_tile((__m128 *)&sums[0][row], x, band + row * row_bytes, m.width, ahead, pace, fixed, type);
        for (int t = 0; t < count; t++)
            for (int64_t row = 0; row < rows; row += LANES) {
                vec bias = m.bias ? load(m.bias, first_row + row, type) : splat(0);
                store(out, (token + t) * m.rows + first_row + row, load(sums[t], row, FLOAT32) + bias, type);
            }
    }
}

// `rows` is a multiple of LANES and `width` of twice that. `bias` may be null.
int linear(char *out, const char *x, const char *weight, const char *bias, int64_t tokens, int64_t rows, int64_t width,
           int64_t type, int64_t threads) {
    Matrix m = {weight, bias, rows, width, type};
    vec *tiles = allocate(MIN(BATCH_TOKENS, tokens + TILE_TOKENS) * width * sizeof(float));
    if (!tiles) return NO_MEMORY;
#pragma omp parallel num_threads(threads) if (tokens * rows * width > WORTH_THREADS)
    for (int64_t first = 0; first < tokens; first += BATCH_TOKENS) {
        int64_t count = MIN(BATCH_TOKENS, tokens - first);
        const char *from = x + first * width * item_bytes(type);
        char *to = out + first * rows * item_bytes(type);
#pragma omp for schedule(static)
        for (int64_t token = 0; token < count; token++) pack_token(tiles, from, token, width, type);
#pragma omp for schedule(static)
        for (int64_t row = 0; row < rows; row += BAND_ROWS) {
            if (type == BFLOAT16) multiply_band(to, tiles, count, m, row, BFLOAT16);
            else if (type == FLOAT16) multiply_band(to, tiles, count, m, row, FLOAT16);
            else multiply_band(to, tiles, count, m, row, FLOAT32);
        }
    }
    free(tiles);
    return DONE;
}
