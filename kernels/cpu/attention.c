// Paged attention, softmax(scores) v, which reads keys and values directly from the pages.
//
// A task covers a block of rows, some KV heads and one split of the positions. It converts one tile of keys and values
// at a time to float32, and all its queries that see the tile then use that copy. Each query runs its own softmax over
// each split, and the splits are merged in order. Tiles and splits are fixed by position, so a query's bits depend
// neither on the other queries nor on whether it is part of a prefill or of a tree.

#define SPLIT 512  // positions per split
#define ROWS_PER_TASK 32
#define KEYS_AT_ONCE 6           // one prefetch fetches as many bytes as one head has in this many keys and values
#define BYTES_PER_SLOT 1024      // the most bytes of a slot's keys per task, so that the next tile fits in the cache
#define STATE_BYTES (8LL << 20)  // the memory for the softmaxes of the rows in progress, unless one task needs more

// One layer's attention, for the rows from `first_row` to `end_row`. `queries` and `out` are [T, num_q_heads, D].
typedef struct {
    const Rows *rows;
    const Heads *heads;
    const Scoring *scoring;
    const float *queries;
    Cache cache;
    float *out;
    i64 rows_per_task, kv_heads_per_task, splits, first_row, end_row;
    char *states;  // a Softmax for each split, row and query head
    i64 state_bytes;
} Attention;

INLINE Softmax *state_of(const Attention *job, i64 split, i64 row, i64 head) {
    i64 index = (split * (job->end_row - job->first_row) + row - job->first_row) * job->heads->num_q_heads + head;
    return (Softmax *)(job->states + index * job->state_bytes);
}

// The part of a task that belongs to one request.
typedef struct {
    i64 request, first_row, end_row, first_head, end_head, split;
} Run;

// A row sees the positions from `oldest` to `newest`. In a tree, those past the prefix are `leaf` and its ancestors.
typedef struct {
    i64 oldest, newest, leaf;
} Visible;

INLINE Visible visible_to(const Attention *job, i64 request, i64 row) {
    const Rows *rows = job->rows;
    const Scoring *scoring = job->scoring;
    i64 window_end = scoring->window_from_root ? rows->prefix[request] : rows->positions[row];
    i64 leaf = scoring->two_way ? end_of_request(rows, request) - 1 : row;
    return (Visible){scoring->window ? MAX(0, window_end + 1 - scoring->window) : 0, rows->positions[leaf], leaf};
}

// The slots that hold a tile's keys from `begin` to `end`.
typedef struct {
    i64 begin, end, slots[KEYS];
} TileSlots;

// Finds the slots of the request's entries from `begin` to `end`, as far as they lie in the tile at `first`.
static void find_slots(const Rows *rows, i64 request, i64 first, i64 begin, i64 end, TileSlots *found) {
    found->begin = MAX(begin - first, 0), found->end = MIN(end - first, KEYS);
    for (i64 at = found->begin; at < found->end;) {  // a page at a time
        i64 slot = slot_of(rows->tables + request * rows->pages, first + at, rows->page_size);
        i64 page_end = MIN(found->end, at + rows->page_size - slot % rows->page_size);
        while (at < page_end) found->slots[at++] = slot++;
    }
}

// Finds the slots of the nodes that lead to a row's leaf, as far as they lie in the tile at `first`.
static void find_ancestors(const Rows *rows, i64 request, i64 first, Visible visible, TileSlots *found) {
    i64 prefix = rows->prefix[request];
    found->begin = MAX(prefix - first, 0), found->end = MIN(visible.newest + 1 - first, KEYS);
    for (i64 at = found->begin; at < found->end; at++) {
        i64 node = rows->ancestors[visible.leaf * rows->line + visible.newest - (first + at)];
        found->slots[at] = slot_of(rows->tables + request * rows->pages, prefix + node, rows->page_size);
    }
}

// The addresses of one KV head's keys and values in slot 0, and the distance between slots.
typedef struct {
    const char *keys, *values;
    i64 slot_bytes;
} CachedHead;

INLINE CachedHead cached_head(const Attention *job, i64 head) {
    i64 size = job->heads->size, half = job->scoring->heads_per_slot * size;
    return (CachedHead){cache_at(job->cache, head * size), cache_at(job->cache, half + head * size),
                        2 * half * BYTES(job->cache.format)};
}

