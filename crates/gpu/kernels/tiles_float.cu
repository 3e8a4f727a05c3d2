// Float weights times F32 activations, for prompts, in F32 throughout: routers and gates are such matrices.
//
// A block makes 32 rows for 64 tokens. Its four pairs of warps each take a quarter of every step's columns, which
// keeps the card full although these matrices have few rows.
//
// Defines: FORMAT, COLS, GROUPED, EIGHTS (of a block's rows that the matrix fills).
#include "tiles.cuh"

using F = FORMAT;
constexpr int THREADS = 256, ROWS = 32, TOKENS = 64, STEP = 64, QUARTERS = 4;
constexpr int CHUNK_VALUES = 16 / F::BYTES, ROW_CHUNKS = STEP / CHUNK_VALUES;
constexpr int WEIGHT_LOADS = (ROWS * ROW_CHUNKS + THREADS - 1) / THREADS, INPUT_LOADS = TOKENS * STEP / 4 / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS, 2) float_tiles(const TileParameters p) {
    __shared__ union {
        struct { Floats4 weights[ROWS][STEP / 4 + 1], inputs[TOKENS][STEP / 4 + 1]; } step;
        float partial[QUARTERS][TOKENS][ROWS + 8];
    } shared;
    __shared__ float factors[TOKENS];
    const TileTokens<GROUPED, TOKENS> tokens(p, COLS * F::BYTES);
    if (tokens.count == 0) return;
    const u32 first_row = blockIdx.x * ROWS, quarter = threadIdx.x / 64;
    const u32 own_row = threadIdx.x % 8, own_token = threadIdx.x % 64 / 8;  // and every eighth after them

    const float* inputs[INPUT_LOADS];
#pragma unroll
    for (int i = 0; i < INPUT_LOADS; i++) {
        inputs[i] = (const float*)p.input + (u64)(tokens.use(p, 16 * i + threadIdx.x / 16) / p.uses_per_input) * p.input_stride;
    }
    Words4 next_weights[WEIGHT_LOADS];
    Floats4 next_inputs[INPUT_LOADS], next_gains = {{1, 1, 1, 1}};
    auto load = [&](int start) {
#pragma unroll
        for (int i = 0; i < WEIGHT_LOADS; i++) {
            u32 chunk = i * THREADS + threadIdx.x, row = first_row + chunk / ROW_CHUNKS, col = start + chunk % ROW_CHUNKS * CHUNK_VALUES;
            bool inside = row < p.rows && col < COLS;
            next_weights[i] = inside ? *(const Words4*)(tokens.weights + ((u64)row * COLS + col) * F::BYTES) : Words4{};
        }
        u32 col = start + threadIdx.x % 16 * 4;
#pragma unroll
        for (int i = 0; i < INPUT_LOADS; i++) next_inputs[i] = col < COLS ? *(const Floats4*)(inputs[i] + col) : Floats4{};
        if (p.gains && col < COLS) next_gains = *(const Floats4*)(p.gains + tokens.slice * COLS + col);
    };

    float sums[8][4] = {}, squares[INPUT_LOADS] = {};
    load(0);
    for (int start = 0; start < COLS; start += STEP) {
#pragma unroll
        for (int i = 0; i < WEIGHT_LOADS * CHUNK_VALUES / 4; i++) {
            u32 load = i / (CHUNK_VALUES / 4), four = i % (CHUNK_VALUES / 4), chunk = load * THREADS + threadIdx.x;
            Floats4 values;
#pragma unroll
            for (int j = 0; j < 4; j++) values.at[j] = F::value(next_weights[load], 4 * four + j);
            if (chunk < ROWS * ROW_CHUNKS) shared.step.weights[chunk / ROW_CHUNKS][chunk % ROW_CHUNKS * (CHUNK_VALUES / 4) + four] = values;
        }
#pragma unroll
        for (int i = 0; i < INPUT_LOADS; i++) {
            Floats4 x = next_inputs[i];
#pragma unroll
            for (int j = 0; j < 4; j++) squares[i] = fmaf(x.at[j], x.at[j], squares[i]), x.at[j] *= next_gains.at[j];
            shared.step.inputs[16 * i + threadIdx.x / 16][threadIdx.x % 16] = x;
        }
        __syncthreads();
        load(start + STEP);
#pragma unroll
        for (int four = 0; four < STEP / 4 / QUARTERS; four++) {
            Floats4 w[4];
#pragma unroll
            for (int r = 0; r < EIGHTS; r++) w[r] = shared.step.weights[own_row + 8 * r][4 * quarter + four];
#pragma unroll
            for (int t = 0; t < 8; t++) {
                Floats4 x = shared.step.inputs[own_token + 8 * t][4 * quarter + four];
#pragma unroll
                for (int i = 0; i < 4 * EIGHTS; i++) sums[t][i % EIGHTS] = fmaf(w[i % EIGHTS].at[i / EIGHTS], x.at[i / EIGHTS], sums[t][i % EIGHTS]);
            }
        }
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < 32; i++) shared.partial[quarter][own_token + i / 4 * 8][own_row + i % 4 * 8] = sums[i / 4][i % 4];
#pragma unroll
    for (int i = 0; i < INPUT_LOADS; i++) {
        const float mean = warp_sum<16>(squares[i]) / COLS;
        if (threadIdx.x % 16 == 0) factors[16 * i + threadIdx.x / 16] = p.gains ? rsqrtf(mean + p.epsilon) : 1.0f;
    }
    __syncthreads();
    const u32 row = threadIdx.x % ROWS;
    for (u32 token = threadIdx.x / ROWS; token < tokens.count && first_row + row < p.rows; token += THREADS / ROWS) {
        float sum = 0;
#pragma unroll
        for (int q = 0; q < QUARTERS; q++) sum += shared.partial[q][token][row];
        write_outputs<GROUPED, true, 1>(p, tokens.use(p, token), first_row + row, {sum * factors[token]});
    }
}
