// Llama's RMS norm, rounded where transformers rounds it: once before the weight, and once after.
#include "vectors.h"

static void normalize_row(void *out, const void *x, const void *weight, int64_t width, int64_t type, float epsilon) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) squares += load(x, i, type) * load(x, i, type);
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    vec scale = 1 / WIDE(sqrt_ps)(splat(sum / width + epsilon));
    for (int64_t i = 0; i < width; i += LANES)
        store(out, i, rounded(load(x, i, type) * scale, type) * load(weight, i, type), type);
}

// `width` is a multiple of LANES.
int rms_norm(char *out, const char *x, const void *weight, int64_t rows, int64_t width, int64_t type, int64_t threads,
             float epsilon) {
    int64_t stride = width * item_bytes(type);
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++)
        normalize_row(out + row * stride, x + row * stride, weight, width, type, epsilon);
    return DONE;
}
