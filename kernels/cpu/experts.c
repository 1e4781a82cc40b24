// Mixtures of experts. A pair is a token together with one of the experts that it chose.

// Chooses a token's `top_k` likeliest experts under the softmax of its logits. Even logits that hold NaN give indices
// below `count`.
void choose_experts(i64 token, const float *logits, i64 count, i64 top_k, i64 renormalize, float *weights,
                    i64 *chosen) {
    logits += token * count, weights += token * top_k, chosen += token * top_k;
    float odds[count], highest = logits[0], total;
    for (i64 expert = 0; expert < count; expert++) highest = MAX(highest, logits[expert]);
    for (i64 at = 0; at < count; at += LANES)
        store(odds + at, count - at, exponential(load(logits + at, count - at, 0) - highest));
    row_sum(odds, 1, count, &total);
    for (i64 expert = 0; expert < count; expert++) odds[expert] /= total;
    for (i64 choice = 0; choice < top_k; choice++) {
        i64 best = 0;
        for (i64 expert = 1; expert < count; expert++)
            if (odds[expert] > odds[best]) best = expert;
        chosen[choice] = best, weights[choice] = odds[best], odds[best] = -1;
    }
    if (!renormalize) return;
    row_sum(weights, 1, top_k, &total);
    for (i64 choice = 0; choice < top_k; choice++) weights[choice] /= total;
}

// Sorts the pairs by expert with a counting sort. Expert e gets the pairs order[starts[e]] to order[starts[e + 1] - 1].
void sort_pairs(const i64 *chosen, i64 pairs, i64 count, i64 *order, i64 *starts) {
    memset(starts, 0, sizeof(i64) * (count + 1));
    for (i64 pair = 0; pair < pairs; pair++)
        if (0 <= chosen[pair] && chosen[pair] < count) starts[chosen[pair]]++;
    for (i64 expert = 0; expert < count; expert++) starts[expert + 1] += starts[expert];
    for (i64 pair = pairs - 1; pair >= 0; pair--)
        if (0 <= chosen[pair] && chosen[pair] < count) order[--starts[chosen[pair]]] = pair;
}

// Runs each expert once, on the inputs of all its pairs. `x` has one row per `sharing` pairs, and `y` has one row per
// pair. `inputs`, `outputs` and `tiled` are scratch buffers, with a row for each pair that one expert can have.
void run_experts(const Linear *const *experts, i64 count, const i64 *order, const i64 *starts, i64 sharing,
                 const float *x, float *y, float *inputs, float *outputs, float *tiled) {
    i64 in = experts[0]->inputs, out = experts[0]->outputs;
    for (i64 expert = 0; expert < count; expert++) {
        const i64 *pairs = order + starts[expert];
        i64 rows = starts[expert + 1] - starts[expert];
        if (!rows) continue;
        for (i64 row = 0; row < rows; row++)
            memcpy(inputs + row * in, x + pairs[row] / sharing * in, sizeof(float) * in);
        linear(experts[expert], inputs, outputs, rows, tiled);
        for (i64 row = 0; row < rows; row++) memcpy(y + pairs[row] * out, outputs + row * out, sizeof(float) * out);
    }
}

// Adds up a token's pairs in the order in which it chose the experts, and then adds `residual` if it is not null.
void weighted_sum(i64 token, const float *outputs, const float *weights, const float *residual, i64 top_k, i64 width,
                  float *out) {
    for (i64 at = 0; at < width; at += LANES) {
        floats sum = {0};
        for (i64 pair = token * top_k; pair < (token + 1) * top_k; pair++)
            sum = multiply_add(load(outputs + pair * width + at, width - at, 0), splat(weights[pair]), sum);
        if (residual) sum += load(residual + token * width + at, width - at, 0);
        store(out + token * width + at, width - at, sum);
    }
}
