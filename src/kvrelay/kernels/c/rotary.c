// Llama's rotary embedding, in place, rounded where transformers rounds it: after each product, and after their sum.
#include "vectors.h"

INLINE vec times(vec x, const void *factors, int64_t index, int64_t type) {
    return rounded(x * load(factors, index, type), type);
}

// `x` is [tokens][heads][dim], and `cos` and `sin` are [tokens][dim]. `dim` is a multiple of twice LANES.
int rotate(void *x, const void *cos, const void *sin, int64_t tokens, int64_t heads, int64_t dim, int64_t type,
           int64_t threads) {
    int64_t half = dim / 2;
#pragma omp parallel for num_threads(threads) if (tokens * heads * dim > WORTH_THREADS)
    for (int64_t row = 0; row < tokens * heads; row++)
        for (int64_t at = row * dim, angle = row / heads * dim; at < row * dim + half; at += LANES, angle += LANES) {
            vec first = load(x, at, type), second = load(x, at + half, type);
            store(x, at, times(first, cos, angle, type) - times(second, sin, angle, type), type);
            store(x, at + half, times(second, cos, angle + half, type) + times(first, sin, angle + half, type), type);
        }
    return DONE;
}
