// The inner loop of `tiles_quantised.cu` on RDNA's matrix instructions.
//
// A lane decodes two rows of weights, 16 apart, and holds their results for eight of every 16 tokens.
#pragma once
#include "wmma.cuh"

constexpr int HALF_WORDS = 4 / ROW_SHARERS;

typedef float Sums[TOKENS / 16][2][8];  // tile of tokens, row, token

DEVICE u32 first_own_row(u32 lane) { return lane % 16; }

// One group of 32 values of a row, decoded.
struct Weights {
    u32 words[2][HALF_WORDS];
    float scales[2], offsets[2];

    template <class G> DEVICE void decode(const G& block, int s) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
#pragma unroll
            for (int i = 0; i < HALF_WORDS; i++) words[h][i] = block.word(s, h, operand_word(i));
            scales[h] = block.scale(s, h);
            if constexpr (G::OFFSET) offsets[h] = block.offset(s, h);
        }
    }

    DEVICE void add_to(float (&sums)[8], const u32 (&x)[2][HALF_WORDS], const GroupScale (&x_scales)[8]) const {
        float group[8] = {};
#pragma unroll
        for (int h = 0; h < (F::SPLIT ? 2 : 1); h++) {
            int dots[8] = {};
            rdna::wmma_i8(dots, x[h], words[h]);
            if (!F::SPLIT) rdna::wmma_i8(dots, x[1], words[1]);
#pragma unroll
            for (int i = 0; i < 8; i++) group[i] = fmaf((float)dots[i], scales[h], group[i]);
            if (F::OFFSET && F::SPLIT) {
                u32 ones[HALF_WORDS];
#pragma unroll
                for (u32& word : ones) word = EACH_BYTE;
                int totals[8] = {};
                rdna::wmma_i8(totals, x[h], ones);
#pragma unroll
                for (int i = 0; i < 8; i++) group[i] = fmaf((float)totals[i], offsets[h], group[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            sums[i] = fmaf(group[i], x_scales[i].step, sums[i]);
            if (F::OFFSET && !F::SPLIT) sums[i] = fmaf(offsets[0], x_scales[i].sum, sums[i]);
        }
    }
};

// Adds one step for the tiles that hold the first `tokens`. A form for each count would keep the sums twice.
DEVICE void add_step(Sums& sums, const Stage& stage, const u8* book, int step, u32 own_row, u32 tokens) {
    const u32 skew = SKEW ? (own_row * ROW_BYTES + step * STEP_BYTES) % 16 : 0;
#pragma unroll 1
    for (u32 group = 0; group < STEP / 32; group++) {
        if (COLS % STEP && group >= COLS % STEP / 32 && step == STEPS - 1) break;
        Weights decoded[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const u8* row = (const u8*)stage.weights[own_row + 16 * r] + (skew & ~3);
            decoded[r].decode(view_block<F>(row, skew % 4 + 32 * group / F::VALUES * F::BYTES, book), group % (F::VALUES / 32));
        }
#pragma unroll
        for (int tile = 0; tile < TOKENS / 16; tile++) {
            if (GROUPED && tile > 0 && 16 * tile >= tokens) continue;
            auto record = [&](int token) { return (const Record*)stage.inputs[group / 4][16 * tile + token]; };
            u32 x[2][HALF_WORDS];
            GroupScale x_scales[8];
#pragma unroll
            for (int h = 0; h < 2; h++) load_operand(x[h], record(threadIdx.x % 16)->words + group % 4 * 8 + 4 * h);
#pragma unroll
            for (int i = 0; i < 8; i++) x_scales[i] = record(result_row(i))->scales[group % 4];
            decoded[0].add_to(sums[tile][0], x, x_scales);
            decoded[1].add_to(sums[tile][1], x, x_scales);
            settle(sums[tile][0]), settle(sums[tile][1]);
        }
    }
}
