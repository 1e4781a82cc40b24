// One vector type for AVX-512, AVX2 and all other CPUs. Only this file, products.h and amx_tiles.c depend on the
// instruction set.
//
// The compiler may neither fuse nor reorder arithmetic (-ffp-contract=off), so a result has the bits that the source
// spells out, wherever a function is inlined.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define LANES 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#define X86(name) _mm512_##name
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#define X86(name) _mm256_##name
#else
#define LANES 4
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE floats splat(float value) { return value - (floats){0}; }

// Copies the four bytes at `at` into every lane, whatever their type.
INLINE words splat_word(const void *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word | (words){0};
}

INLINE ints lane_numbers(void) { return (ints){EVEN_LANES} >> 1; }

INLINE floats where(ints condition, floats a, floats b) {
    return (floats)((condition & (ints)a) | (~condition & (ints)b));
}

// Writes the low half of each word.
INLINE void store_halves(void *at, words values) {
    shorts halves = __builtin_convertvector(values, shorts);
    memcpy(at, &halves, sizeof halves);
}

#ifdef X86
#include <immintrin.h>

INLINE floats multiply_add(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }

INLINE floats load_float16(const void *at) {
    long long __attribute__((vector_size(2 * LANES))) halves;
    memcpy(&halves, at, sizeof halves);
    return X86(cvtph_ps)(halves);
}

INLINE void store_float16(void *at, floats values) {
    long long __attribute__((vector_size(2 * LANES))) halves = X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
    memcpy(at, &halves, sizeof halves);
}

INLINE __m128i load_lane_bytes(const void *at) { return LANES == 16 ? _mm_loadu_si128(at) : _mm_loadl_epi64(at); }

INLINE floats load_int8(const void *at) { return X86(cvtepi32_ps)(X86(cvtepi8_epi32)(load_lane_bytes(at))); }

INLINE ints load_uint8(const void *at) { return (ints)X86(cvtepu8_epi32)(load_lane_bytes(at)); }

INLINE void store_int8(void *at, ints values) {
#if LANES == 16
    _mm_storeu_si128(at, _mm512_cvtepi32_epi8((__m512i)values));
#else
    __m128i low = _mm256_castsi256_si128((__m256i)values), high = _mm256_extracti128_si256((__m256i)values, 1);
    __m128i halves = _mm_packs_epi32(low, high);
    _mm_storel_epi64(at, _mm_packs_epi16(halves, halves));
#endif
}

INLINE shorts load_bytes(const void *at) {
#if LANES == 16
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(at));
#else
    return (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(at));
#endif
}
#else
#ifdef __aarch64__
#include <arm_neon.h>
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
#else
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
#endif

// Converts float16s by moving the exponent and the mantissa into place, and then correcting the exponent's bias.
INLINE floats load_float16(const void *at) {
    int16_t half[LANES];
    memcpy(half, at, sizeof half);
    words moved = (words){half[0], half[1], half[2], half[3]} << 13 & 0x8fffe000;
    return where((moved & 0x0f800000) == 0x0f800000, (floats)(moved | 0x7f800000), (floats)moved * 0x1p112f);
}

// Rounds to the nearest float16. Values must be NaN or within its range. Adding 0.5 rounds a subnormal one into place.
INLINE void store_float16(void *at, floats values) {
    words size = (words)values & 0x7fffffff, sign = (words)values >> 16 & 0x8000;
    words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    words subnormal = (words)((floats)size + 0.5f) - (words)splat(0.5f);
    words finite = (words)where((floats)size < 0x1p-14f, (floats)subnormal, (floats)normal);
    store_halves(at, sign | finite | ((words)(values != values) & 0x7e00));
}

INLINE ints load_uint8(const void *at) {
    const uint8_t *byte = at;
    return (ints){byte[0], byte[1], byte[2], byte[3]};
}

INLINE void store_int8(void *at, ints values) {
    for (int lane = 0; lane < LANES; lane++) ((int8_t *)at)[lane] = values[lane];
}

INLINE floats load_int8(const void *at) {
    const int8_t *byte = at;
    return __builtin_convertvector((ints){byte[0], byte[1], byte[2], byte[3]}, floats);
}

INLINE shorts load_bytes(const void *at) {
    const int8_t *byte = at;
    return (shorts){byte[0], byte[1], byte[2], byte[3]};
}
#endif

