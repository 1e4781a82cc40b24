// A tile of the matmul in floating point: a few rows of inputs times one panel of weights.
//
// A panel holds the weights of two vectors of outputs, as [inputs, PANEL], and is read sequentially. In bfloat16, a
// word holds one output's weights for two neighbouring inputs. Every output sums over the inputs in order, in one
// float32 accumulator.

#define PANEL (2 * LANES)
#define FLOAT_TILE (LANES == 16 ? 12 : 6)  // the most rows whose sums fit in the registers
#define MAX_TILE 16                        // the most rows in any kind of tile
#define STRIP 16                           // consecutive words of one row that are stored together in a tile

// The formats of weights, in the order of FORMATS in matmul.py. BFLOAT16_PAIRS also rounds the inputs to bfloat16.
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8, BFLOAT16_PAIRS, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K };

// The size of one weight in bytes. The tile treats a pair of bfloat16s as one weight, and as one input.
#define BYTES(format) (format == FLOAT32 || format == BFLOAT16_PAIRS ? 4 : format >= INT8 ? 1 : 2)

// While a tile works, it prefetches the weights that come next.
typedef struct {
    const char *from;
    i64 pace;  // bytes per input, or in an integer tile per group of inputs
} Prefetch;

// Loads a panel's weights for one of the two inputs that start at `at`. `which` is 0 or 1.
INLINE void load_weights(const int format, const char *at, const int which, floats weights[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        const char *part = at + (which * PANEL + half * LANES) * BYTES(format);
        if (format == BFLOAT16) {
            words pairs = ((const words *)at)[half];
            weights[half] = which ? (floats)(pairs & 0xffff0000) : (floats)(pairs << 16);
        }
        if (format == FLOAT32 || format == BFLOAT16_PAIRS) weights[half] = *(const floats *)part;
        if (format == FLOAT16) weights[half] = load_float16(part);
        if (format == INT8) weights[half] = load_int8(part);
        if (format == FLOAT8) weights[half] = load_float8(part);
    }
}

// Multiplies one tile of inputs, `x` [strips, rows, STRIP], by one panel.
INLINE void float_tile(const int format, const int rows, const float *x, const char *panel, i64 inputs, Prefetch ahead,
                       floats out[][2]) {
    floats sums[FLOAT_TILE][2] = {0}, weights[2];
    for (i64 k = 0; k < inputs; k += 2, panel += 2 * PANEL * BYTES(format), ahead.from += 2 * ahead.pace) {
        const float *column = x + k + (k & -STRIP) * (rows - 1);
        for (int line = 0; line < 2 * PANEL * BYTES(format); line += 64) __builtin_prefetch(ahead.from + line);
        UNROLL for (int which = 0; which < 2; which++) {
            load_weights(format, panel, which, weights);
            UNROLL for (int row = 0; row < rows; row++) {
                floats value = (floats)splat_word(column + row * STRIP + which);
                UNROLL for (int half = 0; half < 2; half++) {
                    floats sum = sums[row][half];
                    sums[row][half] = format == BFLOAT16_PAIRS ? add_pair_products(value, weights[half], sum)
                                                               : multiply_add(value, weights[half], sum);
                }
            }
        }
    }
    UNROLL for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

// A tile's format and row count must be constants, so the compiler makes a copy of the tile for each combination.
#define WITH_ROWS(n, most, tile, constant_format, ...) \
    if (n <= most && rows == n) return tile(constant_format, MIN(n, most), __VA_ARGS__);
#define WITH_ANY_ROWS(...)                                                                                      \
    WITH_ROWS(1, __VA_ARGS__) WITH_ROWS(2, __VA_ARGS__) WITH_ROWS(3, __VA_ARGS__) WITH_ROWS(4, __VA_ARGS__)     \
    WITH_ROWS(5, __VA_ARGS__) WITH_ROWS(6, __VA_ARGS__) WITH_ROWS(7, __VA_ARGS__) WITH_ROWS(8, __VA_ARGS__)     \
    WITH_ROWS(9, __VA_ARGS__) WITH_ROWS(10, __VA_ARGS__) WITH_ROWS(11, __VA_ARGS__) WITH_ROWS(12, __VA_ARGS__)

static void any_float_tile(i64 format, i64 rows, const float *x, const char *panel, i64 inputs, Prefetch ahead,
                           floats out[][2]) {
#define FORMAT(f) if (format == f) { WITH_ANY_ROWS(FLOAT_TILE, float_tile, f, x, panel, inputs, ahead, out) }
    FORMAT(BFLOAT16) FORMAT(FLOAT16) FORMAT(FLOAT32) FORMAT(INT8) FORMAT(FLOAT8) FORMAT(BFLOAT16_PAIRS)
#undef FORMAT
}

// Copies a row of inputs into its place in a tile of `rows`, padded with zeros to `width` words.
static void place_floats(i64 format, const float *x, i64 inputs, i64 width, i64 rows, float *place) {
    for (i64 word = 0; word < width; word += LANES) {
        float *to = place + word / STRIP * rows * STRIP + word % STRIP;
        if (format != BFLOAT16_PAIRS) {
            *(floats *)to = load(x + word, MAX(inputs - word, 0), 0);
            continue;
        }
        for (i64 half = 0, k = 2 * word; half < 2; half++, k += LANES)
            store_bfloat16(to + half * LANES / 2, load(x + k, MAX(inputs - k, 0), 0));
    }
}
