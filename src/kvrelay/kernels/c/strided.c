// Copies pages between an engine's own tensors and the stored order. strided.py has the reference.
#include "vectors.h"

// In items, and in the order of `Geometry` in strided.py.
typedef struct {
    int64_t heads, runs, tokens, dim;
    int64_t page_stride, head_stride, run_stride, token_stride, dim_stride;
    int64_t packed_page_stride, packed_head_stride;
} geometry;

// Inlined with a constant `item`, so that each memcpy of one item is a single move.
INLINE void copy_run(char *cached, char *packed, geometry g, int item, int to_cache) {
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
