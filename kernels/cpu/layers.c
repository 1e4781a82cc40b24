// The small operations of a decoder layer, and whole layers in one call. Each row is computed on its own.
//
// A team shares out an `omp for`. Called from Python, outside any team, the same loop runs on one thread.

static void rms_norm(const float *x, const float *weight, float eps, i64 width, float *out) {
    floats squares = {0};
    for (i64 at = 0; at < width; at += LANES) {
        floats part = load(x + at, width - at, 0);
        squares = multiply_add(part, part, squares);
    }
    float scale = 1 / sqrtf(sum_of(squares) / width + eps);
    for (i64 at = 0; at < width; at++) out[at] = x[at] * scale * weight[at];
}

// total = x + residual; normed = total / sqrt(mean(total^2) + eps) * weight. `residual` and `weight` may be null.
void add_norm(const float *x, const float *residual, const float *weight, const float *eps, i64 rows, i64 width,
              float *normed, float *total) {
#pragma omp for
    for (i64 start = 0; start < rows * width; start += width) {
        if (residual)
            for (i64 at = start; at < start + width; at++) total[at] = x[at] + residual[at];
        if (weight) rms_norm((residual ? total : x) + start, weight, *eps, width, normed + start);
    }
}

// out = gate * sigmoid(gate) * up, from [rows, 2 * width] to [rows, width].
void swiglu(const float *gate_up, i64 rows, i64 width, float *out) {
#pragma omp for collapse(2)
    for (i64 row = 0; row < rows; row++)
        for (i64 at = 0; at < width; at += LANES) {
            floats gate = load(gate_up + 2 * row * width + at, width - at, 0);
            floats up = load(gate_up + (2 * row + 1) * width + at, width - at, 0);
            store(out + row * width + at, width - at, silu(gate) * up);
        }
}

// (a, b) -> (a cos - b sin, b cos + a sin) for the two halves of each query and key; keys and values go to the cache.
void rotate_and_store(const Rows *rows, const Heads *heads, const float *qkv, const float *angles, const float *norm,
                      const float *eps, float *queries, float *cache) {
    i64 size = heads->size, half = size / 2, num_q_heads = heads->num_q_heads;
    i64 rotated = num_q_heads + heads->num_kv_heads, all = rotated + heads->num_kv_heads;
#pragma omp for collapse(2)
    for (i64 row = 0; row < rows->count; row++)
        for (i64 head = 0; head < all; head++) {
            const float *x = qkv + (row * all + head) * size;
            const float *cos = angles + rows->positions[row] * 2 * size, *sin = cos + size + half;
            float normed[size];
            float *slot = cache + rows->slots[row] * 2 * heads->num_kv_heads * size;
            float *out = head < num_q_heads ? queries + (row * num_q_heads + head) * size
                                            : slot + (head - num_q_heads) * size;
            if (head >= rotated) {
                memcpy(out, x, sizeof normed);
                continue;
            }
            if (norm) rms_norm(x, norm + head * size, *eps, size, normed), x = normed;
            for (i64 d = 0; d < half; d++) out[d] = x[d] * cos[d] - x[half + d] * sin[d];
            for (i64 d = 0; d < half; d++) out[half + d] = x[half + d] * cos[d] + x[d] * sin[d];
        }
}

// Each request's slots are copied in order, so overlap is safe.
void move_slots(float *caches, i64 layers, i64 num_slots, i64 slot_size, const i64 *sources,
                const i64 *destinations, const i64 *counts, i64 requests, i64 columns) {
#pragma omp parallel for
    for (i64 layer = 0; layer < layers; layer++)
        for (i64 request = 0; request < requests; request++)
            for (i64 at = request * columns; at < request * columns + counts[request]; at++) {
                float *cache = caches + layer * num_slots * slot_size;
                float *from = cache + sources[at] * slot_size, *to = cache + destinations[at] * slot_size;
                if (from != to) memcpy(to, from, sizeof(float) * slot_size);
            }
}

typedef struct {
    const float *attention_norm, *qk_norm, *mlp_norm;
    const Linear *qkv, *out, *gate_up, *down;
    const Scoring *scoring;
} Layer;

// interface.py's LayerLoop in one team, with no Python between the operations. `stream` [T, H] is updated in
// place. `x` is the first attention's input, if that layer has no norm. The other buffers are scratch, and hold a row
// of any layer's input or output.
void run_layers(const Layer *layers, i64 count, const Rows *rows, const Heads *heads, const float *angles,
                const float *eps, const float *x, float *stream, float *caches, i64 cache_size,
                float *a, float *b, float *tiled) {
    i64 T = rows->count, H = layers->out->outputs;
#pragma omp parallel
    for (i64 index = 0; index < count; index++) {
        const Layer *layer = layers + index;
        float *cache = caches + index * cache_size;
        if (layer->attention_norm) add_norm(stream, NULL, layer->attention_norm, eps, T, H, a, NULL);
        linear(layer->qkv, layer->attention_norm ? a : x, b, T, tiled);
        rotate_and_store(rows, heads, b, angles, layer->qk_norm, eps, a, cache);
        attend(rows, heads, layer->scoring, a, cache, b);
        linear(layer->out, b, a, T, tiled);
        add_norm(a, stream, layer->mlp_norm, eps, T, H, b, stream);
        linear(layer->gate_up, b, a, T, tiled);
        swiglu(a, T, layer->down->inputs, b);
        linear(layer->down, b, a, T, tiled);
        add_norm(a, stream, NULL, eps, T, H, NULL, stream);
    }
}
