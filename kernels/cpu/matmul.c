// A row-invariant matmul: y[m, n] = sum over k of x[m, k] * w[n, k], plus bias[n].
//
// The inputs are first laid out in tiles of a few rows, and rounded if the weights' format calls for it. Each task then
// multiplies one panel of weights by several tiles. An output's bits do not depend on the tile, the row count or the
// thread.

#define TILES_PER_SWEEP 16  // tiles that share one sweep over the weights
#define PREFETCH_BYTES 6144

// Consecutive outputs whose weights have one format. Inputs are padded with zeros to a multiple of GROUP.
typedef struct {
    const char *panels;
    const float *scales;  // [spans, outputs], for INT8 and FLOAT8; otherwise null
    const float *bias;    // may be null
    i64 format, inputs, outputs, panel_bytes;
    i64 span;  // this many inputs share a scale; each span is summed on its own, and the sums are added in order
} Segment;

// A fused matrix may mix formats, as q, k and v do in most GGUF files.
typedef struct {
    i64 inputs, outputs, count;
    const Segment *segments[];
} Linear;

// A row of a tile consists of `depth` items: floats, pairs of bfloat16s, or rounded groups.
typedef struct {
    char *data;
    i64 rows, height, depth, item_bytes;
} Tiles;

static Tiles plan_tiles(const Segment *segment, i64 rows, void *scratch) {
    i64 format = segment->format, groups = CEIL_DIV(segment->inputs, GROUP);
    i64 most = has_amx && format >= BFLOAT16_PAIRS ? AMX_TILE : format >= Q8_0 ? INTEGER_TILE : FLOAT_TILE;
    i64 height = CEIL_DIV(rows, CEIL_DIV(rows, most));  // even tiles: 13 rows are 7 + 6, not 12 + 1
    if (format >= Q8_0) return (Tiles){scratch, rows, height, groups, sizeof(RoundedInputs)};
    return (Tiles){scratch, rows, height, groups * GROUP / (format == BFLOAT16_PAIRS ? 2 : 1), sizeof(float)};
}

INLINE void *tile_at(const Tiles *tiles, i64 top_row) {
    return tiles->data + top_row * tiles->depth * tiles->item_bytes;
}

// Copies a row into its tile. The rows are interleaved, since they could otherwise all fall in one set of the cache.
static void place_row(i64 row, const Segment *segment, const Tiles *tiles, const float *x) {
    i64 top = row - row % tiles->height, rows = MIN(tiles->height, tiles->rows - top), inputs = segment->inputs;
    void *tile = tile_at(tiles, top);
    x += row * inputs;
    if (segment->format >= Q8_0) place_integers(segment->format, x, inputs, rows, (RoundedInputs *)tile + row - top);
    else place_floats(segment->format, x, inputs, tiles->depth, rows, (float *)tile + (row - top) * STRIP);
}

// Writes a tile's sums to `y`. The first span of inputs starts from the bias, and each later span adds to the result.
static void store_tile(const Segment *segment, floats sums[][2], i64 rows, i64 span, i64 first_output, float *y,
                       i64 row_stride) {
    // A fast path for the usual case.
    if (!segment->scales && !segment->bias && first_output + PANEL <= segment->outputs) {
        for (i64 row = 0; row < rows; row++) memcpy(y + row * row_stride + first_output, sums[row], sizeof sums[row]);
        return;
    }
    for (i64 half = 0, output = first_output; half < 2 && output < segment->outputs; half++, output += LANES)
        for (i64 row = 0, left = segment->outputs - output; row < rows; row++) {
            floats result = sums[row][half];
            float *out = y + row * row_stride + output;
            if (segment->scales) result *= load(segment->scales + span * segment->outputs + output, left, 0);
            if (span || segment->bias) result += load(span ? out : segment->bias + output, left, 0);
            store(out, left, result);
        }
}

