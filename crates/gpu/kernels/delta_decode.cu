// The delta net for a decode step: a block for each value head of each run, with the state in registers.
//
// Grid: value heads x rows. Every row goes through the same instructions, so its bits do not depend on its run.
// A tentative run writes the journal in place of the state.
#include "delta.cuh"

constexpr int THREADS = 4 * HEAD_SIZE;
// Sixteen lanes share four rows of Mᵀ. Lane l holds keys 64 i + 4 l to 64 i + 4 l + 3 of each, for each piece i.
constexpr int PIECES = HEAD_SIZE / 64;
typedef Floats4 Memory[4][PIECES];

struct alignas(16) Token {
    float parts[4][HEAD_SIZE];  // q, k, v and the gates; the output replaces v
    float beta, decay, overlap; // β, γ and q · k
};
static_assert(sizeof(Token) * 16 == SHARED_BYTES);

// Gives q and k length 1, by a warp.
DEVICE void normalize(Token& token) {
    LaneValues& stored_q = ((LaneValues*)token.parts[0])[threadIdx.x % 32];
    LaneValues& stored_k = ((LaneValues*)token.parts[1])[threadIdx.x % 32];
    LaneValues q = stored_q, k = stored_k;
    float q_factor = inverse_length(warp_dot(q, q)), k_factor = inverse_length(warp_dot(k, k));
    float overlap = warp_dot(q, k) * q_factor * k_factor;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) {
        q.at[i] *= q_factor;
        k.at[i] *= k_factor;
    }
    stored_q = q;
    stored_k = k;
    if (threadIdx.x % 32 == 0) token.overlap = overlap;
}

// Adds up eight values over 16 lanes, halving their number at each step. Lane l gets the sum of value l / 2.
DEVICE float scattered_sum(float (&values)[8]) {
#pragma unroll
    for (int half = 4; half; half /= 2) {
        bool upper = threadIdx.x & 2 * half;
#pragma unroll
        for (int i = 0; i < half; i++) {
            float kept = upper ? values[i + half] : values[i], given = upper ? values[i] : values[i + half];
            values[i] = kept + __shfl_xor_sync(ALL_LANES, given, 2 * half);
        }
    }
    return warp_sum<2>(values[0]);
}

// With δ = β (v − γ Mᵀk), the output is γ Mᵀq + (q · k) δ, so one pass over the old M gives both products.
DEVICE void advance(Memory& memory, Token& token, Note* note) {
    Floats4 keys[PIECES];
    float sums[8] = {};
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
        Floats4 query = ((const Floats4*)token.parts[0])[16 * i + threadIdx.x % 16];
        keys[i] = ((const Floats4*)token.parts[1])[16 * i + threadIdx.x % 16];
#pragma unroll
        for (int j = 0; j < 16; j++) {
            int row = j % 4, key = j / 4;
            sums[2 * row] = fmaf(memory[row][i].at[key], query.at[key], sums[2 * row]);
            sums[2 * row + 1] = fmaf(memory[row][i].at[key], keys[i].at[key], sums[2 * row + 1]);
        }
    }
    // The first of each four lanes speaks for a row.
    float& value = token.parts[2][threadIdx.x / 4];
    bool speaks = threadIdx.x % 4 == 0;
    float decay = token.decay, v = speaks ? value : 0.0f;
    float by_query = scattered_sum(sums), by_key = __shfl_xor_sync(ALL_LANES, by_query, 2);
    float change = token.beta * fmaf(-decay, by_key, v);
    if (speaks) value = fmaf(decay, by_query, token.overlap * change);
    if (note) {
        if (speaks) note->change[threadIdx.x / 4] = change;
        if (threadIdx.x < HEAD_SIZE) note->key[threadIdx.x] = token.parts[1][threadIdx.x];
        if (threadIdx.x == 0) note->decay = decay;
    }
