// Elementwise functions and sums of rows. A result's bits do not depend on its position in the tensor.

enum { SILU, SIGMOID, TANH, GELU_TANH, EXP, GELU, SOFTPLUS, LOG, COS, SIN };  // in the order of ACTIVATIONS

static float from_libm(i64 function, float x) {
    switch (function) {
        case GELU: return 0.5f * x * (1 + erff(x * (float)M_SQRT1_2));
        case SOFTPLUS: return x > 20 ? x : log1pf(expf(x));
        case LOG: return logf(x);
        case COS: return cosf(x);
        default: return sinf(x);
    }
}

INLINE floats activated(i64 function, floats x) {
    switch (function) {
        case SILU: return silu(x);
        case SIGMOID: return sigmoid(x);
        case TANH: return hyperbolic_tangent(x);
        case GELU_TANH: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));  // 2 sqrt(2 / pi)
        case EXP: return exponential(x);
    }
    for (int lane = 0; lane < LANES; lane++) x[lane] = from_libm(function, x[lane]);
    return x;
}

// Applies `function` to the `per_task` values of one task. `per_task` must be a multiple of LANES.
void activate(i64 task, i64 per_task, i64 function, const float *x, i64 count, float *out) {
    for (i64 at = task * per_task; at < MIN(count, (task + 1) * per_task); at += LANES)
        store(out + at, count - at, activated(function, load(x + at, count - at, 0)));
}

void row_sum(const float *x, i64 rows, i64 width, float *out) {
    for (i64 row = 0; row < rows; row++) {
        floats sums = {0};
        for (i64 at = 0; at < width; at += LANES) sums += load(x + row * width + at, width - at, 0);
        out[row] = sum_of(sums);
    }
}
