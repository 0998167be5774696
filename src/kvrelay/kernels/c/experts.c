// All of a layer's experts in one call. From Python, calling each would take as long as reading its weights.
#include "vectors.h"

int linear(char *out, const char *x, const char *weight, const char *bias, int64_t tokens, int64_t rows, int64_t width,
           int64_t type, int64_t threads);
void gate_by_silu(char *gates, const char *ups, int64_t count, int64_t type, int64_t threads);

// In place on `x`. `inner` is working space, for the gates and the values of all its tokens.
static int run_expert(char *x, char *inner, const char *gate_up, const char *down, int64_t tokens, int64_t width,
                      int64_t inner_width, int64_t type, int64_t threads) {
    char *ups = inner + tokens * inner_width * item_bytes(type);
    const char *up = gate_up + inner_width * width * item_bytes(type);
    if (linear(inner, x, gate_up, NULL, tokens, inner_width, width, type, threads)) return NO_MEMORY;
    if (linear(ups, x, up, NULL, tokens, inner_width, width, type, threads)) return NO_MEMORY;
    gate_by_silu(inner, ups, tokens * inner_width, type, threads);
    return linear(x, inner, down, NULL, tokens, width, inner_width, type, threads);
}

// Adds to `total` what the experts from `first` to `end` give. `chosen` and `scales` are [tokens][choices].
int add_experts(float *total, const char *x, const int64_t *chosen, const float *scales, const char *gate_up,
                const char *down, int64_t first, int64_t end, int64_t tokens, int64_t choices, int64_t width,
                int64_t inner_width, int64_t type, int64_t threads) {
    int64_t row_bytes = width * item_bytes(type), matrix_bytes = inner_width * row_bytes;
    int64_t *places = allocate(tokens * sizeof(int64_t));
    char *rows = allocate(tokens * row_bytes), *inner = allocate(2 * tokens * inner_width * item_bytes(type));
    int status = places && rows && inner ? DONE : NO_MEMORY;
    for (int64_t expert = first; expert < end && !status; expert++, gate_up += 2 * matrix_bytes, down += matrix_bytes) {
        int64_t count = 0;
        for (int64_t place = 0; place < tokens * choices && count < tokens; place++)
            if (chosen[place] == expert) places[count++] = place;
        for (int64_t row = 0; row < count; row++)
            memcpy(rows + row * row_bytes, x + places[row] / choices * row_bytes, row_bytes);
        if (count) status = run_expert(rows, inner, gate_up, down, count, width, inner_width, type, threads);
        for (int64_t row = 0; row < count; row++) {
            float *sums = total + places[row] / choices * width;
            for (int64_t i = 0; i < width; i += LANES) {
                vec scaled = load(rows + row * row_bytes, i, type) * scales[places[row]];
                store(sums, i, load(sums, i, FLOAT32) + scaled, FLOAT32);
            }
        }
    }
    free(places), free(rows), free(inner);
    return status;
}
