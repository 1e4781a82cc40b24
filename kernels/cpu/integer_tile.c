// A tile of the matmul in integers, for every scheme of base/models/weights.py.
//
// A weight is scale * (code - zero) - minimum. Inputs are rounded to 8 bits in groups of 32, each row on its own. The
// sum within a group is exact, and the groups are scaled and added in order, so a result depends on no other row.
//
// A panel is a sequence of blocks, each with one or eight groups. panels.py packs a block in this order:
//
//     scales               PANEL float16s
//     scales of minimums   PANEL float16s, if the scheme has minimums
//     factors              for each group, if the block has eight: small integers that multiply those scales
//     codes                for each group, `2 * bits` vectors
//
// Each lane of a vector of codes belongs to one output, and the lane's four bytes belong to four neighbouring inputs,
// so a group takes 8 steps. With fewer than 8 bits, the first 8 vectors hold the low four bits for both halves of the
// panel. Each of the remaining vectors holds the higher bits for several steps.

#define GROUP 32
#define STEPS (GROUP / 4)
#define INTEGER_TILE (LANES == 16 ? 8 : 4)  // the most rows in a tile

typedef struct {
    int bits, zero;
    int groups;        // groups per block
    int parts;         // parts per group, each with a scale of its own
    int has_minimums;
    int factor_bytes;  // bytes of factors per group of a panel
} Scheme;

static const Scheme SCHEMES[] = {
    [Q8_0] = {.bits = 8, .zero = 128, .groups = 1, .parts = 1},
    [Q4_0] = {.bits = 4, .zero = 8, .groups = 1, .parts = 1},
    [Q5_0] = {.bits = 5, .zero = 16, .groups = 1, .parts = 1},
    [Q4_K] = {.bits = 4, .groups = 8, .parts = 1, .has_minimums = 1, .factor_bytes = 3 * LANES},
    [Q5_K] = {.bits = 5, .groups = 8, .parts = 1, .has_minimums = 1, .factor_bytes = 3 * LANES},
    [Q6_K] = {.bits = 6, .zero = 32, .groups = 8, .parts = 2, .factor_bytes = 2 * PANEL},
};

INLINE Codes codes_of(const Scheme scheme) { return (Codes){scheme.bits, scheme.zero}; }

// One group of one row's inputs after rounding, where input = scale * code.
typedef struct {
    int8_t codes[GROUP];
    float scale;
    float total;            // the sum of the inputs, which a minimum multiplies
    int32_t zero_terms[2];  // the zero_point_term of each part
} RoundedInputs;

// Rounds a row of inputs into its place in a tile, [groups, rows].
static void place_integers(i64 format, const float *x, i64 inputs, i64 rows, RoundedInputs *place) {
    const Scheme scheme = SCHEMES[format];
    for (i64 first = 0; first < inputs; first += GROUP, place += rows) {
        floats values[GROUP / LANES], largest = splat(0x1p-100f), nan_if_broken = {0};
        UNROLL for (int at = 0; at < GROUP / LANES; at++) {
            values[at] = load(x + first + at * LANES, MAX(inputs - first - at * LANES, 0), 0);
            floats size = (floats)((words)values[at] & 0x7fffffff);
            largest = where(size > largest, size, largest);
            nan_if_broken += values[at] * 0;  // Integers cannot carry NaN or infinity, but these must reach the result.
        }
        float top = max_of(largest), inverse = 127 / top;
        floats halves[2] = {0};
        UNROLL for (int at = 0; at < GROUP / LANES; at++) {
            floats codes = nearest_integer(values[at] * inverse);
            store_int8(place->codes + at * LANES, __builtin_convertvector(codes, ints));
            halves[scheme.parts == 2 && at * LANES >= GROUP / 2] += codes;
        }
        float sum = sum_of(halves[0] + nan_if_broken);
        int is_finite = sum == sum;
        place->scale = is_finite ? top / 127 : NAN;
        place->total = place->scale * sum;
        for (int part = 0; part < scheme.parts; part++)
            place->zero_terms[part] = is_finite ? zero_point_term(codes_of(scheme), halves[part]) : 0;
    }
}

// The addresses of the weights of one group of a panel.
typedef struct {
    const char *scales, *factors;
    const words *codes;
} WeightGroup;

INLINE WeightGroup find_group(const Scheme scheme, const char *panel, uint64_t group) {
    i64 scale_bytes = 2 * PANEL * (1 + scheme.has_minimums), code_bytes = PANEL * GROUP * scheme.bits / 8;
    i64 block_bytes = scale_bytes + scheme.groups * (scheme.factor_bytes + code_bytes);
    const char *block = panel + group / scheme.groups * block_bytes;
    const char *factors = block + scale_bytes, *codes = factors + scheme.groups * scheme.factor_bytes;
    group %= scheme.groups;
    return (WeightGroup){block, factors + group * scheme.factor_bytes, (const words *)(codes + group * code_bytes)};
}

