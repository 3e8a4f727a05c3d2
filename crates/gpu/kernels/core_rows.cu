// The rows of a prompt that cross the link to the cores and back, each once however many of its experts they run.
// A warp's accesses to RAM cover whole lines, since the link carries any part of one in a packet of its own.
#include "activations.cuh"
#include "streams.cuh"

struct SendParameters {
    const float* input;
    const float* gains;  // null if the input is normed already
    float* weights;      // of all uses
    const u32* uses;     // from here on in RAM
    const u32* rows;
    float* use_weights;
    void* values;        // floats, or bytes if they have scales
    float* scales;
    u32 use_count, row_count, width, bounds_pairs;
    float epsilon;
    u32 padding;
};

// Eight neighbouring lanes round one block. Returns its scale.
DEVICE float round_block(const Floats4& x, bool bounds_pairs, u32& codes) {
    float peak = bounds_pairs ? fmaxf(fabsf(x.at[0] + x.at[1]), fabsf(x.at[2] + x.at[3])) : 0;
#pragma unroll
    for (int i = 0; i < 4; i++) peak = fmaxf(peak, fabsf(x.at[i]));
    peak = warp_max<8>(peak);
    const float inverse = 127.0f / fmaxf(peak, 1e-30f);
    codes = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) codes |= (__float_as_uint(fmaf(x.at[i], inverse, 12582912.0f)) & 0xff) << 8 * i;
    return peak * (1.0f / 127);
}

// One warp a row. The uses' weights move to RAM, so that `combine` leaves those uses out.
extern "C" __global__ void __launch_bounds__(128) send_rows(const SendParameters p) {
    for (u32 place = blockIdx.x * 128 + threadIdx.x; place < p.use_count; place += gridDim.x * 128) {
        float* weight = p.weights + p.uses[place];
        p.use_weights[place] = *weight, *weight = 0;
    }
    const u32 row = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32, fours = p.width / 4;
    if (row >= p.row_count) return;
    const float* from = p.input + (u64)p.rows[row] * p.width;
    const float factor = p.gains ? norm_factor(from, p.width, p.epsilon) : 1.0f;
    for (u32 first = 0; first < fours; first += 256) {
        float kept_scale = 0;
#pragma unroll
        for (u32 round = 0; round < 8; round++) {
            const u32 four = first + 32 * round + lane;
            const u64 at = (u64)row * fours + four;
            Floats4 x = four < fours ? ((const Floats4*)from)[four] : Floats4{};
            const Floats4 gains = p.gains && four < fours ? ((const Floats4*)p.gains)[four] : Floats4{{1, 1, 1, 1}};
#pragma unroll
            for (int i = 0; i < 4; i++) x.at[i] = x.at[i] * gains.at[i] * factor;
            if (p.scales) {
                u32 codes;
                const float scale = round_block(x, p.bounds_pairs, codes);
                if (lane % 8 == round) kept_scale = scale;
                if (four < fours) ((u32*)p.values)[at] = codes;
            } else if (four < fours) {
                ((Floats4*)p.values)[at] = x;
            }
        }
        const u32 block = first / 8 + lane % 8 * 4 + lane / 8;
        if (p.scales && block < fours / 8) p.scales[(u64)row * (fours / 8) + block] = kept_scale;
    }
}

struct AddParameters {
    float* residual;
    const float* stream_weights;
    const u32* rows;  // in RAM
    const float* sums;
    u32 width, streams;
    float scale;
    u32 row_count;
};

constexpr u32 ADD_THREADS = 256, IN_FLIGHT = 4;

// Adds the cores' weighted sums to the residual. A few blocks do it all, beside other kernels.
extern "C" __global__ void __launch_bounds__(ADD_THREADS) add_rows(const AddParameters p) {
    const u32 fours = p.width / 4, all = p.row_count * fours, apart = gridDim.x * ADD_THREADS;
    for (u32 first = blockIdx.x * ADD_THREADS + threadIdx.x; first < all; first += IN_FLIGHT * apart) {
        Floats4 sums[IN_FLIGHT];
        u64 rows[IN_FLIGHT];
        u32 cols[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            const u32 at = first + i * apart < all ? first + i * apart : first;
            sums[i] = ((const Floats4*)p.sums)[at], rows[i] = __ldg(p.rows + at / fours), cols[i] = at % fours;
        }
        for (u32 stream = 0; stream < p.streams; stream++) {
            auto place = [&](u32 i) { return (Floats4*)p.residual + (rows[i] * p.streams + stream) * fours + cols[i]; };
            Floats4 values[IN_FLIGHT];
            float scales[IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; i++) {
                values[i] = *place(i), scales[i] = p.streams > 1 ? p.scale * p.stream_weights[rows[i] * MOST_STREAMS + stream] : p.scale;
            }
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; i++) {
#pragma unroll
                for (int j = 0; j < 4; j++) values[i].at[j] = fmaf(scales[i], sums[i].at[j], values[i].at[j]);
                if (first + i * apart < all) *place(i) = values[i];
            }
        }
    }
}
