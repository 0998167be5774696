// Paged attention that reads the pages in place, with a running softmax in float32.
//
// A *row* is one query head of one token. Rows that share a KV head lie side by side in a vector's lanes, so a key is
// read once for all of them and nothing is ever summed across lanes. Keys are taken in runs that start at multiples of
// RUN, and a hidden key adds exactly nothing, so a token's result does not depend on how its prompt was chunked.
// Where cells are pairs, the softmax's weights are rounded to bfloat16 before they meet the values, as on a GPU.
#include "vectors.h"

enum { RUN = 32, PANEL_VECS = 3, PANEL_ROWS = PANEL_VECS * LANES };

static const float HIDDEN = -__builtin_inff(), LOWEST = -1e30f;

typedef struct {
    int64_t first_token, num_tokens, position, table_start;
} Span;

// attention_cpu.py has the same fields. Strides are in bytes.
typedef struct {
    char *out, *memory;
    const char *q, *k, *v;
    const float *sinks;  // or null
    const Span *spans;
    const int32_t *tables;  // from this layer group's first entry on
    int32_t *overflowed;  // by token
    int64_t num_spans, num_groups, page_stride, head_stride, tokens_per_block, window, heads, kv_heads, dim, type;
    int64_t table_rows, num_pages, threads;
    float scale, softcap;  // a window or a cap of 0 is none
} Call;

// Up to PANEL_ROWS rows, and the state of their softmax.
typedef struct {
    vec best[PANEL_VECS], total[PANEL_VECS];
    ints positions[PANEL_VECS];
    vec *queries;  // [cells of dim][PANEL_VECS]
    vec *sums;  // [dim][PANEL_VECS]
    int64_t first_row, rows, first_position, last_position;
} Panel;

typedef struct {
    int64_t start;
    float *keys;  // [RUN][cells of dim]
    float *values;  // [cells of RUN][dim]
    const char *upcoming[RUN];  // the keys of the next run, in their pages, or null
} Run;

INLINE int64_t row_bytes(const Call *c) { return c->dim * item_bytes(c->type); }

INLINE int64_t key_to_value(const Call *c) { return c->tokens_per_block * row_bytes(c); }

INLINE int64_t first_visible(const Call *c, int64_t position) {
    return c->window ? MAX(0, position - c->window + 1) : 0;
}

INLINE char *key_at(const Call *c, const Span *span, int64_t head, int64_t position) {
    int64_t page = c->tables[(span->table_start + position / c->tokens_per_block) * c->num_groups];
    return c->memory + page * c->page_stride + head * c->head_stride + position % c->tokens_per_block * row_bytes(c);
}

// Where a row is in `q` and in `out`, in heads.
INLINE int64_t row_index(const Call *c, const Span *span, int64_t head, int64_t row) {
    int64_t sharing = c->heads / c->kv_heads;
    return (span->first_token + row / sharing) * c->heads + head * sharing + row % sharing;
}

INLINE vec soft_cap(vec x, float cap) {
    words sign = (words)x & 1u << 31;
    vec e = exponential((vec)((words)x ^ sign) * (-2 / cap));
    return (vec)((words)(cap * (1 - e) / (1 + e)) | sign);
}

// sums[i] += a[i * across + j * along] * b[j], over j < depth and for i < count.
INLINE void multiply(vec sums[][PANEL_VECS], const float *a, int64_t across, int64_t along, const vec *b,
                     int64_t depth, int count, int vecs, int cell) {
    for (int64_t j = 0; j < depth; j++, a += along, b += PANEL_VECS) {
        vec lanes[PANEL_VECS];
        UNROLLED for (int v = 0; v < vecs; v++) lanes[v] = b[v];
        UNROLLED for (int i = 0; i < count; i++) {
            vec each = splat(a[i * across]);
            UNROLLED for (int v = 0; v < vecs; v++) sums[i][v] = add_product(sums[i][v], each, lanes[v], cell);
        }
    }
}

// Enough independent sums to hide the latency of each, and few enough to stay in registers.
INLINE int sums_at_once(int vecs) { return 9 * vecs < REGISTERS ? 8 : 4; }

INLINE void prefetch(const Call *c, const Run *run, int64_t from, int64_t to, int64_t offset) {
    for (int64_t key = from; key < to && run->upcoming[key]; key++)
        for (int64_t at = 0; at < row_bytes(c); at += CACHE_LINE) __builtin_prefetch(run->upcoming[key] + offset + at);
}

