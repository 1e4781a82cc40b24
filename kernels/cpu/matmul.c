// A row-invariant matmul: y[m, n] = (sum over k of x[m, k] * w[n, k]) * scales[n] + bias[n].
//
// Every output walks k in order in one float32 accumulator, so its bits depend on no tile, row count or thread.
// Weights lie in panels of two vectors' worth of outputs, [panels, inputs, PANEL], and are read as one stream.
// Inputs are padded with zeros to whole strips. Where scales change along k, each group of inputs is summed and scaled
// on its own, and the groups are added in order.

#define PANEL (2 * LANES)
#define TILE (LANES == 16 ? 12 : 6)  // rows whose sums fit in the registers
#define STRIP 16                     // inputs of one row that stay together in a tile
#define TILES_A_SWEEP 16             // tiles that share one sweep over the weights
#define PREFETCH_BYTES 3072

enum { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8 };
#define BYTES(format) (format == FLOAT32 ? 4 : format >= INT8 ? 1 : 2)

typedef struct {
    const char *panels;
    const float *scales, *bias;  // [groups, outputs] and [outputs]; either may be null
    i64 format, inputs, outputs, group;
} Linear;

// A panel's weights for one input. In bfloat16, word j holds output j in its low half and j + LANES in its high half.
INLINE void load_weights(const int format, const char *at, floats weights[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        const char *part = at + half * LANES * BYTES(format);
        if (format == BFLOAT16 && half == 0) weights[half] = (floats)(*(const words *)at << 16);
        if (format == BFLOAT16 && half == 1) weights[half] = (floats)(*(const words *)at & 0xffff0000);
        if (format == FLOAT32) weights[half] = *(const floats *)part;
        if (format == FLOAT16) weights[half] = load_float16(part);
        if (format == INT8) weights[half] = load_int8(part);
        if (format == FLOAT8) weights[half] = load_float8(part);
    }
}

// `x` is one tile, [strips, rows, STRIP]. Meanwhile, memory is prefetched from `ahead` on, `pace` bytes an input.
INLINE void multiply_tile(const int format, const int rows, const float *x, const char *panel, i64 inputs,
                          const char *ahead, i64 pace, floats out[TILE][2]) {
    floats sums[TILE][2] = {0}, weights[2];
    for (i64 k = 0; k < inputs; k += 2, ahead += 2 * pace) {
        const float *column = x + k + (k & -STRIP) * (rows - 1);
        for (int line = 0; line < 2 * PANEL * BYTES(format); line += 64) __builtin_prefetch(ahead + line);
        UNROLL for (int pair = 0; pair < 2; pair++, panel += PANEL * BYTES(format)) {
            load_weights(format, panel, weights);
            UNROLL for (int row = 0; row < rows; row++) {
                floats value = splat(column[row * STRIP + pair]);
                sums[row][0] = multiply_add(value, weights[0], sums[row][0]);
                sums[row][1] = multiply_add(value, weights[1], sums[row][1]);
            }
        }
    }
    UNROLL for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

// The compiler makes a copy of multiply_tile for each format and row count, since both must be constants there.
static void multiply_any_tile(i64 format, i64 rows, const float *x, const char *panel, i64 inputs,
                              const char *ahead, i64 pace, floats out[TILE][2]) {
#define ROWS(f, n) \
    if (n <= TILE && rows == n) return multiply_tile(f, MIN(n, TILE), x, panel, inputs, ahead, pace, out);
#define FORMAT(f)                                                             \
    if (format == f) {                                                        \
        ROWS(f, 1) ROWS(f, 2) ROWS(f, 3) ROWS(f, 4) ROWS(f, 5) ROWS(f, 6)     \
        ROWS(f, 7) ROWS(f, 8) ROWS(f, 9) ROWS(f, 10) ROWS(f, 11) ROWS(f, 12)  \
    }
    FORMAT(BFLOAT16) FORMAT(FLOAT16) FORMAT(FLOAT32) FORMAT(INT8) FORMAT(FLOAT8)
}

// The first group of inputs starts from the bias, and each later one adds to what is there.
static void store_tile(const Linear *layer, floats sums[TILE][2], i64 rows, i64 group, i64 first_output, float *y) {
    for (i64 half = 0, output = first_output; half < 2 && output < layer->outputs; half++, output += LANES)
        for (i64 row = 0, left = layer->outputs - output; row < rows; row++) {
            floats result = sums[row][half];
            float *out = y + row * layer->outputs + output;
            if (layer->scales) result *= load(layer->scales + group * layer->outputs + output, left, 0);
            if (group || layer->bias) result += load(group ? out : layer->bias + output, left, 0);
            store(out, left, result);
        }
}

// Every thread of a team calls this. `tiled` is shared room for x, with `inputs` rounded up to a STRIP.
static void linear(const Linear *layer, const float *x, float *y, i64 rows, float *tiled) {
    i64 inputs = layer->inputs, width = CEIL_DIV(inputs, STRIP) * STRIP;
    i64 height = CEIL_DIV(rows, CEIL_DIV(rows, TILE));  // even tiles: 13 rows are 7 + 6, not 12 + 1
    i64 input_bytes = PANEL * BYTES(layer->format), panel_bytes = width * input_bytes;
    // Interleave each tile's rows, which could otherwise all fall in one set of the cache.
    if (rows > 1 || inputs < width) {
#pragma omp for
        for (i64 row = 0; row < rows; row++) {
            i64 top = row - row % height, tile_rows = MIN(height, rows - top);
            for (i64 k = 0; k < width; k += LANES) {
                i64 at = top * width + (k / STRIP * tile_rows + row - top) * STRIP + k % STRIP;
                store(tiled + at, LANES, load(x + row * inputs + k, MAX(inputs - k, 0), 0));
            }
        }
        x = tiled;
    }
    for (i64 first = 0; first < rows; first += TILES_A_SWEEP * height) {
        i64 tiles = MIN(TILES_A_SWEEP, CEIL_DIV(rows - first, height));
        i64 pace = CEIL_DIV(input_bytes, tiles);
#pragma omp for schedule(static) nowait
        for (i64 output = 0; output < layer->outputs; output += PANEL) {
            const char *panel = layer->panels + output / PANEL * panel_bytes;
            for (i64 tile = 0, top = first; tile < tiles; tile++, top += height) {
                // Several tiles each fetch their share of the next panel, so that memory is never idle.
                const char *ahead = panel + (tiles == 1 ? PREFETCH_BYTES : panel_bytes + tile * inputs * pace);
                for (i64 k = 0, tile_rows = MIN(height, rows - top); k < inputs; k += layer->group) {
                    floats sums[TILE][2];
                    multiply_any_tile(layer->format, tile_rows, x + top * width + k * tile_rows, panel + k * input_bytes,
                                      MIN(layer->group, inputs - k), ahead + k * pace, pace, sums);
                    store_tile(layer, sums, tile_rows, k / layer->group, output, y + top * layer->outputs);
                }
            }
        }
    }
#pragma omp barrier
}

void run_linear(const Linear *layer, const float *x, float *y, i64 rows, float *tiled) {
#pragma omp parallel
    linear(layer, x, y, rows, tiled);
}
