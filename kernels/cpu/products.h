// Dot products within each lane of a vector, of either four bytes or two bfloat16s.
//
// Byte products multiply unsigned weight codes by signed inputs from -127 to 127. A sum starts at zero, and takes one
// call of add_byte_products per step of a group (or of half a group, with 6 bits). finish_byte_products then adds the
// result of zero_point_term. The versions for all instruction sets are exact, so they all give the same result.

typedef struct {
    int bits, zero;  // a code stands for code - zero
} Codes;

#if defined(__AVX512VNNI__) && defined(__AVX512VL__) && defined(X86)
#define VNNI "vpdpbusd"
#elif defined(__AVXVNNI__) && LANES == 8
#define VNNI "%{vex%} vpdpbusd"
#endif

#if defined(VNNI) || !defined(X86)
const uint32_t flipped_bits = 0;  // the bits that are flipped when 8-bit codes are stored

// Returns the term that subtracts the codes' zero point from a sum. `inputs` is that sum's inputs, added lane by lane.
INLINE int32_t zero_point_term(Codes kind, floats inputs) { return -kind.zero * sum_of(inputs); }

INLINE ints finish_byte_products(const Codes kind, ints sums, int32_t term) { return sums + (kind.zero ? term : 0); }
#endif

#if defined(VNNI)
// This uses assembly, because with the intrinsic gcc 12 copies the sums from register to register.
INLINE ints add_byte_products(const Codes kind, ints sums, words codes, ints inputs) {
    __asm__ volatile(VNNI " %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
    return sums;
}

#elif defined(X86)
typedef long long Register __attribute__((vector_size(4 * LANES)));

const uint32_t flipped_bits = 0x80808080;  // stored flipped, so that this cancels the flip in add_byte_products

INLINE ints add_neighbouring_halves(Register halves) { return (ints)X86(madd_epi16)(halves, X86(set1_epi16)(1)); }

// maddubs adds two products in each 16-bit half of a lane, and it is quickest to keep adding in those halves. A half
// may wrap around on the way, as long as it fits once the zero point is subtracted. 16 products of 16 * 127 just fit.
INLINE int sums_in_halves(Codes kind) { return kind.bits == 4 || (kind.bits < 8 && kind.zero); }

// Returns one term per half. The lower half covers the first two of every four inputs.
INLINE int32_t zero_point_term(Codes kind, floats inputs) {
    if (!kind.zero || !sums_in_halves(kind)) return 0;
    ints is_upper = (lane_numbers() & 2) != 0;
    int32_t lower = sum_of(where(is_upper, splat(0), inputs)), upper = sum_of(where(is_upper, inputs, splat(0)));
    return (uint16_t)(-kind.zero * lower) | (uint32_t)(-kind.zero * upper) << 16;
}

// With 8-bit codes, not even two products fit in a half. So their zero point of 128 is subtracted first, and the sign
// of the result is moved to the inputs.
INLINE ints add_byte_products(const Codes kind, ints sums, words codes, ints inputs) {
    if (kind.bits == 8) {
        Register centred = (Register)(codes ^ 0x80808080);
#if LANES == 8
        inputs = (ints)_mm256_sign_epi8((Register)inputs, centred);
#else
        __mmask64 is_negative = _mm512_movepi8_mask(centred);
        inputs = (ints)_mm512_mask_sub_epi8((Register)inputs, is_negative, (Register){0}, (Register)inputs);
#endif
        codes = (words)X86(abs_epi8)(centred);
    }
    Register halves = X86(maddubs_epi16)((Register)codes, (Register)inputs);
    if (sums_in_halves(kind)) sums = (ints)X86(add_epi16)((Register)sums, halves);
    else sums += add_neighbouring_halves(halves);
    __asm__ volatile("" : "+v"(sums));  // otherwise gcc would delay the additions and run out of registers
    return sums;
}

INLINE ints finish_byte_products(const Codes kind, ints sums, int32_t term) {
    if (!sums_in_halves(kind)) return sums;
    if (kind.zero) sums = (ints)X86(add_epi16)((Register)sums, X86(set1_epi32)(term));
    return add_neighbouring_halves((Register)sums);
}

#else
typedef int16_t half_words __attribute__((vector_size(4 * LANES)));

// One product fits in 16 bits, so the even bytes and the odd bytes each take one multiplication.
INLINE ints add_byte_products(const Codes kind, ints sums, words codes, ints inputs) {
    half_words even = (half_words)(codes & 0x00ff00ff) * ((half_words)((words)inputs << 8) >> 8);
    half_words odd = (half_words)(codes >> 8 & 0x00ff00ff) * ((half_words)inputs >> 8);
    ints low_halves = ((ints)((words)even << 16) >> 16) + ((ints)((words)odd << 16) >> 16);
    return sums + low_halves + ((ints)even >> 16) + ((ints)odd >> 16);
}
#endif

// `a` and `b` hold two bfloat16s in each lane. Both products are added to that lane of `sums`.
INLINE floats add_pair_products(floats a, floats b, floats sums) {
#if defined(__AVX512BF16__) && LANES == 16
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    sums = multiply_add((floats)((words)a << 16), (floats)((words)b << 16), sums);
    return multiply_add((floats)((words)a & 0xffff0000), (floats)((words)b & 0xffff0000), sums);
#endif
}