INLINE void score(vec scores[][PANEL_VECS], const Call *c, const Panel *p, const Run *run, int vecs, int cell) {
    int count = sums_at_once(vecs);
    int64_t depth = c->dim / cell;
    for (int key = 0; key < RUN; key += count) {
        vec sums[8][PANEL_VECS];
        UNROLLED for (int i = 0; i < count; i++) UNROLLED for (int v = 0; v < vecs; v++) sums[i][v] = splat(0);
        if (p->first_row == 0) prefetch(c, run, key, key + count, 0);
        multiply(sums, run->keys + key * depth, depth, 1, p->queries, depth, count, vecs, cell);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < vecs; v++) scores[key + i][v] = sums[i][v] * c->scale;
    }
}

static void cap_and_mask(vec scores[][PANEL_VECS], const Call *c, const Panel *p, int64_t start, int vecs) {
    if (c->softcap)
        for (int key = 0; key < RUN; key++)
            for (int v = 0; v < vecs; v++) scores[key][v] = soft_cap(scores[key][v], c->softcap);
    if (start + RUN - 1 <= p->first_position && start >= first_visible(c, p->last_position)) return;
    int32_t window = c->window ? c->window : INT32_MAX;
    for (int key = 0; key < RUN; key++)
        for (int v = 0; v < vecs; v++) {
            ints behind = p->positions[v] - (int32_t)(start + key);
            scores[key][v] = choose((behind < 0) | (behind >= window), splat(HIDDEN), scores[key][v]);
        }
}

// Turns the scores into weights, and gives the factor by which the weights of earlier runs shrink.
INLINE void weigh(vec scores[][PANEL_VECS], vec *shrink, Panel *p, int vecs) {
    vec best[PANEL_VECS], total[PANEL_VECS];
    UNROLLED for (int v = 0; v < vecs; v++) best[v] = p->best[v], total[v] = splat(0);
    for (int key = 0; key < RUN; key++)
        UNROLLED for (int v = 0; v < vecs; v++) best[v] = larger(best[v], scores[key][v]);
    for (int key = 0; key < RUN; key++)
        UNROLLED for (int v = 0; v < vecs; v++) total[v] += scores[key][v] = exponential(scores[key][v] - best[v]);
    UNROLLED for (int v = 0; v < vecs; v++) {
        shrink[v] = exponential(p->best[v] - best[v]);
        p->total[v] = add_product(total[v], p->total[v], shrink[v], 1);
        p->best[v] = best[v];
    }
}

// Into cells of two keys each. Weights are neither negative nor too large to round.
INLINE void pair_weights(vec weights[][PANEL_VECS], int vecs) {
    for (int key = 0; key < RUN; key += 2)
        UNROLLED for (int v = 0; v < vecs; v++) {
            words even = (words)weights[key][v] + 0x8000, odd = (words)weights[key + 1][v] + 0x8000;
            weights[key / 2][v] = (vec)(even >> 16 | (odd & ~0xFFFF));
        }
}

INLINE void add_values(vec weights[][PANEL_VECS], vec *shrink, const Call *c, Panel *p, const Run *run, int vecs,
                       int cell) {
    int count = sums_at_once(vecs);
    for (int64_t d = 0; d < c->dim; d += count) {
        vec sums[8][PANEL_VECS], *kept = p->sums + d * PANEL_VECS;
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < vecs; v++) sums[i][v] = kept[i * PANEL_VECS + v] * shrink[v];
        if (p->first_row == 0) prefetch(c, run, d * RUN / c->dim, (d + count) * RUN / c->dim, key_to_value(c));
        multiply(sums, run->values + d, 1, c->dim, weights[0], RUN / cell, count, vecs, cell);
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int v = 0; v < vecs; v++) kept[i * PANEL_VECS + v] = sums[i][v];
    }
}

INLINE void attend_run(const Call *c, Panel *p, const Run *run, int vecs, int cell) {
    vec scores[RUN][PANEL_VECS], shrink[PANEL_VECS];
    score(scores, c, p, run, vecs, cell);
    cap_and_mask(scores, c, p, run->start, vecs);
    weigh(scores, shrink, p, vecs);
    if (cell == 2) pair_weights(scores, vecs);
    add_values(scores, shrink, c, p, run, vecs, cell);
}

