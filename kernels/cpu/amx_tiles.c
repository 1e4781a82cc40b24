// The matmul's tiles for Intel's AMX, which multiplies 16 rows at once. They read the same panels and inputs as the
// vector tiles.
//
// Integer sums are exact, so small row counts can use the vector tile and still get the same bits. AMX rounds bfloat16
// sums in its own way, so bfloat16 uses AMX at every row count.

#define AMX_TILE 16
#define FEWEST_AMX_ROWS (INTEGER_TILE + 1)  // this applies to integer tiles only

#if defined(__AMX_INT8__) && defined(__AMX_BF16__) && defined(__linux__) && defined(VNNI) && LANES == 16
#include <sys/syscall.h>
#include <unistd.h>

// Several parts are processed at once, so that unpacking, multiplying and scaling need not wait for each other.
#define PARTS_AT_ONCE 8
#define SYNC_MEMORY __asm__ volatile("" ::: "memory")  // gcc 12 does not know that tile instructions touch memory

static int has_amx;

// Linux lets a process use the tile registers only after it has asked for them.
__attribute__((constructor)) static void ask_for_amx(void) {
    const int request_permission = 0x1023, tile_data = 18;
    has_amx = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

// Registers 0 and 1 hold the sums for the panel's two halves, register 2 the inputs, and registers 3 and 4 the weights
// of the two halves. One product covers `depth` bytes of each row of inputs.
static void configure_registers(int rows, int depth) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, {0}, {64, 64, depth, 64, 64}, {rows, rows, rows, depth / 4, depth / 4}};
    __asm__ volatile("" : : "r"(&config) : "memory");
    _tile_loadconfig(&config);
    SYNC_MEMORY;
}

// Multiplies one tile of bfloat16 pairs. `x` is [strips, rows, STRIP], and `pairs` must be a multiple of STRIP.
static void amx_pair_tile(i64 rows, const float *x, const char *panel, i64 pairs, Prefetch ahead, floats out[][2]) {
    const i64 weight_row = 2 * sizeof(floats);
    configure_registers(rows, 4 * STRIP);
    _tile_zero(0);
    _tile_zero(1);
    for (i64 k = 0; k < pairs; k += STRIP) {
        prefetch_group((Prefetch){ahead.from, STRIP * ahead.pace}, k / STRIP);
        _tile_loadd(2, x + k * rows, 4 * STRIP);
        _tile_loadd(3, panel + k * weight_row, weight_row);
        _tile_loadd(4, panel + k * weight_row + sizeof(floats), weight_row);
        _tile_dpbf16ps(0, 2, 3);
        _tile_dpbf16ps(1, 2, 4);
    }
    _tile_stored(0, &out[0][0], sizeof out[0]);
    _tile_stored(1, &out[0][1], sizeof out[0]);
    SYNC_MEMORY;
}

// Computes the same as integer_tile, but with the byte products on AMX.
INLINE void amx_integer_tile(const int format, i64 rows, const RoundedInputs *x, const char *panel, i64 groups,
                             Prefetch ahead, floats out[][2]) {
    const Scheme scheme = SCHEMES[format];
    const int steps = STEPS / scheme.parts, groups_at_once = PARTS_AT_ONCE / scheme.parts;
    _Alignas(64) words codes[PARTS_AT_ONCE * STEPS][2];
    _Alignas(64) ints products[PARTS_AT_ONCE][AMX_TILE][2];
    configure_registers(rows, 4 * steps);
    memset(out, 0, rows * sizeof out[0]);
    for (i64 first = 0; first < groups; first += groups_at_once, x += groups_at_once * rows) {
        i64 count = MIN(groups_at_once, groups - first);
        for (i64 index = 0; index < count; index++) {
            WeightGroup group = find_group(scheme, panel, first + index);
            prefetch_group(ahead, first + index);
            UNROLL for (int step = 0; step < STEPS; step++)
                UNROLL for (int half = 0; half < 2; half++)
                    codes[index * STEPS + step][half] = unpack_codes(scheme, group, step, half);
        }
        SYNC_MEMORY;
        for (i64 at = 0; at < count * scheme.parts; at++) {
            _tile_zero(0);
            _tile_zero(1);
            _tile_loadd(2, x[at / scheme.parts * rows].codes + at % scheme.parts * 4 * steps, sizeof *x);
            _tile_loadd(3, &codes[at * steps][0], sizeof codes[0]);
            _tile_loadd(4, &codes[at * steps][1], sizeof codes[0]);
            _tile_dpbsud(0, 2, 3);
            _tile_dpbsud(1, 2, 4);
            _tile_stored(0, &products[at][0][0], sizeof products[0][0]);
            _tile_stored(1, &products[at][0][1], sizeof products[0][0]);
        }
        SYNC_MEMORY;
        for (i64 at = 0; at < count * scheme.parts; at++) {
            i64 index = at / scheme.parts, part = at % scheme.parts;
            WeightGroup group = find_group(scheme, panel, first + index);
            Scales scales[2] = {unpack_scales(scheme, group, part, 0), unpack_scales(scheme, group, part, 1)};
            for (i64 row = 0; row < rows; row++)
                UNROLL for (int half = 0; half < 2; half++) {
                    const RoundedInputs *inputs = x + index * rows + row;
                    ints whole = products[at][row][half] + inputs->zero_terms[part];
                    out[row][half] = add_part(scheme, out[row][half], whole, scales[half], inputs);
                }
        }
    }
}

// Runs the tile on AMX if it can, and returns whether it did. `depth` counts groups, or pairs of bfloat16s.
static int try_amx_tile(i64 format, i64 rows, const void *x, const char *panel, i64 depth, Prefetch ahead,
                        floats out[][2]) {
    if (!has_amx || format < BFLOAT16_PAIRS || (format >= Q8_0 && rows < FEWEST_AMX_ROWS)) return 0;
    if (format == BFLOAT16_PAIRS) amx_pair_tile(rows, x, panel, depth, ahead, out);
#define SCHEME(f) if (format == f) amx_integer_tile(f, rows, x, panel, depth, ahead, out);
    FOR_EVERY_SCHEME(SCHEME)
#undef SCHEME
    return 1;
}
#else
static const int has_amx = 0;

static int try_amx_tile(i64 format, i64 rows, const void *x, const char *panel, i64 depth, Prefetch ahead,
                        floats out[][2]) {
    return 0;
}
#endif

i64 uses_amx(void) { return has_amx; }
