// Merges the splits' partial sums into the gated output. Grid: rows x pieces of a row.
//
// Defines: TILE_KEYS, as in the kernel that made the sums; MERGE_LANES, the lanes that share four output values.
#include "attention.cuh"

constexpr int THREADS = 256;
// Splits that a lane loads before it uses one.
constexpr int BATCH = 8;

extern "C" __global__ void __launch_bounds__(THREADS) attention_merge(AttentionArguments a) {
    u64 row = blockIdx.x;
    int value = (blockIdx.y * THREADS + threadIdx.x) / MERGE_LANES * 4, lane = threadIdx.x % MERGE_LANES;
    int head = value / HEAD_SIZE, column = value % HEAD_SIZE;
    int splits = min(a.splits, (visible_tokens(a.rows[row].index) + TILE_KEYS - 1) / TILE_KEYS);
    int partial_count = splits + has_cores(a, a.rows[row]);
    await_earlier_kernels();
    if (head >= HEADS) return;

    const float* gates = a.projected + row * a.stride + head * QUERY_WIDTH + HEAD_SIZE + column;
    Floats4 gate = GATED ? *(const Floats4*)gates : Floats4{}, sum = {};
    u64 first_partial = (row * HEADS + head) * a.partials_each;
    float largest = -1e30f, weight = 0.0f;
#pragma unroll 1
    for (int first = 0; first < partial_count; first += BATCH * MERGE_LANES) {
        Floats2 weights[BATCH];
        Floats4 partials[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int split = first + i * MERGE_LANES + lane;
            weights[i] = {{-1e30f, 0.0f}};
            partials[i] = {};
            if (split < partial_count) {
                u64 partial = first_partial + (split < splits ? split : a.splits);
                weights[i] = a.weights[partial];
                partials[i] = *(const Floats4*)(a.partials + partial * HEAD_SIZE + column);
            }
        }
        float top = largest;
#pragma unroll
        for (int i = 0; i < BATCH; i++) top = fmaxf(top, weights[i].at[0]);
        top = warp_max<MERGE_LANES>(top);
        float kept = exp2_approximate((largest - top) * a.scale);
        largest = top;
        weight *= kept;
#pragma unroll
        for (int j = 0; j < 4; j++) sum.at[j] *= kept;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float factor = exp2_approximate((weights[i].at[0] - top) * a.scale);
            weight = fmaf(factor, weights[i].at[1], weight);
#pragma unroll
            for (int j = 0; j < 4; j++) sum.at[j] = fmaf(factor, partials[i].at[j], sum.at[j]);
        }
    }
    float factor = __fdividef(1.0f, warp_sum<MERGE_LANES>(weight));
#pragma unroll
    for (int j = 0; j < 4; j++) {
        sum.at[j] = warp_sum<MERGE_LANES>(sum.at[j]) * factor * (GATED ? sigmoid(gate.at[j]) : 1.0f);
    }
    if (lane == 0) *(Floats4*)(a.out + row * HEADS * HEAD_SIZE + value) = sum;
}
