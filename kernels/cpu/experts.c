// Mixtures of experts. A pair is a token together with one of the experts that it chose.

// Runs each expert once, on the inputs of all its pairs. `x` has one row per `sharing` pairs, and `y` has one row per
// pair. `inputs`, `outputs` and `tiled` are scratch buffers, with a row for each pair that one expert can have.
void run_experts(const Linear *const *experts, i64 count, const i64 *chosen, i64 pairs, i64 sharing, const float *x,
                 float *y, float *inputs, float *outputs, float *tiled) {
    i64 in = experts[0]->inputs, out = experts[0]->outputs;
    for (i64 expert = 0; expert < count; expert++) {
        i64 rows = 0;
        for (i64 pair = 0; pair < pairs; pair++)
            if (chosen[pair] == expert) memcpy(inputs + rows++ * in, x + pair / sharing * in, sizeof(float) * in);
        linear(experts[expert], inputs, outputs, rows, tiled);
        for (i64 pair = 0, row = 0; row < rows; pair++)
            if (chosen[pair] == expert) memcpy(y + pair * out, outputs + row++ * out, sizeof(float) * out);
    }
}

// Adds up a token's pairs in the order in which it chose the experts.
void weighted_sum(i64 token, const float *outputs, const float *weights, i64 top_k, i64 width, float *out) {
    for (i64 at = 0; at < width; at += LANES) {
        floats sum = {0};
        for (i64 pair = token * top_k; pair < (token + 1) * top_k; pair++)
            sum = multiply_add(load(outputs + pair * width + at, width - at, 0), splat(weights[pair]), sum);
        store(out + token * width + at, width - at, sum);
    }
}