#pragma unroll
    for (int row = 0; row < 4; row++) {
        float row_change = __shfl_sync(ALL_LANES, change, (threadIdx.x & 16) + 4 * row);
#pragma unroll
        for (int j = 0; j < 4 * PIECES; j++) {
            float& entry = memory[row][j / 4].at[j % 4];
            entry = fmaf(keys[j / 4].at[j % 4], row_change, decay * entry);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) delta_decode(DeltaArguments a) {
    Token* tokens = (Token*)shared_memory();
    int head = blockIdx.x, first_row = blockIdx.y, lane = threadIdx.x % 32;
    Row row = a.rows[first_row];
    int count = row.run_rows;
    if (count == 0) return await_earlier_kernels();

    HeadState* state = head_state(a, row, head);
    Floats4* stored = (Floats4*)state->memory[threadIdx.x / 16 * 4] + threadIdx.x % 16;
    Memory memory;
#pragma unroll
    for (int i = 0; i < 4 * PIECES; i++) memory[i / PIECES][i % PIECES] = row.index ? stored[16 * i] : Floats4{};

    int part = threadIdx.x / HEAD_SIZE, element = threadIdx.x % HEAD_SIZE;
    int column = (part < 3 ? first_channel(head, part) : GATES + head * HEAD_SIZE) + element;
    float taps[TAPS] = {}, history[TAPS - 1] = {};
    if (part < 3) {
#pragma unroll
        for (int j = 0; j < TAPS; j++) taps[j] = a.constants->conv[j][column];
#pragma unroll
        for (int j = 0; j < TAPS - 1; j++) history[j] = row.index ? state->history[j][threadIdx.x] : 0.0f;
    }
    LaneValues gains = ((const LaneValues*)a.constants->norm)[lane];
    float rate = a.constants->a[head], dt_bias = a.constants->dt_bias[head];
    await_earlier_kernels();

    Note* notes = row.is_tentative ? a.journal + first_row * VALUE_HEADS + head : nullptr;
    // All loads start before any is used.
    const float* projected = a.projected + (u64)first_row * a.stride;
    bool has_scalars = part == 3 && element < count;
    float beta = has_scalars ? projected[element * a.stride + BETAS + head] : 0.0f;
    float alpha = has_scalars ? projected[element * a.stride + ALPHAS + head] : 0.0f;
#pragma unroll 1
    for (int first = 0; first < count; first += 4) {
        float inputs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) inputs[i] = first + i < count ? projected[(first + i) * a.stride + column] : 0.0f;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first + i < count) tokens[first + i].parts[part][element] = inputs[i];
        }
    }
    if (part < 3) {
#pragma unroll 1
        for (int t = 0; t < count; t++) {
            float input = tokens[t].parts[part][element], sum = taps[TAPS - 1] * input;
            if (notes) notes[t * VALUE_HEADS].inputs[threadIdx.x] = input;
#pragma unroll
            for (int j = 0; j < TAPS - 1; j++) {
                sum = fmaf(taps[j], history[j], sum);
                history[j] = j + 1 < TAPS - 1 ? history[j + 1] : input;
            }
            tokens[t].parts[part][element] = silu(sum);
        }
#pragma unroll
        for (int j = 0; j < TAPS - 1; j++) {
            if (!notes) state->history[j][threadIdx.x] = history[j];
        }
    } else if (has_scalars) {
        tokens[element].beta = sigmoid(beta);
        tokens[element].decay = __expf(log_decay(alpha, rate, dt_bias));
    }
    __syncthreads();
#pragma unroll 1
    for (int t = threadIdx.x / 32; t < count; t += THREADS / 32) normalize(tokens[t]);
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < count; t++) advance(memory, tokens[t], notes ? notes + t * VALUE_HEADS : nullptr);
    __syncthreads();
#pragma unroll 1
    for (int t = threadIdx.x / 32; t < count; t += THREADS / 32) {
        LaneValues raw = ((const LaneValues*)tokens[t].parts[2])[lane];
        LaneValues gates = ((const LaneValues*)tokens[t].parts[3])[lane];
        float* out = a.out + ((first_row + t) * VALUE_HEADS + head) * HEAD_SIZE;
        ((LaneValues*)out)[lane] = finish_head(raw, gains, gates, a.epsilon);
    }
    if (notes) return;
#pragma unroll
    for (int i = 0; i < 4 * PIECES; i++) stored[16 * i] = memory[i / PIECES][i % PIECES];
}