// Queues all the run's heads in `source`, to be prefetched while the previous tile is processed for each of them.
static void plan_prefetch(const Attention *job, const Run *run, const TileSlots *source, PrefetchQueue *upcoming) {
    CachedHead first = cached_head(job, run->first_head);
    i64 heads = run->end_head - run->first_head, count = 0;
    for (i64 at = source->begin, end = source->end; at < end; at++) {
        upcoming->pieces[count++] = first.keys + source->slots[at] * first.slot_bytes;
        upcoming->pieces[count++] = first.values + source->slots[at] * first.slot_bytes;
    }
    upcoming->count = count, upcoming->done = 0;
    upcoming->bytes = heads * job->heads->size * BYTES(job->cache.format);
    upcoming->at_once = CEIL_DIV(KEYS_AT_ONCE * 2, heads);
}

INLINE void convert_tile(const int format, const i64 size, CachedHead head, const TileSlots *source, KVTile tile) {
    for (i64 at = source->begin, end = source->end, vectors = CEIL_DIV(size, LANES); at < end; at++) {
        if (at % 16 == 0) prefetch_more(tile.upcoming);
        read_cache(format, head.keys + source->slots[at] * head.slot_bytes, size, tile.keys + at * vectors);
        read_cache(format, head.values + source->slots[at] * head.slot_bytes, size, tile.values + at * vectors);
    }
}

// Copies one KV head's keys and values from `source` into the tile. Common head sizes get unrolled copies.
static void fill_tile(const Attention *job, const TileSlots *source, i64 head, const KVTile *tile) {
#define SIZE(f, n) \
    if (job->cache.format == f && tile->size == n) return convert_tile(f, n, cached_head(job, head), source, *tile);
#define FORMAT(f) SIZE(f, 64) SIZE(f, 128) SIZE(f, tile->size)
    FORMAT(FLOAT32) FORMAT(FLOAT16) FORMAT(BFLOAT16)
#undef FORMAT
#undef SIZE
}

// Attends to the tile at position `first` with every query of the run that uses the KV head `head`. In a tree, each row
// first fills the part of the tile past the prefix with its own ancestors.
static void visit_tile(const Attention *job, const Run *run, i64 first, i64 head, const KVTile *tile) {
    const Rows *rows = job->rows;
    i64 num_q_heads = job->heads->num_q_heads, group = num_q_heads / job->heads->num_kv_heads;
    QueryBlock block = {0};
    for (i64 row = run->first_row; row < run->end_row; row++) {
        Visible visible = visible_to(job, run->request, row);
        i64 begin = MAX(visible.oldest - first, 0), end = MIN(visible.newest + 1 - first, KEYS);
        if (begin >= end) continue;
        int has_own_keys = rows->ancestors && first + end > rows->prefix[run->request];
        if (has_own_keys || begin != block.begin || end != block.end) finish_block(&block, tile, job->scoring);
        if (has_own_keys) {
            TileSlots ancestors;
            find_ancestors(rows, run->request, first, visible, &ancestors);
            fill_tile(job, &ancestors, head, tile);
        }
        block.begin = begin, block.end = end;
        for (i64 query_head = head * group; query_head < (head + 1) * group; query_head++) {
            block.queries[block.count] = job->queries + (row * num_q_heads + query_head) * tile->size;
            block.states[block.count] = state_of(job, run->split, row, query_head);
            if (++block.count == QUERIES) finish_block(&block, tile, job->scoring);
        }
    }
    finish_block(&block, tile, job->scoring);
}

static void attend_run(const Attention *job, const Run *run) {
    const Rows *rows = job->rows;
    i64 begin = INT64_MAX, end = 0;  // the range of the split that any of the rows sees
    for (i64 row = run->first_row; row < run->end_row; row++) {
        Visible visible = visible_to(job, run->request, row);
        begin = MIN(begin, visible.oldest), end = MAX(end, visible.newest + 1);
    }
    begin = MAX(begin, run->split * SPLIT), end = MIN(end, (run->split + 1) * SPLIT);
    if (begin >= end) return;
    i64 shared_end = rows->ancestors ? MIN(end, rows->prefix[run->request]) : end;  // up to here, rows share their keys

    i64 group = job->heads->num_q_heads / job->heads->num_kv_heads;
    for (i64 row = run->first_row; row < run->end_row; row++)
        for (i64 head = run->first_head * group; head < run->end_head * group; head++) {
            Softmax *state = memset(state_of(job, run->split, row, head), 0, job->state_bytes);
            state->top = -1e30f;
        }

    i64 size = job->heads->size, vectors = CEIL_DIV(size, LANES), first = begin - begin % KEYS;
    _Alignas(64) floats keys[KEYS * vectors], values[KEYS * vectors];
    PrefetchQueue upcoming;
    KVTile tile = {keys, values, size, vectors, &upcoming};
    TileSlots current, next;
    find_slots(rows, run->request, first, begin, shared_end, &next);
    plan_prefetch(job, run, &next, &upcoming);
    for (; first < end; first += KEYS) {
        while (upcoming.done < upcoming.count) prefetch_more(&upcoming);
        current = next;
        find_slots(rows, run->request, first + KEYS, begin, shared_end, &next);
        plan_prefetch(job, run, &next, &upcoming);
        for (i64 head = run->first_head; head < run->end_head; head++) {
            fill_tile(job, &current, head, &tile);
            visit_tile(job, run, first, head, &tile);
        }
    }
}

