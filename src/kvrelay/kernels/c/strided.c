// Copies pages between an engine's own tensors and the stored order. strided.py has the reference.
#include "vectors.h"

// In items, and in the order of `Geometry` in strided.py.
typedef struct {
    int64_t heads, runs, tokens, dim;
    int64_t page_stride, head_stride, run_stride, token_stride, dim_stride;
    int64_t packed_page_stride, packed_head_stride;
} geometry;

enum { TILE = 8 };

// Three rounds of interleaving row i with row i + 4 transpose eight rows of eight. Strides are in bytes.
INLINE void transpose_tile(char *to, int64_t to_stride, const char *from, int64_t from_stride, int item) {
    if (item == 2) {
        __m128i rows[TILE], next[TILE];
        UNROLLED for (int i = 0; i < TILE; i++) rows[i] = _mm_loadu_si128((const void *)(from + i * from_stride));
        UNROLLED for (int round = 0; round < 3; round++) {
            UNROLLED for (int i = 0; i < 4; i++) {
                next[2 * i] = _mm_unpacklo_epi16(rows[i], rows[i + 4]);
                next[2 * i + 1] = _mm_unpackhi_epi16(rows[i], rows[i + 4]);
            }
            UNROLLED for (int i = 0; i < TILE; i++) rows[i] = next[i];
        }
        UNROLLED for (int i = 0; i < TILE; i++) _mm_storeu_si128((void *)(to + i * to_stride), rows[i]);
        return;
    }
    // AVX2 interleaves within each half of a vector, so the loads pair the halves, and two rounds do the rest.
    UNROLLED for (int half = 0; half < 2; half++, from += 16, to += 4 * to_stride) {
        __m256i rows[4], next[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)(from + i * from_stride)));
            rows[i] = _mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(from + (i + 4) * from_stride)), 1);
        }
        UNROLLED for (int round = 0; round < 2; round++) {
            UNROLLED for (int i = 0; i < 2; i++) {
                next[2 * i] = _mm256_unpacklo_epi32(rows[i], rows[i + 2]);
                next[2 * i + 1] = _mm256_unpackhi_epi32(rows[i], rows[i + 2]);
            }
            UNROLLED for (int i = 0; i < 4; i++) rows[i] = next[i];
        }
        UNROLLED for (int i = 0; i < 4; i++) _mm256_storeu_si256((void *)(to + i * to_stride), rows[i]);
    }
}

INLINE void transpose_run(char *cached, char *packed, geometry g, int item, int to_cache) {
    for (int64_t token = 0; token < g.tokens; token += TILE)
        for (int64_t i = 0; i < g.dim; i += TILE) {
            char *there = cached + (i * g.dim_stride + token) * item, *here = packed + (token * g.dim + i) * item;
            if (to_cache) transpose_tile(there, g.dim_stride * item, here, g.dim * item, item);
            else transpose_tile(here, g.dim * item, there, g.dim_stride * item, item);
        }
}

// Inlined with a constant `item`, so that each memcpy of one item is a single move.
INLINE void copy_run(char *cached, char *packed, geometry g, int item, int to_cache) {
    if (g.dim_stride == 1 && g.token_stride == g.dim) {
        memcpy(to_cache ? cached : packed, to_cache ? packed : cached, g.tokens * g.dim * item);
        return;
    }
    if (item > 1 && g.token_stride == 1 && g.tokens % TILE == 0 && g.dim % TILE == 0) {
        transpose_run(cached, packed, g, item, to_cache);
        return;
    }
    for (int64_t token = 0; token < g.tokens; token++, cached += g.token_stride * item, packed += g.dim * item) {
        if (g.dim_stride == 1)
            memcpy(to_cache ? cached : packed, to_cache ? packed : cached, g.dim * item);
        else if (to_cache)
            for (int64_t i = 0; i < g.dim; i++) memcpy(cached + i * g.dim_stride * item, packed + i * item, item);
        else
            for (int64_t i = 0; i < g.dim; i++) memcpy(packed + i * item, cached + i * g.dim_stride * item, item);
    }
}

static void copy_part(char *cached, char *packed, geometry g, int64_t item, int to_cache) {
    for (int64_t head = 0; head < g.heads; head++)
        for (int64_t run = 0; run < g.runs; run++) {
            char *there = cached + (head * g.head_stride + run * g.run_stride) * item;
            char *here = packed + (head * g.packed_head_stride + run * g.tokens * g.dim) * item;
            if (item == 4) copy_run(there, here, g, 4, to_cache);
            else if (item == 2) copy_run(there, here, g, 2, to_cache);
            else copy_run(there, here, g, 1, to_cache);
        }
}

// Each row of `offsets` is where a part begins in the cache, and in a packed page.
int copy_strided(char *cache, char *packed, const int64_t *offsets, const int64_t *pages, const geometry *g,
                 int64_t num_parts, int64_t num_pages, int64_t item, int64_t to_cache) {
    for (int64_t row = 0; row < num_pages; row++)
        for (int64_t part = 0; part < num_parts; part++)
            copy_part(cache + (offsets[2 * part] + pages[row] * g->page_stride) * item,
                      packed + (offsets[2 * part + 1] + row * g->packed_page_stride) * item, *g, item, to_cache);
    return DONE;
}

// Copies whole pages from `sources` into the cache. Each head of each part is read back while the processor still has
// it, and that copy is added to the page's `sums` and clears its `finite`. A head of a part is whole vectors.
int load_strided(char *cache, char *const *sources, const int64_t *offsets, const int64_t *pages, const geometry *g,
                 const uint64_t *multipliers, uint64_t *sums, uint8_t *finite, int64_t num_parts, int64_t num_pages,
                 int64_t item, uint32_t exponents, uint32_t lowest_bits, uint32_t signs) {
    int64_t bytes = g->runs * g->tokens * g->dim * item;
    geometry one_head = *g;
    one_head.heads = 1;
    void *read_back = allocate(bytes);
    if (!read_back) return NO_MEMORY;
    for (int64_t row = 0; row < num_pages; row++)
        for (int64_t part = 0; part < num_parts; part++)
            for (int64_t head = 0, start = offsets[2 * part + 1]; head < g->heads; head++) {
                char *cached = cache + (offsets[2 * part] + pages[row] * g->page_stride + head * g->head_stride) * item;
                char *source = sources[row] + (start + head * g->packed_head_stride) * item;
                // A transpose jumps about, which the processor's own prefetcher cannot follow.
                for (int64_t at = 0; g->token_stride == 1 && at < bytes; at += CACHE_LINE) {
                    __builtin_prefetch(source + at);
                    __builtin_prefetch(cached + at, 1);
                }
                copy_part(cached, source, one_head, item, 1);
                copy_part(cached, read_back, one_head, item, 0);
                sums[row * g->heads + head] += weighted_sum(read_back, multipliers + start * item / 4, bytes / 4);
                finite[row] &= all_finite(read_back, bytes / 4, exponents, lowest_bits, signs);
            }
    free(read_back);
    return DONE;
}
