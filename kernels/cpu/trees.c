// Growing a tree from draft logits, and finding its nodes' places in the cache.

typedef struct {
    float *chances;
    i64 *tokens, *parents, *numbers;
    i64 depths, width;
} Candidates;

void place_tree(const i64 *tables, i64 pages, i64 page_size, const i64 *prefix, const i64 *parents, i64 requests,
                i64 nodes, i64 first, i64 path_length, i64 *ancestors, i64 *positions, i64 *slots) {
    for (i64 request = 0, row = 0; request < requests; request++)
        for (i64 node = first; node < nodes; node++, row++) {
            slots[row] = slot_of(tables + request * pages, prefix[request] + node, page_size);
            positions[row] = prefix[request];
            for (i64 step = 0, above = node; step < path_length; step++) {
                ancestors[row * path_length + step] = above;
                positions[row] += above && step + 1 < path_length;
                above = parents[request * nodes + above];
            }
        }
}

enum { TOP_CHUNK = 512 };

// Writes the `fan` likeliest children of one node and their probabilities, and overwrites `logits`. The largest logit
// of each chunk is found first, so that a child costs a scan of those and of one chunk.
static void likeliest_children(float *logits, i64 columns, const i64 *token_ids, i64 fan, float *probs, i64 *tokens) {
    i64 chunks = (columns + TOP_CHUNK - 1) / TOP_CHUNK, last_size = columns - (chunks - 1) * TOP_CHUNK;
    float tops[chunks];
    for (i64 chunk = 0; chunk < chunks; chunk++)
        tops[chunk] = find_top(logits + chunk * TOP_CHUNK, chunk + 1 < chunks ? TOP_CHUNK : last_size);
    float top = find_top(tops, chunks), total = exponentiate(logits, columns, top, 1, NULL);
    for (i64 child = 0; child < fan; child++) {
        float best = find_top(tops, chunks);
        i64 chunk = find_index(tops, chunks, best), first = chunk * TOP_CHUNK;
        i64 size = chunk + 1 < chunks ? TOP_CHUNK : last_size, column = first + find_index(logits + first, size, best);
        probs[child] = expf(best - top) / total, tokens[child] = token_ids[column];
        logits[column] = -INFINITY;
        tops[chunk] = find_top(logits + first, size);
    }
}

// Each task reads one row of logits, and expands the `sharers` nodes of the frontier that have that row.
void add_children(i64 row, const Candidates *pool, i64 depth, const i64 *frontier, i64 beam, i64 sharers, i64 fan,
                  float *logits, i64 columns, const i64 *token_ids, const Sampling *sampling, const i64 *prefix,
                  const i64 *ngram_drafts, const float *all_hit_rates, i64 ngram_stride, i64 ngram_depth) {
    i64 request = row * sharers / beam, start = request * pool->depths * pool->width, likeliest[fan];
    float *chances = pool->chances + start, *own = logits + row * columns, probs[fan];
    i64 *tokens = pool->tokens + start, *parents = pool->parents + start;
    float temperature = sampling->temperature[request];
    for (i64 column = 0; temperature > 0 && column < columns; column++) {
        float u = uniform(sampling->seed[request], prefix[request] + depth + 1, token_ids[column]);
        own[column] = own[column] / temperature - logf(-log1pf(-u));
    }
    likeliest_children(own, columns, token_ids, fan, probs, likeliest);

    const i64 *ngram = ngram_drafts + request * ngram_stride;
    const float *hit_rates = all_hit_rates + request * ngram_stride;
    for (i64 node = row * sharers; node < (row + 1) * sharers; node++) {
        i64 parent = frontier[node], child = (depth + 1) * pool->width + 1 + node % beam * fan;
        int on_ngram = parent == depth * pool->width;
        float chance = depth ? chances[parent] : 1, ngram_prob = on_ngram ? hit_rates[depth] : 0, rest = 1 - ngram_prob;
        for (i64 rank = 0; rank < fan; rank++, child++) {
            int is_ngram = on_ngram && likeliest[rank] == ngram[depth];
            if (is_ngram) ngram_prob = fminf(ngram_prob + rest * probs[rank], 1);
            chances[child] = is_ngram ? 0 : chance * (rest * probs[rank]);
            tokens[child] = likeliest[rank], parents[child] = parent;
        }
        for (i64 below = depth + 1; on_ngram && below <= ngram_depth; below++) {
            chance *= below == depth + 1 ? ngram_prob : hit_rates[below - 1];
            chances[below * pool->width] = chance;
            tokens[below * pool->width] = ngram[below - 1];
            parents[below * pool->width] = (below - 1) * pool->width;
        }
    }
}

void choose_nodes(const Candidates *pool, i64 requests, i64 begin, i64 end, i64 count, i64 first_number, i64 *chosen,
                  i64 *tokens, i64 *parents) {
    for (i64 request = 0, row = 0; request < requests; request++) {
        i64 start = request * pool->depths * pool->width;
        float left[end - begin];
        for (i64 at = begin; at < end; at++) left[at - begin] = fmaxf(pool->chances[start + at], 0);  // NaN becomes 0
        for (i64 rank = 0; rank < count; rank++, row++) {
            i64 best = find_index(left, end - begin, find_top(left, end - begin));
            left[best] = -1;
            chosen[row] = begin + best;
            tokens[row] = pool->tokens[start + chosen[row]];
            parents[row] = pool->numbers[start + pool->parents[start + chosen[row]]];
            pool->numbers[start + chosen[row]] = first_number + rank;
        }
    }
}