static void attend_block(i64 task, const Attention *job, i64 blocks) {
    i64 first_head = task / blocks / job->splits * job->kv_heads_per_task, split = task / blocks % job->splits;
    i64 end_head = MIN(first_head + job->kv_heads_per_task, job->heads->num_kv_heads);
    i64 row = job->first_row + task % blocks * job->rows_per_task;
    i64 end_row = MIN(row + job->rows_per_task, job->end_row);
    while (row < end_row) {
        i64 request = request_of(job->rows, row), run_end = MIN(end_row, end_of_request(job->rows, request));
        attend_run(job, &(Run){request, row, run_end, first_head, end_head, split});
        row = run_end;
    }
}

// Merges the softmaxes of one row's splits, and writes its output. A sink counts as one more key, whose value is zero.
static void merge_splits(i64 task, const Attention *job) {
    i64 row = job->first_row + task, size = job->heads->size, num_q_heads = job->heads->num_q_heads;
    Visible visible = visible_to(job, request_of(job->rows, row), row);
    i64 first = visible.oldest / SPLIT, last = visible.newest / SPLIT;
    for (i64 head = 0; head < num_q_heads; head++) {
        float sink = job->scoring->sinks ? job->scoring->sinks[head] : -INFINITY, top = sink, shares[last + 1 - first];
        for (i64 split = first; split <= last; split++) top = MAX(top, state_of(job, split, row, head)->top);
        float mass = job->scoring->sinks ? expf(sink - top) : 0;
        for (i64 split = first; split <= last; split++) {
            const Softmax *state = state_of(job, split, row, head);
            shares[split - first] = state->top == top ? 1 : expf(state->top - top);
            mass += shares[split - first] * sum_of(state->mass);
        }
        for (i64 d = 0; d < size; d += LANES) {
            floats sum = {0};
            for (i64 split = first; split <= last; split++)
                sum += shares[split - first] * state_of(job, split, row, head)->out[d / LANES];
            store(job->out + (row * num_q_heads + head) * size + d, size - d, sum / mass);
        }
    }
}

// Long contiguous reads are fastest, so a task takes as many KV heads as it can while each thread still gets a few
// tasks.
static i64 choose_kv_heads_per_task(const Attention *job, i64 tasks_per_head) {
    i64 kv_heads = job->heads->num_kv_heads, most = BYTES_PER_SLOT / (job->heads->size * BYTES(job->cache.format));
    return MAX(1, MIN(MIN(most, kv_heads), kv_heads * tasks_per_head / (3 * team_size)));
}

void attend(const Rows *rows, const Heads *heads, const Scoring *scoring, const float *queries, const Cache *cache,
            float *out) {
    Attention job = {rows, heads, scoring, queries, *cache, out};
    job.rows_per_task = MIN(ROWS_PER_TASK, rows->starts ? rows->count : rows->count / rows->requests);
    job.state_bytes = CEIL_DIV(sizeof(Softmax) + CEIL_DIV(heads->size, LANES) * sizeof(floats), 64) * 64;
    for (i64 row = 0; row < rows->count; row++) job.splits = MAX(job.splits, rows->positions[row] / SPLIT + 1);
    i64 row_bytes = job.splits * heads->num_q_heads * job.state_bytes;
    i64 rows_at_once = MIN(rows->count, MAX(1, STATE_BYTES / row_bytes / job.rows_per_task) * job.rows_per_task);
    if (!(job.states = aligned_alloc(64, rows_at_once * row_bytes))) {
        // If the allocation fails, the outputs are NaN, which makes the requests fail with an error.
        for (i64 at = 0; at < rows->count * heads->num_q_heads * heads->size; at++) out[at] = NAN;
        return;
    }
    for (; job.first_row < rows->count; job.first_row = job.end_row) {
        job.end_row = MIN(rows->count, job.first_row + rows_at_once);
        i64 blocks = CEIL_DIV(job.end_row - job.first_row, job.rows_per_task);
        job.kv_heads_per_task = choose_kv_heads_per_task(&job, blocks * job.splits);
        i64 head_parts = CEIL_DIV(heads->num_kv_heads, job.kv_heads_per_task);
        FOR_TASKS(blocks * job.splits * head_parts, attend_block, &job, blocks);
        FOR_TASKS(job.end_row - job.first_row, merge_splits, &job);
    }
    free(job.states);
}
