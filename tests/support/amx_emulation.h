// The AMX instructions that the kernels use, in plain C, so that amx_tiles.c can be tested on any CPU with AVX-512.
// Pass it to the compiler with -include. It aborts where the hardware would fault on the registers' shapes.
#define _GNU_SOURCE
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Thread_local struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} shapes;

static _Thread_local union {
    int8_t signed_bytes[64];
    uint8_t bytes[64];
    uint16_t halves[32];
    int32_t ints[16];
    float floats[16];
} registers[8][16];

static void load_shapes(const void *config) {
    memcpy(&shapes, config, sizeof shapes);
    memset(registers, 0, sizeof registers);
    for (int at = 0; at < 16; at++) {
        int rows = shapes.rows[at], bytes = shapes.row_bytes[at];
        if (shapes.palette != 1 || rows > 16 || bytes > 64 || !rows != !bytes || (at >= 8 && rows)) abort();
    }
}

static void move_rows(int tile, char *memory, long stride, int stores) {
    if (!shapes.rows[tile]) abort();
    for (int row = 0; row < shapes.rows[tile]; row++, memory += stride)
        if (stores) memcpy(memory, &registers[tile][row], shapes.row_bytes[tile]);
        else memcpy(&registers[tile][row], memory, shapes.row_bytes[tile]);
}

static float from_bfloat16(uint32_t half) {
    union { uint32_t bits; float value; } converted = {half << 16};
    return converted.value;
}

static void multiply_registers(int sums, int a, int b, int in_bfloat16) {
    if (shapes.rows[sums] != shapes.rows[a] || shapes.row_bytes[sums] != shapes.row_bytes[b]) abort();
    if (shapes.row_bytes[a] != 4 * shapes.rows[b]) abort();
    for (int m = 0; m < shapes.rows[sums]; m++)
        for (int k = 0; k < shapes.rows[b]; k++)
            for (int n = 0; n < shapes.row_bytes[sums] / 4; n++)
                for (int i = 0; i < (in_bfloat16 ? 2 : 4); i++)
                    if (in_bfloat16)
                        registers[sums][m].floats[n] += from_bfloat16(registers[a][m].halves[2 * k + i]) *
                                                        from_bfloat16(registers[b][k].halves[2 * n + i]);
                    else
                        registers[sums][m].ints[n] +=
                            registers[a][m].signed_bytes[4 * k + i] * registers[b][k].bytes[4 * n + i];
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig(config) load_shapes(config)
#define _tile_zero(tile) memset(registers[tile], 0, sizeof registers[tile])
#define _tile_loadd(tile, memory, stride) move_rows(tile, (char *)(memory), stride, 0)
#define _tile_stored(tile, memory, stride) move_rows(tile, (char *)(memory), stride, 1)
#define _tile_dpbsud(sums, a, b) multiply_registers(sums, a, b, 0)
#define _tile_dpbf16ps(sums, a, b) multiply_registers(sums, a, b, 1)
#define syscall(...) 0
#ifndef __AMX_INT8__
#define __AMX_INT8__ 1
#define __AMX_BF16__ 1
#endif