static void multiply_panel(i64 task, const Segment *segment, const Tiles *tiles, float *y, i64 row_stride) {
    i64 format = segment->format, panels = CEIL_DIV(segment->outputs, PANEL), depth = tiles->depth;
    i64 first_row = task / panels * TILES_PER_SWEEP * tiles->height, first_output = task % panels * PANEL;
    i64 count = MIN(TILES_PER_SWEEP, CEIL_DIV(tiles->rows - first_row, tiles->height));
    i64 span = segment->scales ? segment->span : depth, pace = CEIL_DIV(segment->panel_bytes, depth * count);
    const char *panel = segment->panels + task % panels * segment->panel_bytes;
    for (i64 tile = 0, top = first_row; tile < count; tile++, top += tiles->height) {
        // With several tiles, each prefetches its share of the next panel, so that memory is never idle.
        const char *next = panel + (count == 1 ? PREFETCH_BYTES : segment->panel_bytes + tile * depth * pace);
        i64 rows = MIN(tiles->height, tiles->rows - top);
        for (i64 k = 0, index = 0; k < depth && k < segment->inputs; k += span, index++) {
            _Alignas(64) floats sums[MAX_TILE][2];
            const void *x = (float *)tile_at(tiles, top) + k * rows;
            const char *weights = panel + k * PANEL * BYTES(format);
            Prefetch ahead = {next + k * pace, pace};
            if (!try_amx_tile(format, rows, x, weights, depth, ahead, sums)) {
                if (format >= Q8_0) any_integer_tile(format, rows, x, weights, depth, ahead, sums);
                else any_float_tile(format, rows, x, weights, MIN(span, depth - k), ahead, sums);
            }
            store_tile(segment, sums, rows, index, first_output, y + top * row_stride, row_stride);
        }
    }
}

// Computes `rows` rows of `y`. `scratch` holds the tiles, and needs `rows` times the padded inputs, in floats.
void linear(const Linear *layer, const float *x, float *y, i64 rows, void *scratch) {
    for (i64 index = 0; index < layer->count && rows; index++) {
        const Segment *segment = layer->segments[index];
        Tiles tiles = plan_tiles(segment, rows, scratch);
        i64 sweeps = CEIL_DIV(rows, TILES_PER_SWEEP * tiles.height);
        FOR_TASKS(rows, place_row, segment, &tiles, x);
        FOR_TASKS(sweeps * CEIL_DIV(segment->outputs, PANEL), multiply_panel, segment, &tiles, y, layer->outputs);
        y += segment->outputs;
    }
}

INLINE void read_integer_row(const int format, const char *panel, i64 half, i64 lane, i64 inputs, float *out) {
    const Scheme scheme = SCHEMES[format];
    for (i64 first = 0; first < inputs; first += GROUP) {
        WeightGroup group = find_group(scheme, panel, first / GROUP);
        for (int step = 0; step < STEPS; step++) {
            Scales scales = unpack_scales(scheme, group, step * scheme.parts / STEPS, half);
            uint32_t codes = unpack_codes(scheme, group, step, half)[lane];
            for (i64 k = first + 4 * step; k < MIN(inputs, first + 4 * step + 4); k++, codes >>= 8)
                out[k] = scales.scale[lane] * ((int)(codes & 255) - scheme.zero) - scales.minimum[lane];
        }
    }
}

// Writes the weights of the output `ids[task]`. Embeddings are read in this way, so they are never held in float32.
void look_up(i64 task, const Linear *layer, const i64 *ids, float *out) {
    const Segment *const *segments = layer->segments;
    i64 output = ids[task], inputs = layer->inputs;
    while (output >= (*segments)->outputs) output -= (*segments++)->outputs;
    const Segment *segment = *segments;
    const char *panel = segment->panels + output / PANEL * segment->panel_bytes;
    i64 format = segment->format == BFLOAT16_PAIRS ? BFLOAT16 : segment->format;
    i64 half = output % PANEL / LANES, lane = output % LANES;
    out += task * inputs;
#define SCHEME(f) if (format == f) return read_integer_row(f, panel, half, lane, inputs, out);
    FOR_EVERY_SCHEME(SCHEME)
#undef SCHEME
    for (i64 k = 0; k < inputs; k++) {
        floats weights[2];
        load_weights(format, panel + (k - k % 2) * PANEL * BYTES(format), k % 2, weights);
        out[k] = weights[half][lane];
        if (segment->scales) out[k] *= segment->scales[k / segment->span * segment->outputs + output];
    }
}
