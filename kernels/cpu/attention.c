// Paged attention, straight from the pages: softmax(q k / sqrt(D)) v.
//
// Each query runs its own softmax over its own keys, in tiles fixed by position. Prefill and trees differ only in how
// a position finds its slot, so a row's bits do not depend on how it came to be computed.

#define KEYS 64  // a tile

// Finds the keys of the tile that starts at position `first`, and returns how many the row sees. The rest repeat the
// last of those, since no other slot is safe to read.
static i64 find_keys(const Rows *rows, i64 row, i64 request, i64 first, const float *cache, i64 slot_size,
                     const float *keys[KEYS]) {
    const i64 *table = rows->tables + request * rows->pages;
    i64 last = rows->positions[row], count = MIN(KEYS, last + 1 - first), prefix = rows->prefix[request];
    i64 consecutive = rows->ancestors ? MIN(count, prefix - first) : count, key = 0;
    while (key < consecutive) {  // a page at a time
        i64 slot = slot_of(table, first + key, rows->page_size);
        i64 end = MIN(consecutive, key + rows->page_size - slot % rows->page_size);
        while (key < end) keys[key++] = cache + slot++ * slot_size;
    }
    for (; key < count; key++) {
        i64 ancestor = rows->ancestors[row * rows->line + last - (first + key)];
        keys[key] = cache + slot_of(table, prefix + ancestor, rows->page_size) * slot_size;
    }
    for (; key < KEYS; key++) keys[key] = keys[count - 1];
    return count;
}

// The dot products of `query` with LANES keys.
INLINE floats dot_products(const i64 size, const float *query, const float *const keys[LANES]) {
    floats sums[LANES] = {0};
    for (i64 d = 0; d < size; d += LANES) {
        floats part = load(query + d, size - d, 0);
        UNROLL for (int key = 0; key < LANES; key++)
            sums[key] = multiply_add(part, load(keys[key] + d, size - d, 0), sums[key]);
    }
    UNROLL for (int left = LANES / 2; left; left /= 2)
        UNROLL for (int pair = 0; pair < left; pair++) sums[pair] = add_pairs(sums[2 * pair], sums[2 * pair + 1]);
    return sums[0];
}

// out = out * decay + sum of weights[key] * its value, for `width` channels, up to 8 vectors.
INLINE void add_values(const i64 width, float *out, float decay, const float *weights, const float *const *keys,
                       i64 offset, i64 count) {
    floats sums[8] = {0};
    UNROLL for (int d = 0; d < 8 * LANES; d += LANES)
        if (d < width) sums[d / LANES] = load(out + d, width - d, 0) * decay;
    for (i64 key = 0; key < count; key++)
        UNROLL for (int d = 0; d < 8 * LANES; d += LANES)
            if (d < width) {
                floats value = load(keys[key] + offset + d, width - d, 0);
                sums[d / LANES] = multiply_add(splat(weights[key]), value, sums[d / LANES]);
            }
    UNROLL for (int d = 0; d < 8 * LANES; d += LANES) store(out + d, width - d, sums[d / LANES]);
}

typedef struct {
    float top;    // the largest score so far
    floats mass;  // the sum of exp(score - top), spread over the lanes
} Softmax;

// Continues one query's softmax, and its unnormalised output, over a tile.
INLINE void fold_tile(const i64 size, Softmax *state, const float *query, float *out, const float *const keys[KEYS],
                      i64 count, i64 value_offset) {
    floats scores[KEYS / LANES], top = splat(state->top);
    i64 vectors = CEIL_DIV(count, LANES);
    for (i64 at = 0; at < vectors; at++) {
        scores[at] = dot_products(size, query, keys + at * LANES) * (1 / sqrtf(size));
        top = where(scores[at] > top, scores[at], top);
    }
    float new_top = max_of(top), decay = exponential(splat(state->top - new_top))[0];
    state->top = new_top, state->mass *= decay;
    for (i64 at = 0; at < vectors; at++) {
        scores[at] = exponential(scores[at] - new_top);
        state->mass += load((float *)&scores[at], count - at * LANES, 0);
    }
    for (i64 d = 0; d < size; d += 8 * LANES)
        add_values(MIN(size - d, 8 * LANES), out + d, decay, (float *)scores, keys, value_offset + d, count);
}

// `sharing` neighbouring queries of one row, which use the same KV head.
INLINE void attend_row(const i64 size, const Rows *rows, i64 row, const float *queries, float *out, i64 sharing,
                       const float *cache, i64 value_offset) {
    Softmax states[sharing];
    for (i64 query = 0; query < sharing; query++) states[query] = (Softmax){-1e30f};
    memset(out, 0, sizeof(float) * sharing * size);
    for (i64 first = 0, request = request_of(rows, row); first <= rows->positions[row]; first += KEYS) {
        const float *keys[KEYS];
        i64 count = find_keys(rows, row, request, first, cache, 2 * value_offset, keys);
        if (rows->ancestors && rows->ancestors[row * rows->line] == 0)  // a root is the first to read its request's KV
            for (i64 key = 0; key < count; key++)
                for (i64 d = 0; d < size; d += 16)
                    __builtin_prefetch(keys[key] + d, 0, 2), __builtin_prefetch(keys[key] + value_offset + d, 0, 2);
        for (i64 query = 0; query < sharing; query++)
            fold_tile(size, &states[query], queries + query * size, out + query * size, keys, count, value_offset);
    }
    for (i64 query = 0; query < sharing; query++) {
        float mass = sum_of(states[query].mass);
        for (i64 d = 0; d < size; d++) out[query * size + d] /= mass;
    }
}

// Every thread of a team calls this. `queries` and `out` are [T, num_q_heads, D].
static void attend(const Rows *rows, const Heads *heads, const float *queries, const float *cache,
                   float *out) {
    i64 size = heads->size, group = heads->num_q_heads / heads->num_kv_heads;
    i64 threads = omp_get_num_threads();
    i64 sharing = rows->count * heads->num_kv_heads >= 4 * threads ? group : 1;  // few rows still occupy every thread
    i64 tasks = heads->num_q_heads / sharing * rows->count;
#pragma omp for schedule(dynamic, CEIL_DIV(tasks, threads * (rows->starts ? 16 : 1)))
    for (i64 task = 0; task < tasks; task++) {
        i64 row = task % rows->count, head = task / rows->count * sharing;
        i64 at = (row * heads->num_q_heads + head) * size, value_offset = heads->num_kv_heads * size;
#define ATTEND(size) attend_row(size, rows, row, queries + at, out + at, sharing, cache + head / group * size, value_offset)
        size == 64 ? ATTEND(64) : size == 128 ? ATTEND(128) : ATTEND(size);  // the usual sizes get unrolled copies
    }
}

void run_attention(const Rows *rows, const Heads *heads, const float *queries, const float *cache,
                   float *out) {
#pragma omp parallel
    attend(rows, heads, queries, cache, out);
}