// Keeps the compiler from loading a vector again for each of its uses.
INLINE floats in_register(floats values) {
#ifdef X86
    __asm__("" : "+v"(values));
#endif
    return values;
}

INLINE floats load_bfloat16(const void *at) {
    shorts halves;
    memcpy(&halves, at, sizeof halves);
    return (floats)(__builtin_convertvector(halves, words) << 16);
}

// Rounds to the nearest bfloat16, with ties to even.
INLINE void store_bfloat16(void *at, floats values) {
    words rounded = (words)values + 0x7fff + ((words)values >> 16 & 1);
    store_halves(at, (words)where(values == values, (floats)rounded, splat(NAN)) >> 16);
}

// Rounds values whose magnitude is below 2^22. Adding the constant leaves no bits for a fraction.
INLINE floats nearest_integer(floats values) { return values + 0x1.8p23f - 0x1.8p23f; }

// Loads each float8_e4m3fn divided by 256, which is what its bits mean in the same fields of a float16.
INLINE floats load_float8(const void *at) {
    shorts halves = load_bytes(at) << 7 & 0xbf80;
    return load_float16(&halves);
}

// Loads LANES values, or the `left` that remain of a row, followed by `filler`.
INLINE floats load(const float *at, i64 left, float filler) {
    if (left >= LANES) return *(const floats *)at;
    floats part = splat(filler);
    memcpy(&part, at, sizeof(float) * left);
    return part;
}

INLINE void store(float *at, i64 left, floats values) {
    if (left >= LANES) *(floats *)at = values;
    else if (left > 0) memcpy(at, &values, sizeof(float) * left);
}

#ifdef __clang__
#define PICK(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define PICK(a, b, lanes) __builtin_shuffle(a, b, (ints){lanes})
#endif

#if LANES == 8
// AVX2 is slow to move values between the halves of a vector, so these do that once. The sums keep their order.
INLINE floats add_pairs_within_halves(floats a, floats b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}

// Returns (a0 + a1, a2 + a3, ..., b0 + b1, b2 + b3, ...)
INLINE floats add_pairs(floats a, floats b) {
    return (floats)_mm256_permute4x64_pd((__m256d)add_pairs_within_halves(a, b), 0xd8);
}

INLINE float sum_of(floats values) {
    values = add_pairs_within_halves(values, values);
    values = add_pairs_within_halves(values, values);
    return values[0] + values[4];
}

INLINE float max_of(floats values) {
    values = _mm256_max_ps(_mm256_permute_ps(values, 0x88), _mm256_permute_ps(values, 0xdd));
    values = _mm256_max_ps(values, _mm256_permute_ps(values, 0x01));
    return MAX(values[0], values[4]);
}
#else
// Returns (a0 + a1, a2 + a3, ..., b0 + b1, b2 + b3, ...)
INLINE floats add_pairs(floats a, floats b) { return PICK(a, b, EVEN_LANES) + PICK(a, b, ODD_LANES); }

INLINE float sum_of(floats values) {
    UNROLL for (int left = LANES; left > 1; left /= 2) values = add_pairs(values, values);
    return values[0];
}

INLINE float max_of(floats values) {
    UNROLL for (int left = LANES; left > 1; left /= 2) {
        floats even = PICK(values, values, EVEN_LANES), odd = PICK(values, values, ODD_LANES);
        values = where(even > odd, even, odd);
    }
    return values[0];
}
#endif

// Computes e^x = 2^n * e^r, where n = round(x / ln 2) and e^r is a Taylor series. It underflows to 0, and keeps NaN.
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the mantissa's low bits
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    const float series[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    x = where(x > 88.f, splat(88.f), x);
    floats rounded = multiply_add(x, splat(M_LOG2E), splat(rounder)), n = rounded - rounder;
    floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    floats sum = splat(1.f / 5040);
    UNROLL for (int term = 0; term < 7; term++) sum = multiply_add(sum, r, splat(series[term]));
    floats two_to_n = (floats)(((words)rounded + 127) << 23);
    return where(x < -87.f, splat(0), sum * two_to_n);
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-x)); }

INLINE floats silu(floats x) { return x / (1 + exponential(-x)); }

// Near 0, the usual formula loses precision to cancellation, so a Taylor series is used there.
INLINE floats hyperbolic_tangent(floats x) {
    floats square = x * x;
    floats series = 1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
    return where(square < 0.0625f, x * series, 1 - 2 / (exponential(2 * x) + 1));
}

const i64 vector_lanes = LANES;