// Returns the codes of one step, for one half of the panel.
INLINE words unpack_codes(const Scheme scheme, WeightGroup group, int step, int half) {
    if (scheme.bits == 8) return group.codes[2 * step + half] ^ flipped_bits;
    words low = group.codes[step] >> 4 * half & 0x0f0f0f0f;
    if (scheme.bits == 4) return low;
    int high_bits = scheme.bits - 4, first_bit = step * high_bits % 8;
    words high = group.codes[STEPS + step * high_bits / 8 * 2 + half];
    high = first_bit <= 4 ? high << (4 - first_bit) : high >> (first_bit - 4);
    return low | (high & (high_bits == 1 ? 0x10101010 : 0x30303030));
}

// In a scheme with minimums, a group has four vectors of 6-bit factors: two for the scales of the panel's halves, and
// two for their minimums. They are stored as three vectors of bytes, whose top two bits together hold the fourth.
INLINE floats six_bit_factors(WeightGroup group, int which) {
    ints bytes[3];
    UNROLL for (int at = 0; at < 3; at++) bytes[at] = load_uint8(group.factors + at * LANES);
    ints fourth = bytes[0] >> 6 | (bytes[1] >> 4 & 0x0c) | (bytes[2] >> 2 & 0x30);
    if (which == 3) return __builtin_convertvector(fourth, floats);
    return __builtin_convertvector(bytes[which] & 63, floats);
}

typedef struct {
    floats scale, minimum;
} Scales;

INLINE Scales unpack_scales(const Scheme scheme, WeightGroup group, int part, int half) {
    floats scale = load_float16(group.scales + 2 * half * LANES);
    if (scheme.has_minimums) {
        floats scale_of_minimums = load_float16(group.scales + 2 * (PANEL + half * LANES));
        return (Scales){scale * six_bit_factors(group, half), scale_of_minimums * six_bit_factors(group, 2 + half)};
    }
    if (scheme.factor_bytes) scale *= load_int8(group.factors + part * PANEL + half * LANES);
    return (Scales){scale};
}

// Adds one part of a group to a row's sums. `whole` is the exact sum of (code - zero) * the input's code.
INLINE floats add_part(const Scheme scheme, floats sums, ints whole, Scales weights, const RoundedInputs *x) {
    sums = multiply_add(__builtin_convertvector(whole, floats) * weights.scale, splat(x->scale), sums);
    return scheme.has_minimums ? multiply_add(-weights.minimum, splat(x->total), sums) : sums;
}

INLINE void prefetch_group(Prefetch ahead, i64 group) {
    for (i64 line = 0; line < ahead.pace; line += 64) __builtin_prefetch(ahead.from + group * ahead.pace + line);
}

// Multiplies one tile of inputs, `x` [groups, rows], by one panel.
INLINE void integer_tile(const int format, const int rows, const RoundedInputs *x, const char *panel, i64 groups,
                         Prefetch ahead, floats out[][2]) {
    const Scheme scheme = SCHEMES[format];
    const int steps = STEPS / scheme.parts;
    floats sums[INTEGER_TILE][2] = {0};
    for (i64 index = 0; index < groups; index++, x += rows) {
        WeightGroup group = find_group(scheme, panel, index);
        prefetch_group(ahead, index);
        UNROLL for (int part = 0; part < scheme.parts; part++) {
            ints products[INTEGER_TILE][2] = {0};
            UNROLL for (int step = part * steps; step < (part + 1) * steps; step++) {
                words codes[2] = {unpack_codes(scheme, group, step, 0), unpack_codes(scheme, group, step, 1)};
                UNROLL for (int row = 0; row < rows; row++) {
                    ints inputs = (ints)splat_word(x[row].codes + 4 * step);
                    products[row][0] = add_byte_products(codes_of(scheme), products[row][0], codes[0], inputs);
                    products[row][1] = add_byte_products(codes_of(scheme), products[row][1], codes[1], inputs);
                }
            }
            Scales scales[2] = {unpack_scales(scheme, group, part, 0), unpack_scales(scheme, group, part, 1)};
            UNROLL for (int row = 0; row < rows; row++)
                UNROLL for (int half = 0; half < 2; half++) {
                    ints whole = finish_byte_products(codes_of(scheme), products[row][half], x[row].zero_terms[part]);
                    sums[row][half] = add_part(scheme, sums[row][half], whole, scales[half], x + row);
                }
        }
    }
    UNROLL for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

#define FOR_EVERY_SCHEME(action) action(Q8_0) action(Q4_0) action(Q5_0) action(Q4_K) action(Q5_K) action(Q6_K)

static void any_integer_tile(i64 format, i64 rows, const RoundedInputs *x, const char *panel, i64 groups,
                             Prefetch ahead, floats out[][2]) {
#define SCHEME(f) if (format == f) { WITH_ANY_ROWS(INTEGER_TILE, integer_tile, f, x, panel, groups, ahead, out) }
    FOR_EVERY_SCHEME(SCHEME)
#undef SCHEME
}
