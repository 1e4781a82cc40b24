// The parts of a gated delta net. Prefill, trees and commits all take the same steps in the same order.

// This mirrors `Lines` in kernels/rows.py.
typedef struct {
    const i64 *rows, *lengths, *request_indices, *prefix;
    i64 count, longest, commits;
} Lines;

INLINE i64 row_at(const Lines *lines, i64 line, i64 step) {
    return lines->rows[line * lines->longest + lines->lengths[line] - 1 - step];
}

// Loads a vector of channels at a step of a line. Negative steps lie in the request's history, which ends at `past`.
INLINE floats input_at(const Lines *lines, i64 line, i64 step, const float *x, const float *past, i64 channels,
                       i64 at) {
    if (step >= 0) return load(x + row_at(lines, line, step) * channels + at, channels - at, 0);
    return lines->prefix[line] ? load(past + step * channels + at, channels - at, 0) : splat(0);
}

// Computes out = silu(sum over j of weight[j] * the input `width - 1 - j` steps back). A task covers `per_task`
// channels, a multiple of LANES, in `span` steps of one line. Only the first `width - 1` steps read the history, so
// with spans of at least that length, the task that has the first span can update it.
void convolve(i64 task, i64 per_task, i64 span, const Lines *lines, const float *x, const float *weight, i64 width,
              i64 channels, float *histories, float *out) {
    i64 blocks = (channels + per_task - 1) / per_task, line = task % lines->count, length = lines->lengths[line];
    i64 first = task / lines->count % blocks * per_task, last = MIN(channels, first + per_task);
    i64 start = lines->commits ? task / lines->count / blocks * span : length - 1;
    float *past = histories + (lines->request_indices[line] + 1) * (width - 1) * channels;
    for (i64 step = start; step < MIN(length, start + span); step++)
        for (i64 at = first; at < last; at += LANES) {
            floats sum = {0};
            for (i64 j = 0; j < width; j++) {
                floats input = input_at(lines, line, step + 1 - width + j, x, past, channels, at);
                sum = multiply_add(input, load(weight + j * channels + at, channels - at, 0), sum);
            }
            store(out + row_at(lines, line, step) * channels + at, channels - at, silu(sum));
        }
    if (!lines->commits || start) return;
    for (i64 step = 1 - width; step < 0; step++)
        for (i64 at = first; at < last; at += LANES) {
            floats kept = input_at(lines, line, length + step, x, past, channels, at);
            store(past + step * channels + at, channels - at, kept);
        }
}

static void unit_vector(const float *x, i64 size, float *out) {
    float squares = 1e-6f;
    for (i64 i = 0; i < size; i++) squares += x[i] * x[i];
    for (i64 i = 0; i < size; i++) out[i] = x[i] / sqrtf(squares);
}

// Computes M = decay * M;  M += rate * outer(k, v - k M);  out = q M / sqrt(key_size).
static void delta_step(float *restrict memory, const float *query, const float *key, const float *value, float decay,
                       float rate, i64 key_size, i64 value_size, float *restrict out) {
    float q[key_size], k[key_size], change[value_size];
    unit_vector(query, key_size, q), unit_vector(key, key_size, k);
    for (i64 d = 0; d < value_size; d++) change[d] = out[d] = 0;
    for (i64 i = 0; i < key_size; i++)
        for (i64 d = 0; d < value_size; d++) change[d] += k[i] * (memory[i * value_size + d] *= decay);
    for (i64 d = 0; d < value_size; d++) change[d] = rate * (value[d] - change[d]);
    for (i64 i = 0; i < key_size; i++)
        for (i64 d = 0; d < value_size; d++) out[d] += q[i] * (memory[i * value_size + d] += k[i] * change[d]);
    for (i64 d = 0; d < value_size; d++) out[d] /= sqrtf(key_size);
}

// Runs the delta rule for one head of one line per task.
void delta_rule(i64 task, const Lines *lines, const float *qkv, i64 channels, const float *decay, const float *rate,
                float *memories, i64 heads, i64 key_size, i64 value_size, float *out) {
    i64 key_width = (channels - heads * value_size) / 2, group = heads * key_size / key_width;
    i64 line = task / heads, head = task % heads;
    float copy[key_size * value_size], unwanted[value_size];
    float *committed = memories + (lines->request_indices[line] * heads + head) * key_size * value_size;
    float *memory = lines->commits ? committed : copy;
    if (!lines->prefix[line]) memset(memory, 0, sizeof copy);
    else if (!lines->commits) memcpy(copy, committed, sizeof copy);
    for (i64 step = 0, length = lines->lengths[line]; step < length; step++) {
        i64 row = row_at(lines, line, step), at = row * heads + head;
        const float *query = qkv + row * channels + head / group * key_size;
        const float *value = qkv + row * channels + 2 * key_width + head * value_size;
        float *result = lines->commits || step == length - 1 ? out + at * value_size : unwanted;
        delta_step(memory, query, query + key_width, value, decay[at], rate[at], key_size, value_size, result);
    }
}

// Computes decay = exp(log_decay * softplus(step_logits + step_bias)) and rate = sigmoid(rate_logits) for one row.
void delta_gates(i64 row, const float *step_logits, const float *rate_logits, const float *log_decay,
                 const float *step_bias, i64 heads, float *decay, float *rate) {
    for (i64 head = 0; head < heads; head += LANES) {
        i64 at = row * heads + head, left = heads - head;
        floats steps = activated(SOFTPLUS, load(step_logits + at, left, 0) + load(step_bias + head, left, 0));
        store(decay + at, left, exponential(load(log_decay + head, left, 0) * steps));
        store(rate + at, left, sigmoid(load(rate_logits + at, left, 0)));
    }
}

// Computes out = x / sqrt(mean(x^2) + eps) * weight * silu(gate) for one row.
void gated_norm(i64 row, const float *x, const float *gate, const float *weight, const float *eps, i64 width,
                float *out) {
    x += row * width, gate += row * width, out += row * width;
    floats squares = {0};
    for (i64 at = 0; at < width; at += LANES) squares += load(x + at, width - at, 0) * load(x + at, width - at, 0);
    float scale = 1 / sqrtf(sum_of(squares) / width + *eps);
    for (i64 at = 0, left = width; at < width; at += LANES, left -= LANES) {
        floats normed = load(x + at, left, 0) * scale * load(weight + at, left, 0);
        store(out + at, left, normed * silu(load(gate + at, left, 0)));
    }
}
