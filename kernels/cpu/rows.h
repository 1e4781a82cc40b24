// This mirrors `Rows` in kernels/rows.py.
typedef struct {
    const i64 *tables, *prefix, *positions, *slots;
    const i64 *starts;     // this is null in a tree
    const i64 *ancestors;  // this is null in a prefill
    i64 count, requests, pages, page_size, line;
} Rows;

typedef struct {
    i64 num_q_heads, num_kv_heads, size;
} Heads;

INLINE i64 slot_of(const i64 *table, uint32_t entry, uint32_t page_size) {
    return table[entry / page_size] * page_size + entry % page_size;
}

static i64 request_of(const Rows *rows, i64 row) {
    if (!rows->starts) return row / (rows->count / rows->requests);
    i64 request = 0;
    while (rows->starts[request + 1] <= row) request++;
    return request;
}

INLINE i64 end_of_request(const Rows *rows, i64 request) {
    return rows->starts ? rows->starts[request + 1] : (request + 1) * (rows->count / rows->requests);
}
