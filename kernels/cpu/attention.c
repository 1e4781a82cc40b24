// Paged attention, straight from the pages: softmax(scores) v.
//
// Each query runs its own softmax over its own keys, in tiles fixed by position. Prefill and trees differ only in how
// a position finds its slot, so a row's bits do not depend on how it came to be computed.

#define KEYS 64  // a tile

// The Scoring of kernels/records.py.
typedef struct {
    const float *scale, *cap, *sinks;  // the last two may be null
    i64 window, heads_a_slot, window_from_root, two_way;
} Scoring;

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
INLINE floats dot_products(const i64 size, const float *query, const float *const keys[LANES], i64 offset) {
    floats sums[LANES];
    UNROLL for (int key = 0; key < LANES; key++) {
        const float *channels = keys[key] + offset;
        floats sum = {0};
        for (i64 d = 0; d < size; d += LANES)
            sum = multiply_add(load(query + d, size - d, 0), load(channels + d, size - d, 0), sum);
        sums[key] = sum;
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
INLINE void fold_tile(const i64 size, const Scoring *scoring, Softmax *state, const float *query, float *out,
                      const float *const keys[KEYS], i64 count, i64 key_offset, i64 value_offset) {
    floats scores[KEYS / LANES], top = splat(state->top);
    i64 vectors = CEIL_DIV(count, LANES);
    for (i64 at = 0; at < vectors; at++) {
        scores[at] = dot_products(size, query, keys + at * LANES, key_offset) * *scoring->scale;
        if (scoring->cap) scores[at] = hyperbolic_tangent(scores[at] / *scoring->cap) * *scoring->cap;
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

// The query heads from `begin` to `end` of one row. `queries` and `out` are the row's, [num_q_heads, D].
INLINE void attend_row(const i64 size, const Rows *rows, i64 row, const Heads *heads, const Scoring *scoring,
                       i64 begin, i64 end, const float *queries, const float *cache, float *out) {
    i64 group = heads->num_q_heads / heads->num_kv_heads, value_offset = scoring->heads_a_slot * size;
    i64 request = request_of(rows, row);
    int is_root = rows->ancestors && rows->ancestors[row * rows->line] == 0;  // the first to read its request's KV
    Softmax states[end];
    for (i64 head = begin; head < end; head++)
        states[head] = scoring->sinks ? (Softmax){scoring->sinks[head], {1}} : (Softmax){-1e30f};
    memset(out + begin * size, 0, sizeof(float) * (end - begin) * size);
    i64 window_end = scoring->window_from_root ? rows->prefix[request] : rows->positions[row];
    i64 oldest = scoring->window ? MAX(0, window_end + 1 - scoring->window) : 0;
    i64 last_row = scoring->two_way ? (request + 1) * (rows->count / rows->requests) - 1 : row;  // of the line it sees
    for (i64 first = oldest; first <= rows->positions[last_row]; first += KEYS) {
        const float *keys[KEYS];
        i64 count = find_keys(rows, last_row, request, first, cache, 2 * value_offset, keys);
        for (i64 key = 0; is_root && key < count; key++)
            for (i64 half = 0; half <= value_offset; half += value_offset)
                for (i64 d = begin / group * size; d < CEIL_DIV(end, group) * size; d += 16)
                    __builtin_prefetch(keys[key] + half + d, 0, 2);
        for (i64 head = begin; head < end; head++) {
            i64 key_offset = head / group * size;
            fold_tile(size, scoring, &states[head], queries + head * size, out + head * size, keys, count, key_offset,
                      key_offset + value_offset);
        }
    }
    for (i64 head = begin; head < end; head++) {
        float mass = sum_of(states[head].mass);
        for (i64 d = head * size; d < (head + 1) * size; d++) out[d] /= mass;
    }
}

// Every thread of a team calls this. `queries` and `out` are [T, num_q_heads, D].
static void attend(const Rows *rows, const Heads *heads, const Scoring *scoring, const float *queries,
                   const float *cache, float *out) {
    // A task is a part of one row's heads. Prefill keeps one KV head in the cache at a time. Decoding reads whole
    // slots, which memory delivers fastest, unless there are too few requests to occupy the threads.
    i64 threads = omp_get_num_threads(), size = heads->size, all = heads->num_q_heads;
    i64 parts = rows->starts ? heads->num_kv_heads : rows->requests >= 4 * threads ? 1 : MIN(threads, all);
    i64 tasks = parts * rows->count;
#pragma omp for schedule(dynamic, rows->starts ? 8 : rows->count / rows->requests)
    for (i64 task = 0; task < tasks; task++) {
        i64 row = task % rows->count, part = task / rows->count, at = row * all * size;
        i64 begin = all * part / parts, end = all * (part + 1) / parts;
#define ATTEND(size) attend_row(size, rows, row, heads, scoring, begin, end, queries + at, cache, out + at)
        size == 64 ? ATTEND(64) : size == 128 ? ATTEND(128) : ATTEND(size);  // the usual sizes get unrolled copies
    }
}

void run_attention(const Rows *rows, const Heads *heads, const Scoring *scoring, const float *queries,
                   const float *cache, float *out) {
#pragma omp parallel
    attend(rows, heads, scoring, queries, cache, out);
}
