// The sampler and the verifier. Each task handles one row, and nothing is sorted.

#define NO_TOKEN -1

typedef struct {
    const double *temperature, *top_p, *min_p;
    const i64 *top_k, *seed;
} Sampling;

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

// Returns the number in (0, 1) from which a token's Gumbel noise is computed, as -log(-log1p(-uniform)).
INLINE float uniform(i64 seed, uint32_t position, uint32_t token) {
    uint32_t low = seed, high = seed >> 32;
    uint32_t first = mix(mix(mix(low) ^ high) + position), second = mix(mix(mix(position + 0x3C6EF372) ^ low) + high);
    int32_t bits = mix(mix(token ^ first) + second) & 0x7FFFFFFF;
    return MIN((bits + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
}

// Returns the largest value, counting NaN as +inf.
static float find_top(const float *values, i64 count) {
    floats top = splat(-INFINITY);
    ints not_a_number = {0};
    for (i64 at = 0; at < count; at += LANES) {
        floats part = load(values + at, count - at, -INFINITY);
        top = where(part > top, part, top), not_a_number |= part != part;
    }
    return max_of(where(not_a_number, splat(INFINITY), top));
}

static i64 count_above(const float *values, i64 count, float bound) {
    int32_t above = 0;
    for (i64 at = 0; at < count; at++) above += values[at] > bound;
    return above;
}

// Returns the first index that holds `top`, which is the largest value.
static i64 find_index(const float *values, i64 count, float top) {
    i64 at = 0;
    while (at + 256 < count && !count_above(values + at, 256, nextafterf(top, -INFINITY))) at += 256;
    while (at < count - 1 && values[at] != top) at++;
    return at;
}

// Finds the k-th largest logit, by bisection until the bounds are neighbouring floats.
static float find_kth(const float *logits, i64 vocab, i64 k, float top) {
    float low = -0x1p127f, high = top;
    if (count_above(logits, vocab, low) < k) return -INFINITY;
    for (float middle = top - 64; nextafterf(low, high) < high; middle = low / 2 + high / 2) {
        if (!(low < middle && middle < high)) middle = nextafterf(high, low);
        *(count_above(logits, vocab, middle) >= k ? &low : &high) = middle;
    }
    return high;
}

// Returns the sum of exp((logits - top) / temperature), and writes its terms to `weights` unless that is null.
static float exponentiate(const float *logits, i64 count, float top, float temperature, float *weights) {
    floats total = {0};
    for (i64 at = 0; at < count; at += LANES) {
        floats part = exponential((load(logits + at, count - at, -INFINITY) - top) / temperature);
        if (weights) store(weights + at, count - at, part);
        total += part;
    }
    return sum_of(total);
}

static float mass_above(const float *logits, const float *weights, i64 vocab, float bound) {
    floats total = {0};
    for (i64 at = 0; at < vocab; at += LANES)
        total += where(load(logits + at, vocab - at, -INFINITY) > bound, load(weights + at, vocab - at, 0), splat(0));
    return sum_of(total);
}

// Draws a token by Gumbel-max without logarithms: the winner has the largest weight / -log1p(-uniform). That score is
// at most weight / uniform, so one multiplication rules out nearly every token.
static i64 draw(const float *logits, i64 vocab, float top, const Sampling *sampling, i64 request, i64 position) {
    float *weights = malloc(2 * vocab * sizeof(float)), *uniforms = weights + vocab;
    if (!weights) return NO_TOKEN;
    float top_p = sampling->top_p[request], min_p = sampling->min_p[request];
    i64 top_k = sampling->top_k[request], seed = sampling->seed[request], winner = NO_TOKEN;
    exponentiate(logits, vocab, top, sampling->temperature[request], weights);
    for (i64 token = 0; token < vocab; token++) uniforms[token] = uniform(seed, position, token);
    float dropped = 0 < top_k && top_k < vocab ? nextafterf(find_kth(logits, vocab, top_k, top), -INFINITY) : -INFINITY;
    float nucleus = top_p * mass_above(logits, weights, vocab, dropped);
    // If the winner lies outside the nucleus, so does every token that is no likelier. Drop them and draw again.
    do {
        float best = 0;
        for (i64 token = 0; token < vocab; token++)
            if (weights[token] > best * uniforms[token] && logits[token] > dropped && weights[token] >= min_p) {
                float score = weights[token] / -log1pf(-uniforms[token]);
                if (score > best) best = score, winner = token;
            }
        dropped = logits[winner];
    } while (top_p < 1 && dropped < top && mass_above(logits, weights, vocab, dropped) >= nucleus);
    free(weights);
    return winner;
}

void sample(i64 row, const float *logits, i64 nodes, i64 vocab, const Sampling *sampling,
            const i64 *positions, i64 *tokens) {
    const float *own = logits + row * vocab;
    float top = find_top(own, vocab);
    if (isinf(top)) tokens[row] = NO_TOKEN;
    else if (sampling->temperature[row / nodes] == 0) tokens[row] = find_index(own, vocab, top);
    else tokens[row] = draw(own, vocab, top, sampling, row / nodes, positions[row]);
}

typedef struct {
    const i64 *active, *request_indices;
    const double *repetition, *presence, *frequency;
    const i64 *min_tokens_left;
    const int32_t *counts;
    const float *bias;
    const char *in_prompt, *stops;
} Penalties;

void penalize(i64 row, float *logits, i64 nodes, i64 vocab, const Penalties *settings, const i64 *tokens,
              const i64 *ancestors, i64 line) {
    i64 request = row / nodes, own = settings->request_indices[request] * vocab, depth = 0, drafts[line];
    if (!settings->active[request]) return;
    for (const i64 *node = ancestors + row * line; depth < line && *node; node++)
        drafts[depth++] = tokens[request * nodes + *node];
    float repetition = settings->repetition[request], presence = settings->presence[request];
    float frequency = settings->frequency[request];
    int too_early = depth < settings->min_tokens_left[request];
    for (i64 token = 0; token < vocab; token++) {
        int32_t count = settings->counts[own + token];
        for (i64 draft = 0; draft < depth; draft++) count += drafts[draft] == token;
        float x = logits[row * vocab + token] + settings->bias[own + token];
        if (count || settings->in_prompt[own + token]) x = x > 0 ? x / repetition : x * repetition;
        if (count) x = x - frequency * count - presence;
        logits[row * vocab + token] = too_early && settings->stops[own + token] ? -INFINITY : x;
    }
}

void mask_logits(i64 row, float *logits, i64 nodes, i64 vocab, const i64 *active, const uint32_t *bits) {
    if (!active[row / nodes]) return;
    for (i64 first = 0; first < vocab; first += 32) {
        uint32_t word = bits[row * CEIL_DIV(vocab, 32) + first / 32];
        float *own = logits + row * vocab + first;
        if (word == UINT32_MAX) continue;
        for (int bit = 0, count = MIN(32, vocab - first); bit < count; bit++)
            own[bit] = word >> bit & 1 ? own[bit] : -INFINITY;
    }
}

void log_normalizer(const float *logits, i64 rows, i64 vocab, float *out) {
    for (i64 row = 0; row < rows; row++, logits += vocab) {
        float top = find_top(logits, vocab);
        out[row] = top + logf(exponentiate(logits, vocab, top, 1, NULL));
    }
}

void follow_matches(const i64 *tokens, const i64 *parents, const i64 *sampled, const i64 *forced, i64 requests,
                    i64 nodes, i64 line, i64 *paths, i64 *counts) {
    for (i64 request = 0; request < requests; request++, tokens += nodes, parents += nodes, sampled += nodes) {
        i64 *path = paths + request * line, current = path[0] = 0, depth = 0;
        for (i64 node = 1; node < nodes && depth + 1 < line; node++) {  // children come after their parents
            i64 override = forced[request * line + depth];
            if (parents[node] == current && tokens[node] == (override < 0 ? sampled[current] : override))
                path[++depth] = current = node;
        }
        counts[request] = depth;
        while (++depth < line) path[depth] = current;
    }
}
