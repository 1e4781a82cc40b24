// The copies and arithmetic that PyTorch would do between the kernels of a recorded round.

enum { COPY, GATHER, SCATTER, WHERE, ADD, SUBTRACT, MULTIPLY, MINIMUM, MAXIMUM, LESS, DIVIDE };

typedef struct {
    char *data;
    i64 strides[3];  // in bytes
} View;

INLINE char *element(const View *view, i64 i, i64 j, i64 k) {
    return view->data + i * view->strides[0] + j * view->strides[1] + k * view->strides[2];
}

// Computes out = operation(a, b, c) over three dimensions, on elements of `size` bytes. Arithmetic is on int64s. In
// GATHER and SCATTER, b is an index, and each unit of it moves `step` bytes along a or out.
void elementwise(i64 operation, const i64 shape[3], i64 size, i64 step, const View *out, const View *a, const View *b,
                 const View *c) {
    for (i64 i = 0; i < shape[0]; i++)
        for (i64 j = 0; j < shape[1]; j++)
            for (i64 k = 0; k < shape[2]; k++) {
                char *to = element(out, i, j, k), *from = element(a, i, j, k);
                i64 x = operation >= ADD ? *(i64 *)from : 0, y = b ? *(i64 *)element(b, i, j, k) : 0;
                switch (operation) {
                    case COPY: memcpy(to, from, size); break;
                    case GATHER: memcpy(to, from + y * step, size); break;
                    case SCATTER: memcpy(to + y * step, from, size); break;
                    case WHERE: *(i64 *)to = *element(c, i, j, k) ? *(i64 *)from : y; break;
                    case ADD: *(i64 *)to = x + y; break;
                    case SUBTRACT: *(i64 *)to = x - y; break;
                    case MULTIPLY: *(i64 *)to = x * y; break;
                    case MINIMUM: *(i64 *)to = MIN(x, y); break;
                    case MAXIMUM: *(i64 *)to = MAX(x, y); break;
                    case LESS: *to = x < y; break;
                }
            }
}

// Computes out = operation(a, b) in float32. The last dimension is contiguous, except that a and b may broadcast it.
void float_arithmetic(i64 operation, const i64 shape[3], const View *out, const View *a, const View *b) {
    for (i64 i = 0; i < shape[0]; i++)
        for (i64 j = 0; j < shape[1]; j++) {
            float *to = (float *)element(out, i, j, 0);
            const float *left = (float *)element(a, i, j, 0), *right = (float *)element(b, i, j, 0);
            for (i64 k = 0, width = shape[2]; k < width; k += LANES) {
                floats x = a->strides[2] ? load(left + k, width - k, 1) : splat(*left);
                floats y = b->strides[2] ? load(right + k, width - k, 1) : splat(*right);
                store(to + k, width - k,
                      operation == ADD ? x + y : operation == SUBTRACT ? x - y : operation == MULTIPLY ? x * y : x / y);
            }
        }
}