// Keys that the span does not see are left out, since their slots, or even their pages, may hold anything.
static void locate_upcoming(const Call *c, const Span *span, int64_t head, Run *run, int64_t start) {
    memset(run->upcoming, 0, sizeof run->upcoming);
    int64_t end = MIN(start + RUN, span->position + span->num_tokens);
    for (int64_t position = MAX(start, first_visible(c, span->position)); position < end;) {
        const char *key = key_at(c, span, head, position);
        int64_t stop = MIN(end, (position / c->tokens_per_block + 1) * c->tokens_per_block);
        for (; position < stop; position++, key += row_bytes(c)) run->upcoming[position - start] = key;
    }
}

INLINE void to_cells(float *to, const char *from, int64_t dim, int64_t type) {
    if (per_cell(type) == 2) memcpy(to, from, dim * item_bytes(type));
    else for (int64_t d = 0; d < dim; d += LANES) store(to, d, load(from, d, type), FLOAT32);
}

INLINE void widen_upcoming_as(const Call *c, Run *run, int64_t type) {
    int64_t dim = c->dim, to_value = key_to_value(c);
    float *key = run->keys, *value = run->values;
    for (int i = 0; i < RUN; i++, key += dim, value += dim) {
        const char *from = run->upcoming[i];
        for (int64_t d = 0; d < dim; d += LANES) {
            store(key, d, from ? load(from, d, type) : splat(0), FLOAT32);
            store(value, d, from ? load(from + to_value, d, type) : splat(0), FLOAT32);
        }
    }
}

// Keys stay as they are. Values are summed over keys, so a cell takes one from each of two neighbours.
static void pair_upcoming(const Call *c, Run *run) {
    int64_t dim = c->dim, to_value = key_to_value(c);
    for (int i = 0; i < RUN; i += 2) {
        const char *even = run->upcoming[i], *odd = run->upcoming[i + 1];
        half_vec *keys = (half_vec *)(run->keys + i * dim / 2);
        for (int64_t d = 0, at = 0; d < dim; d += LANES, at += sizeof(half_vec), keys++) {
            keys[0] = even ? load_half(even + at) : (half_vec){0};
            keys[dim / LANES] = odd ? load_half(odd + at) : (half_vec){0};
            words low = even ? load_shorts(even + to_value + at) : (words){0};
            words high = odd ? load_shorts(odd + to_value + at) : (words){0};
            store(run->values, i / 2 * dim + d, (vec)(low | high << 16), FLOAT32);
        }
    }
}

static void take_upcoming(const Call *c, Run *run) {
    if (per_cell(c->type) == 2) pair_upcoming(c, run);
    else if (c->type == BFLOAT16) widen_upcoming_as(c, run, BFLOAT16);
    else if (c->type == FLOAT16) widen_upcoming_as(c, run, FLOAT16);
    else widen_upcoming_as(c, run, FLOAT32);
}

static void begin_panel(const Call *c, const Span *span, int64_t head, Panel *p, int64_t first_row, vec *room) {
    int64_t sharing = c->heads / c->kv_heads, rows = MIN(PANEL_ROWS, span->num_tokens * sharing - first_row);
    *p = (Panel){.queries = room, .sums = room + c->dim * PANEL_VECS, .first_row = first_row, .rows = rows};
    p->first_position = span->position + first_row / sharing;
    p->last_position = span->position + (first_row + rows - 1) / sharing;
    memset(room, 0, 2 * c->dim * PANEL_VECS * sizeof *room);
    for (int64_t row = 0; row < rows; row++) {
        int64_t index = row_index(c, span, head, first_row + row), v = row / LANES, lane = row % LANES;
        float query[c->dim];
        to_cells(query, c->q + index * row_bytes(c), c->dim, c->type);
        for (int64_t d = 0; d < c->dim / per_cell(c->type); d++) p->queries[d * PANEL_VECS + v][lane] = query[d];
        p->positions[v][lane] = span->position + (first_row + row) / sharing;
        p->best[v][lane] = c->sinks ? c->sinks[index % c->heads] : LOWEST;
        p->total[v][lane] = c->sinks ? 1 : 0;
    }
}

static void end_panel(const Call *c, const Span *span, int64_t head, const Panel *p) {
    for (int64_t row = 0; row < p->rows; row++) {
        int64_t index = row_index(c, span, head, p->first_row + row), v = row / LANES, lane = row % LANES;
        float sums[c->dim];
        for (int64_t d = 0; d < c->dim; d++) sums[d] = p->sums[d * PANEL_VECS + v][lane];
        for (int64_t d = 0; d < c->dim; d += LANES)
            store(c->out, index * c->dim + d, load(sums, d, FLOAT32) / p->total[v][lane], c->type);
    }
}

