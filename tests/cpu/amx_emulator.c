// Emulates AMX on an AVX-512 processor: each AMX instruction raises SIGILL, and the handler decodes
// and executes it. Any operation that would fault on real hardware aborts the process.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define REQUIRE(condition) if (!(condition)) abort()

static __thread struct {
    struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } layout;
    union { uint16_t bf16[32]; float f32[16]; } tiles[8][16];
} amx;
long tile_matmul_count;  // read by emulated_amx.py

static const int REGISTERS[] = {
    REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
    REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
};

static float bf16_to_float(uint16_t bits) {
    union { uint32_t bits; float value; } x = {bits & 0x7F80 ? (uint32_t)bits << 16 : 0};
    return x.value;
}

static void load_tile_config(const uint8_t *source) {
    memset(&amx, 0, sizeof amx);
    if (!source[0]) return;
    memcpy(&amx.layout, source, 64);
    REQUIRE(amx.layout.palette == 1);
    for (int i = 0; i < 15; i++) REQUIRE(!amx.layout.reserved[i]);
    for (int i = 0; i < 16; i++) {
        int rows = amx.layout.rows[i], bytes = amx.layout.bytes[i];
        REQUIRE(rows <= (i < 8 ? 16 : 0) && bytes <= 64 && bytes % 4 == 0 && !rows == !bytes);
    }
}

static void multiply_tiles(int c, int a, int b) {
    uint8_t *rows = amx.layout.rows;
    uint16_t *bytes = amx.layout.bytes;
    REQUIRE(a != b && a != c && b != c);
    REQUIRE(rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b]);
    tile_matmul_count++;
    for (int m = 0; m < rows[c]; m++)
        for (int k = 0; k < rows[b]; k++)
            for (int n = 0; n < bytes[c] / 4; n++) {
                __auto_type left = &amx.tiles[a][m];
                __auto_type right = &amx.tiles[b][k];
                for (int i = 0; i < 2; i++)
                    amx.tiles[c][m].f32[n] += bf16_to_float(left->bf16[2 * k + i]) * bf16_to_float(right->bf16[2 * n + i]);
            }
}

static void emulate_instruction(int signal, siginfo_t *info, void *context) {
    greg_t *cpu = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (uint8_t *)cpu[REG_RIP], *next = code + 5;
    REQUIRE(code[0] == 0xC4 && (code[1] & 0x1F) == 2);  // three-byte VEX prefix, opcode map 0F38
    int mod = code[4] >> 6, tile = code[4] >> 3 & 7, rm = code[4] & 7;
    uint8_t *start = 0;
    long stride = 0;
    if (mod != 3) {
        int base = rm;
        if (rm == 4) {
            int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
            stride = index == 4 ? 0 : cpu[REGISTERS[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        REQUIRE(mod || base != 5);
        start = (uint8_t *)cpu[REGISTERS[base | (~code[1] >> 2 & 8)]];
        start += mod == 1 ? *(int8_t *)next : mod == 2 ? *(int32_t *)next : 0;
        next += mod * mod;
    }
    cpu[REG_RIP] = (greg_t)next;

    int opcode = code[3] << 4 | (code[2] & 3), rows = amx.layout.rows[tile];
    REQUIRE(opcode >> 4 == 0x49 || rows);
    switch (opcode) {
    case 0x490: load_tile_config(start + stride); break;
    case 0x491: memcpy(start + stride, &amx.layout, 64); break;
    case 0x4B3: while (rows--) memcpy(&amx.tiles[tile][rows], start + rows * stride, amx.layout.bytes[tile]); break;
    case 0x4B2: while (rows--) memcpy(start + rows * stride, &amx.tiles[tile][rows], amx.layout.bytes[tile]); break;
    case 0x5C2: multiply_tiles(tile, rm, ~code[2] >> 3 & 15); break;
    default: abort();
    }
}

void install_emulator(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate_instruction, .sa_flags = SA_SIGINFO}, 0);
}
