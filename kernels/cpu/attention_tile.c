// The arithmetic of attention, which continues the online softmax of a few queries over one tile of keys and values.

#define KEYS 64                        // keys per tile
#define QUERIES (LANES == 16 ? 4 : 3)  // queries that share each load of a key or a value

// This mirrors `Scoring` in kernels/records.py.
typedef struct {
    const float *scale, *cap, *sinks;  // the last two may be null
    i64 window, heads_per_slot, window_from_root, two_way;
} Scoring;

// One query's softmax over the keys that it has seen so far.
typedef struct {
    _Alignas(64) float top;  // the largest score
    floats mass;             // the sum of exp(score - top), spread over the lanes
    floats out[];            // the sum of exp(score - top) * value
} Softmax;

// Memory that will be read soon: `count` pieces of `bytes` each. A few are prefetched at a time, in between the
// arithmetic, because a burst of prefetches would stall.
typedef struct {
    const char *pieces[2 * KEYS];
    i64 count, bytes, at_once, done;
} PrefetchQueue;

INLINE void prefetch_more(PrefetchQueue *upcoming) {
    i64 piece = upcoming->done, end = MIN(upcoming->count, piece + upcoming->at_once), bytes = upcoming->bytes;
    for (upcoming->done = end; piece < end; piece++)
        for (const char *at = upcoming->pieces[piece], *last = at + bytes; at < last; at += 128)
            __builtin_prefetch(at, 0, 2), __builtin_prefetch(at + 64, 0, 2);
}

// The keys and values of one KV head at KEYS consecutive positions, each [KEYS, vectors] and padded with zeros.
typedef struct {
    floats *keys, *values;
    i64 size, vectors;
    PrefetchQueue *upcoming;
} KVTile;

// Queries that all see the keys from `begin` to `end` of a tile.
typedef struct {
    i64 count, begin, end;
    const float *queries[QUERIES];
    Softmax *states[QUERIES];
} QueryBlock;

// Computes each query's dot products with LANES keys. Each is summed lane by lane, and the lanes are added in pairs.
INLINE void dot_products(const int count, const floats *queries, const floats *keys, i64 vectors, floats out[QUERIES]) {
    floats partial[QUERIES][LANES / 4];
    _Pragma("GCC unroll 1") for (int quarter = 0; quarter < LANES / 4; quarter++, keys += 4 * vectors) {
        floats sums[QUERIES][4] = {0};
        for (i64 d = 0; d < vectors; d++)
            UNROLL for (int key = 0; key < 4; key++) {
                floats channels = in_register(keys[key * vectors + d]);
                UNROLL for (int query = 0; query < count; query++)
                    sums[query][key] = multiply_add(queries[d * QUERIES + query], channels, sums[query][key]);
            }
        UNROLL for (int query = 0; query < count; query++) {
            const floats *own = sums[query];
            partial[query][quarter] = add_pairs(add_pairs(own[0], own[1]), add_pairs(own[2], own[3]));
        }
    }
    UNROLL for (int query = 0; query < count; query++) {
        floats *own = partial[query];
        UNROLL for (int left = LANES / 8; left; left /= 2)
            UNROLL for (int pair = 0; pair < left; pair++) own[pair] = add_pairs(own[2 * pair], own[2 * pair + 1]);
        out[query] = own[0];
    }
}

// Turns one query's dot products into weights, and continues its softmax. Returns the factor for its earlier output.
INLINE float weigh_keys(const Scoring *scoring, Softmax *state, floats scores[KEYS / LANES], int begin, int end) {
    floats top = splat(state->top);
    for (int at = begin / LANES; at * LANES < end; at++) {
        ints key = lane_numbers() + at * LANES;
        floats score = scores[at] * *scoring->scale;
        if (scoring->cap) score = hyperbolic_tangent(score / *scoring->cap) * *scoring->cap;
        scores[at] = where((key >= begin) & (key < end), score, splat(-INFINITY));
        top = where(scores[at] > top, scores[at], top);
    }
    float new_top = max_of(top), decay = new_top == state->top ? 1 : exponential(splat(state->top - new_top))[0];
    floats mass = state->mass * decay;
    for (int at = begin / LANES; at * LANES < end; at++) mass += scores[at] = exponential(scores[at] - new_top);
    state->top = new_top, state->mass = mass;
    return decay;
}

// Computes out = out * decay + the sum of weight * value, for `width` vectors of channels, starting at vector `first`.
INLINE void add_values(const int count, const int width, const QueryBlock *block, const floats *values, i64 vectors,
                       i64 first, const float decays[QUERIES], const float weights[QUERIES][KEYS]) {
    floats sums[QUERIES][4];
    UNROLL for (int query = 0; query < count; query++)
        UNROLL for (int d = 0; d < width; d++) sums[query][d] = block->states[query]->out[first + d] * decays[query];
    for (i64 key = block->begin, end = block->end; key < end; key++)
        UNROLL for (int d = 0; d < width; d++) {
            floats value = in_register(values[key * vectors + first + d]);
            UNROLL for (int query = 0; query < count; query++)
                sums[query][d] = multiply_add(splat(weights[query][key]), value, sums[query][d]);
        }
    UNROLL for (int query = 0; query < count; query++)
        UNROLL for (int d = 0; d < width; d++) block->states[query]->out[first + d] = sums[query][d];
}

// Continues the softmax of `count` queries over a tile.
INLINE void attend_tile(const int count, const i64 vectors, const QueryBlock *block, const KVTile *tile,
                      const Scoring *scoring) {
    _Alignas(64) floats queries[vectors][QUERIES], scores[QUERIES][KEYS / LANES];
    float decays[QUERIES];
    for (i64 d = 0; d < vectors; d++)
        UNROLL for (int query = 0; query < count; query++)
            queries[d][query] = load(block->queries[query] + d * LANES, tile->size - d * LANES, 0);
    for (i64 at = block->begin / LANES; at * LANES < block->end; at++) {
        floats products[QUERIES];
        if (at % (KEYS / LANES / 2) == 0) prefetch_more(tile->upcoming);
        dot_products(count, queries[0], tile->keys + at * LANES * vectors, vectors, products);
        UNROLL for (int query = 0; query < count; query++) scores[query][at] = products[query];
    }
    prefetch_more(tile->upcoming);
    UNROLL for (int query = 0; query < count; query++)
        decays[query] = weigh_keys(scoring, block->states[query], scores[query], block->begin, block->end);
    prefetch_more(tile->upcoming);
    i64 first = 0;
    for (; first + 4 <= vectors; first += 4)
        add_values(count, 4, block, tile->values, vectors, first, decays, (void *)scores);
    for (; first < vectors; first++) add_values(count, 1, block, tile->values, vectors, first, decays, (void *)scores);
}

// Attends to the tile with the queries that the block has collected, and empties the block. The compiler makes a copy
// of attend_tile for each number of queries, and an unrolled one for the smallest common head size.
static void finish_block(QueryBlock *block, const KVTile *tile, const Scoring *scoring) {
#define COUNT(n)                                                                            \
    if (n <= QUERIES && block->count == n) {                                                \
        if (tile->size == 64) attend_tile(MIN(n, QUERIES), 64 / LANES, block, tile, scoring); \
        else attend_tile(MIN(n, QUERIES), tile->vectors, block, tile, scoring);               \
    }
    COUNT(1) COUNT(2) COUNT(3) COUNT(4)
#undef COUNT
    block->count = 0;
}