static void attend_panel(const Call *c, Panel *p, const Run *run) {
    if (run->start > p->last_position || run->start + RUN <= first_visible(c, p->first_position)) return;
    UNROLLED for (int vecs = 1; vecs <= PANEL_VECS; vecs++) {
        if (vecs != ceil_div(p->rows, LANES)) continue;
        if (per_cell(c->type) == 2) attend_run(c, p, run, vecs, 2);
        else attend_run(c, p, run, vecs, 1);
    }
}

static int attend_span(const Call *c, const Span *span, int64_t head) {
    int64_t count = ceil_div(span->num_tokens * (c->heads / c->kv_heads), PANEL_ROWS);
    int64_t panel_vecs = 2 * c->dim * PANEL_VECS, run_vecs = RUN * c->dim / LANES;
    vec *room = allocate((2 * run_vecs + count * panel_vecs) * sizeof(vec));
    if (!room) return NO_MEMORY;
    Run run = {first_visible(c, span->position) / RUN * RUN, (float *)room, (float *)(room + run_vecs), {0}};
    Panel panels[count];
    locate_upcoming(c, span, head, &run, run.start);
    for (int64_t i = 0; i < count; i++)
        begin_panel(c, span, head, &panels[i], i * PANEL_ROWS, room + 2 * run_vecs + i * panel_vecs);
    for (; run.start < span->position + span->num_tokens; run.start += RUN) {
        take_upcoming(c, &run);
        locate_upcoming(c, span, head, &run, run.start + RUN);
        for (int64_t i = 0; i < count; i++) attend_panel(c, &panels[i], &run);
    }
    for (int64_t i = 0; i < count; i++) end_panel(c, span, head, &panels[i]);
    free(room);
    return DONE;
}

// What is not finite is written as 0. Gives whether there was any.
static int write_row(const Call *c, char *to, const char *from) {
    ints any = {0};
    for (int64_t d = 0; d < c->dim; d += LANES) {
        vec values = load(from, d, c->type);
        ints overflowed = values - values != 0;
        store(to, d, choose(overflowed, splat(0), values), c->type);
        any |= overflowed;
    }
    return any_lane(any);
}

static void write_span(const Call *c, const Span *span, int64_t head) {
    for (int64_t token = 0; token < span->num_tokens; token++) {
        int64_t from = ((span->first_token + token) * c->kv_heads + head) * row_bytes(c);
        char *key = key_at(c, span, head, span->position + token);
        if (write_row(c, key, c->k + from) | write_row(c, key + key_to_value(c), c->v + from))
            __atomic_store_n(c->overflowed + span->first_token + token, 1, __ATOMIC_RELAXED);
    }
}

static int has_pages(const Call *c, const Span *span) {
    int64_t first = span->table_start + first_visible(c, span->position) / c->tokens_per_block;
    int64_t end = span->table_start + ceil_div(span->position + span->num_tokens, c->tokens_per_block);
    if (first < 0 || end > c->table_rows) return 0;
    for (int64_t row = first; row < end; row++)
        if (c->tables[row * c->num_groups] < 0 || c->tables[row * c->num_groups] >= c->num_pages) return 0;
    return 1;
}

// `dim` is a multiple of LANES. A span and a KV head are one thread's task, so the caller cuts long spans up.
int attend(const Call *c) {
    int64_t tasks = c->num_spans * c->kv_heads, products = 0;
    for (const Span *span = c->spans; span < c->spans + c->num_spans; span++) {
        if (!has_pages(c, span)) return NO_SUCH_PAGE;
        products += span->num_tokens * (span->position + span->num_tokens) * c->heads * c->dim;
    }
    int status = DONE;
#pragma omp parallel num_threads(c->threads) if (products > WORTH_THREADS) reduction(| : status)
    {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < tasks; i++) write_span(c, &c->spans[i / c->kv_heads], i % c->kv_heads);
#pragma omp for schedule(dynamic)
        for (int64_t i = tasks - 1; i >= 0; i--) status |= attend_span(c, &c->spans[i / c->kv_heads], i % c->kv_heads);
    }
    return status;
}
