// A Llama layer but for its attention, in two calls. Called step by step from Python, a third of a decode would go to
// the calls. It rounds wherever transformers does.
#include "vectors.h"

int linear(char *out, const char *x, const char *weight, const char *bias, int64_t tokens, int64_t rows, int64_t width,
           int64_t type, int64_t threads);
int rms_norm(char *out, const char *x, const void *weight, int64_t rows, int64_t width, int64_t type, int64_t threads,
             float epsilon);
int rotate(void *x, const void *cos, const void *sin, int64_t tokens, int64_t heads, int64_t dim, int64_t type,
           int64_t threads);

typedef struct {
    const char *weight, *bias;
    int64_t rows, width;
} Projection;

typedef struct {
    Projection q, k, v, o, gate, up, down;  // the last three are empty if the caller runs the MLP
    const char *input_norm, *q_norm, *k_norm, *mlp_norm;  // those of queries and keys may be null
    int64_t head_dim, type;
    float epsilon;
} Layer;

typedef struct {
    const Layer *layer;
    int64_t tokens, threads;
} Pass;

static int project(Pass p, char *out, const char *x, Projection by) {
    return linear(out, x, by.weight, by.bias, p.tokens, by.rows, by.width, p.layer->type, p.threads);
}

static void norm(Pass p, char *out, const char *x, const char *weight, int64_t size, int64_t width) {
    rms_norm(out, x, weight, p.tokens * size / width, width, p.layer->type, p.threads, p.layer->epsilon);
}

static void add_to(Pass p, char *total, const char *x, int64_t width) {
    int64_t type = p.layer->type;
#pragma omp parallel for num_threads(p.threads) if (p.tokens * width > WORTH_THREADS)
    for (int64_t i = 0; i < p.tokens * width; i += LANES) store(total, i, load(total, i, type) + load(x, i, type), type);
}

void gate_by_silu(char *gates, const char *ups, int64_t count, int64_t type, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load(gates, i, type), small = exponential(-larger(x, -x));
        vec silu = x * choose(x < 0, small, splat(1)) / (1 + small);
        store(gates, i, rounded(silu, type) * load(ups, i, type), type);
    }
}

static void place_heads(Pass p, char *heads, int64_t size, const char *weight, const void *cos, const void *sin) {
    int64_t dim = p.layer->head_dim;
    if (weight) norm(p, heads, heads, weight, size, dim);
    rotate(heads, cos, sin, p.tokens, size / dim, dim, p.layer->type, p.threads);
}

// `normed` is working space, as large as `x`.
int before_attention(const Layer *l, char *q, char *k, char *v, char *normed, const char *x, const void *cos,
                     const void *sin, int64_t tokens, int64_t threads) {
    Pass p = {l, tokens, threads};
    norm(p, normed, x, l->input_norm, l->q.width, l->q.width);
    if (project(p, q, normed, l->q) || project(p, k, normed, l->k) || project(p, v, normed, l->v)) return NO_MEMORY;
    place_heads(p, q, l->q.rows, l->q_norm, cos, sin);
    place_heads(p, k, l->k.rows, l->k_norm, cos, sin);
    return DONE;
}

static int add_mlp(Pass p, char *total, char *normed) {
    const Layer *l = p.layer;
    int64_t bytes = p.tokens * l->gate.rows * item_bytes(l->type);
    char *gates = allocate(2 * bytes);
    int failed = !gates || project(p, gates, normed, l->gate) || project(p, gates + bytes, normed, l->up);
    if (!failed) gate_by_silu(gates, gates + bytes, p.tokens * l->gate.rows, l->type, p.threads);
    failed = failed || project(p, normed, gates, l->down);
    if (!failed) add_to(p, total, normed, l->down.rows);
    free(gates);
    return failed ? NO_MEMORY : DONE;
}

// Without an MLP, `normed` is left with its input, and `out` still lacks its result.
int after_attention(const Layer *l, char *out, char *normed, const char *x, const char *attended, int64_t tokens,
                    int64_t threads) {
    Pass p = {l, tokens, threads};
    if (project(p, out, attended, l->o)) return NO_MEMORY;
    add_to(p, out, x, l->o.rows);
    norm(p, normed, out, l->mlp_norm, l->o.rows, l->o.rows);
    return l->gate.weight ? add_mlp(p, out, normed) : DONE;
}
