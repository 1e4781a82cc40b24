// Reading and writing the KV cache, which holds FLOAT32, BFLOAT16 or FLOAT16.
//
// Attention always reads keys and values back from the cache. A token therefore sees its own keys and values, and those
// of its ancestors, after rounding, just as a later round would.

#define LARGEST_FLOAT16 65504.f

typedef struct {
    char *data;
    i64 format;
} Cache;

INLINE char *cache_at(Cache cache, i64 element) { return cache.data + element * BYTES(cache.format); }

INLINE floats load_cached(const int format, const char *at) {
    if (format == FLOAT32) return *(const floats *)at;
    return format == FLOAT16 ? load_float16(at) : load_bfloat16(at);
}

// Converts `count` values to float32, and pads them with zeros to a whole vector.
INLINE void read_cache(const int format, const char *from, i64 count, floats *to) {
    for (; count >= LANES; count -= LANES, from += LANES * BYTES(format)) *to++ = load_cached(format, from);
    if (count) {
        char rest[sizeof(floats)] = {0};
        *to = load_cached(format, memcpy(rest, from, count * BYTES(format)));
    }
}

// Converts and writes `count` values. They are clamped to float16's range, since infinity would make the scores NaN.
void write_cache(i64 format, const float *from, i64 count, char *to) {
    if (format == FLOAT32) return (void)memcpy(to, from, count * sizeof(float));
    for (i64 at = 0; at < count; at += LANES) {
        floats values = load(from + at, count - at, 0), largest = splat(LARGEST_FLOAT16);
        char rounded[2 * LANES];
        if (format == BFLOAT16) store_bfloat16(rounded, values);
        else store_float16(rounded, where(values > largest, largest, where(values < -largest, -largest, values)));
        if (count - at >= LANES) memcpy(to + 2 * at, rounded, sizeof rounded);
        else memcpy(to + 2 * at, rounded, 2 * (count - at));
    }
}

// Moves the slots of one layer per task. Each request's slots are copied in order, so they may overlap.
void move_slots(i64 layer, char *caches, i64 num_slots, i64 slot_bytes, const i64 *sources, const i64 *destinations,
                const i64 *counts, i64 requests, i64 columns) {
    char *cache = caches + layer * num_slots * slot_bytes;
    for (i64 request = 0; request < requests; request++)
        for (i64 at = request * columns; at < request * columns + counts[request]; at++)
            if (sources[at] != destinations[at])
                memcpy(cache + destinations[at] * slot_bytes, cache + sources[at] * slot_bytes, slot_bytes);
}
