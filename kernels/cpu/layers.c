// The small operations of a decoder layer, each with one task per row, and a function that runs whole layers.

static void rms_norm(const float *x, const float *weight, float eps, i64 width, float *out) {
    floats squares = {0};
    for (i64 at = 0; at < width; at += LANES) {
        floats part = load(x + at, width - at, 0);
        squares = multiply_add(part, part, squares);
    }
    float scale = 1 / sqrtf(sum_of(squares) / width + eps);
    for (i64 at = 0; at < width; at++) out[at] = x[at] * scale * weight[at];
}

// Computes total = x + residual, and normed = total / sqrt(mean(total^2) + eps) * weight. `residual` and `weight` may
// be null.
void add_norm(i64 row, const float *x, const float *residual, const float *weight, const float *eps, i64 width,
              float *normed, float *total) {
    i64 start = row * width;
    if (residual)
        for (i64 at = start; at < start + width; at++) total[at] = x[at] + residual[at];
    if (weight) rms_norm((residual ? total : x) + start, weight, *eps, width, normed + start);
}

// Computes out = gate * sigmoid(gate) * up, from [rows, 2 * width] to [rows, width].
void swiglu(i64 row, const float *gate_up, i64 width, float *out) {
    for (i64 at = 0; at < width; at += LANES) {
        floats gate = load(gate_up + 2 * row * width + at, width - at, 0);
        floats up = load(gate_up + (2 * row + 1) * width + at, width - at, 0);
        store(out + row * width + at, width - at, silu(gate) * up);
    }
}

// Rotates the halves (a, b) of each query and key to (a cos - b sin, b cos + a sin). Keys and values go to the cache.
void rotate_and_store(i64 row, const Rows *rows, const Heads *heads, const float *qkv, const float *angles,
                      const float *norm, const float *eps, float *queries, const Cache *cache) {
    i64 size = heads->size, half = size / 2, num_q_heads = heads->num_q_heads, kv_width = heads->num_kv_heads * size;
    const float *x = qkv + row * (num_q_heads * size + 2 * kv_width);
    const float *cos = angles + rows->positions[row] * 2 * size, *sin = cos + size + half;
    float keys[kv_width], normed[size];
    for (i64 head = 0; head < num_q_heads + heads->num_kv_heads; head++, x += size) {
        float *out = head < num_q_heads ? queries + (row * num_q_heads + head) * size
                                        : keys + (head - num_q_heads) * size;
        if (norm) rms_norm(x, norm + head * size, *eps, size, normed);
        const float *in = norm ? normed : x;
        for (i64 d = 0; d < half; d++) out[d] = in[d] * cos[d] - in[half + d] * sin[d];
        for (i64 d = 0; d < half; d++) out[half + d] = in[half + d] * cos[d] + in[d] * sin[d];
    }
    write_cache(cache->format, keys, kv_width, cache_at(*cache, 2 * rows->slots[row] * kv_width));
    write_cache(cache->format, x, kv_width, cache_at(*cache, (2 * rows->slots[row] + 1) * kv_width));
}

typedef struct {
    const float *attention_norm, *qk_norm, *mlp_norm;
    const Linear *qkv, *out, *gate_up, *down;
    const Scoring *scoring;
} Layer;

// Does the same as LayerLoop in interface.py, with no Python between the operations. `stream` [T, H] is updated in
// place. `x` is the input of the first layer's attention, if that layer has no norm. `caches` points to the first
// layer's cache, and each layer's has `cache_size` elements. The other buffers are scratch, and must be wide enough for
// any layer's input or output.
void run_layers(const Layer *layers, i64 count, const Rows *rows, const Heads *heads, const float *angles,
                const float *eps, const float *x, float *stream, const Cache *caches, i64 cache_size,
                float *a, float *b, float *tiles) {
    i64 T = rows->count, H = layers->out->outputs;
    for (i64 index = 0; index < count; index++) {
        const Layer *layer = layers + index;
        Cache cache = {cache_at(*caches, index * cache_size), caches->format};
        const float *update = index ? a : NULL;  // the previous MLP's output, which this norm adds to the stream
        FOR_TASKS(T, add_norm, stream, update, layer->attention_norm, eps, H, a, stream);
        linear(layer->qkv, layer->attention_norm ? a : x, b, T, tiles);
        FOR_TASKS(T, rotate_and_store, rows, heads, b, angles, layer->qk_norm, eps, a, &cache);
        attend(rows, heads, layer->scoring, a, &cache, b);
        linear(layer->out, b, a, T, tiles);
        FOR_TASKS(T, add_norm, a, stream, layer->mlp_norm, eps, H, b, stream);
        linear(layer->gate_up, b, a, T, tiles);
        FOR_TASKS(T, swiglu, a, layer->down->inputs, b);
        linear(layer->down, b, a, T, tiles);
    }
    FOR_TASKS(T, add_norm, a, stream, NULL, eps, H, NULL, stream);
}
