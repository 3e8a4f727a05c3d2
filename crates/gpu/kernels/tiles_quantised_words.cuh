// The inner loop of `tiles_quantised.cu` on NVIDIA's tensor cores, or on dot products of four bytes.
//
// A lane decodes four rows of weights, eight apart, and holds their results for two of every eight tokens.
#pragma once
#include "tile_i8.cuh"

typedef float Sums[TOKENS / 8][2][4];  // tile of tokens, tile of rows, result

DEVICE u32 first_own_row(u32 lane) { return lane / 4; }

// Whether a step's offsets are one more product on the tensor cores, in place of a third of each group's arithmetic.
constexpr bool OFFSETS_APART = F::CODED_OFFSET && __CUDA_ARCH__ >= 800;

// One group of 32 values of 16 rows, decoded.
struct Weights {
    RowWords words;
    float scales[2][2], offsets[2][2];  // row, half
    float origins[2];

    template <class G> DEVICE void decode(int r, const G& block, int s) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
#pragma unroll
            for (int i = 0; i < LANE_WORDS; i++) words.at[r][h][i] = block.word(s, h, own_word(i));
            scales[r][h] = LIFT * block.scale(s, h);
            if constexpr (G::OFFSET) offsets[r][h] = LIFT * block.offset(s, h);
        }
        float factors = scales[r][0];
        if (G::SPLIT) factors += scales[r][1];
        if (G::SPLIT && G::OFFSET) factors += offsets[r][0] + offsets[r][1];
        origins[r] = -ORIGIN * factors;
    }

    DEVICE void add_to(float (&sums)[4], const ColumnWords& x, const GroupScale (&x_scales)[2]) const {
        float group[4] = {origins[0], origins[0], origins[1], origins[1]};
#pragma unroll
        for (int h = 0; h < (F::SPLIT ? 2 : 1); h++) {
            int dots[4] = {START, START, START, START};
            if (F::SPLIT) add_half(dots, words, x, h); else add_group(dots, words, x);
#pragma unroll
            for (int i = 0; i < 4; i++) group[i] = fmaf(__int_as_float(dots[i]), scales[i / 2][h], group[i]);
            if (F::OFFSET && F::SPLIT) {
                RowWords ones;
#pragma unroll
                for (int i = 0; i < 2 * LANE_WORDS; i++) ones.at[i % 2][h][i / 2] = EACH_BYTE;
                int totals[4] = {START, START, START, START};
                add_half(totals, ones, x, h);
#pragma unroll
                for (int i = 0; i < 4; i++) group[i] = fmaf(__int_as_float(totals[i]), offsets[i / 2][h], group[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sums[i] = fmaf(group[i], x_scales[i % 2].step, sums[i]);
            if (F::OFFSET && !F::SPLIT && !OFFSETS_APART) sums[i] = fmaf(offsets[i / 2][0], x_scales[i % 2].sum, sums[i]);
        }
    }
};

// The words of two tiles of eight tokens, from `token` on.
DEVICE void load_columns(ColumnWords (&x)[2], const Stage& stage, u32 token, int group) {
#if __CUDA_ARCH__ >= 750
    const u32 lane = threadIdx.x % 32;
    u32 words[4];
    ptx::ldmatrix_x4(words, &stage.inputs[group / 4][token + lane / 16 * 8 + lane % 8][group % 4 * 2 + lane / 8 % 2]);
#pragma unroll
    for (int i = 0; i < 4; i++) x[i / 2].at[0][i % 2][0] = words[i];
#else
#pragma unroll
    for (int i = 0; i < 4 * LANE_COLUMNS * LANE_WORDS; i++) {
        int w = i % LANE_WORDS, h = i / LANE_WORDS % 2, c = i / (2 * LANE_WORDS) % LANE_COLUMNS, tile = i / (2 * LANE_WORDS * LANE_COLUMNS);
        x[tile].at[c][h][w] = stage.inputs[group / 4][token + 8 * tile + own_column(c)][group % 4 * 2 + h].at[own_word(w)];
    }
#endif
}

#if __CUDA_ARCH__ >= 800
// Two BF16 values that add up to 16 bits of `value`.
DEVICE u32 in_two_parts(float value) {
    const float rest = value - __uint_as_float(__float_as_uint(value) & 0xffff0000u);
    return __byte_perm(__float_as_uint(value), __float_as_uint(rest) + 0x8000, 0x7632);
}

// Multiplies the offsets' codes, which BF16 holds exactly, by the groups' sums. Lane t of four brings groups t and t + 4.
template <int TILES, class G> DEVICE void add_offsets(Sums& sums, const Stage& stage, u32 own_row) {
    const u32 member = threadIdx.x % 4, column = threadIdx.x % 32 / 4;
    u32 codes[2][4];
    float units[2][2];
#pragma unroll
    for (int r = 0; r < 4; r++) {
        const G block = view_block<G>((const u8*)stage.weights[own_row + 8 * r], 0, nullptr);
        units[r / 2][r % 2] = block.offset_unit();
#pragma unroll
        for (int i = 0; i < 2; i++) codes[r / 2][2 * i + r % 2] = __byte_perm(__float_as_uint(block.offset_code(member + 4 * i)), 0, 0x3232);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        auto sum = [&](int record) { return in_two_parts(((const Record*)stage.inputs[record][8 * tile + column])->scales[member].sum); };
        const u32 first = sum(0), second = sum(1);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float products[4] = {};
            ptx::mma_m16n8k16_bf16(products, codes[half], first, second);
#pragma unroll
            for (int i = 0; i < 4; i++) sums[tile][half][i] = fmaf(products[i], units[half][i / 2], sums[tile][half][i]);
        }
    }
}
#endif

// Unrolling makes the decoders' shifts constants, but loses a fifth where the loops outgrow the instruction cache.
// Experts have three loops, which run side by side. Without tensor cores one group is long enough.
constexpr int UNROLLED_GROUPS = __CUDA_ARCH__ < 750 ? 1 : STEP == 128 || OFFSETS_APART ? STEP / 32 : GROUPED ? 2 : 4;

// Adds one step for the first TILES tiles of tokens. It has no branch, so that their latencies overlap.
template <int TILES> DEVICE void add_step(Sums& sums, const Stage& stage, const u8* book, int step, u32 own_row) {
#if __CUDA_ARCH__ >= 800
    if constexpr (OFFSETS_APART) add_offsets<TILES, F>(sums, stage, own_row);
#endif
#pragma unroll UNROLLED_GROUPS
    for (int group = 0; group < STEP / 32; group++) {
        if (COLS % STEP && group >= COLS % STEP / 32 && step == STEPS - 1) break;
        Weights decoded[2];
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const u32 skew = SKEW ? (own_row * ROW_BYTES + 8 * r % PERIOD * ROW_BYTES + step * STEP_BYTES) % 16 : 0;
            const u8* row = (const u8*)stage.weights[own_row] + (skew & ~3) + 8 * r * sizeof(stage.weights[0]);
            const F block = view_block<F>(row, skew % 4 + 32 * group / F::VALUES * F::BYTES, book);
            decoded[r / 2].decode(r % 2, block, group % (F::VALUES / 32));
        }
#pragma unroll
        for (int pair = 0; pair < TILES; pair += 2) {
            ColumnWords x[2];
            load_columns(x, stage, 8 * pair, group);
#pragma unroll
            for (int tile = pair; tile < pair + 2; tile++) {
                auto scale = [&](int column) {
                    return ((const Record*)stage.inputs[group / 4][8 * tile + threadIdx.x % 4 * 2 + column])->scales[group % 4];
                };
                const GroupScale x_scales[2] = {scale(0), scale(1)};
                decoded[0].add_to(sums[tile][0], x[tile % 2], x_scales);
                decoded[1].add_to(sums[tile][1], x[tile % 2], x_scales);
                settle(sums[tile][0]), settle(sums[tile][1]);
            }
        }
    }
}
