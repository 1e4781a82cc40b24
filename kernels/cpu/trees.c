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

// Writes the `fan` likeliest children of one node and their probabilities, and overwrites `logits`.
static void likeliest_children(float *logits, i64 columns, const i64 *token_ids, i64 fan, float *probs, i64 *tokens) {
    float top = find_top(logits, columns), total = exponentiate(logits, columns, top, 1, NULL);
    for (i64 child = 0; child < fan; child++) {
        float best = child ? find_top(logits, columns) : top;
        i64 column = find_index(logits, columns, best);
        probs[child] = expf(best - top) / total, tokens[child] = token_ids[column];
        logits[column] = -INFINITY;
    }
}

// Each task expands one node of the frontier.
void add_children(i64 row, const Candidates *pool, i64 depth, const i64 *frontier, i64 beam, i64 fan,
                  float *logits, i64 columns, const i64 *token_ids, const Sampling *sampling, const i64 *prefix,
                  const i64 *ngram_drafts, const float *all_hit_rates, i64 ngram_stride, i64 ngram_depth) {
    i64 request = row / beam, parent = frontier[row], start = request * pool->depths * pool->width;
    float *chances = pool->chances + start, *own = logits + row * columns;
    i64 *tokens = pool->tokens + start, *parents = pool->parents + start;
    float temperature = sampling->temperature[request];
    for (i64 column = 0; temperature > 0 && column < columns; column++) {
        float u = uniform(sampling->seed[request], prefix[request] + depth + 1, token_ids[column]);
        own[column] = own[column] / temperature - logf(-log1pf(-u));
    }
    i64 children = (depth + 1) * pool->width + 1 + row % beam * fan;
    likeliest_children(own, columns, token_ids, fan, chances + children, tokens + children);

    const i64 *ngram = ngram_drafts + request * ngram_stride;
    const float *hit_rates = all_hit_rates + request * ngram_stride;
    int on_ngram = parent == depth * pool->width;
    float chance = depth ? chances[parent] : 1, ngram_prob = on_ngram ? hit_rates[depth] : 0, rest = 1 - ngram_prob;
    for (i64 child = children; child < children + fan; child++) {
        int is_ngram = on_ngram && tokens[child] == ngram[depth];
        if (is_ngram) ngram_prob = fminf(ngram_prob + rest * chances[child], 1);
        chances[child] = is_ngram ? 0 : chance * (rest * chances[child]);
        parents[child] = parent;
    }
    for (i64 below = depth + 1; on_ngram && below <= ngram_depth; below++) {
        chance *= below == depth + 1 ? ngram_prob : hit_rates[below - 1];
        chances[below * pool->width] = chance;
        tokens[below * pool->width] = ngram[below - 1];
        parents[below * pool->width] = (below - 1) * pool->width;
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
