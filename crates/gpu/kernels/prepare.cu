// Forms the input of prompt products: one warp a row.
#include "activations.cuh"

struct Parameters {
    const float* input;
    const float* gains;
    Words4* rounded;  // either output may be null
    float* floats;
    u32 input_stride, cols, rows;
    u32 source;
    u32 streams;
    float epsilon;
};

extern "C" __global__ void __launch_bounds__(128) prepare(const Parameters p) {
    const u32 row = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= p.rows) return;
    const float* from = p.input + (u64)row * p.input_stride;
    const float* gains = p.gains + (p.source == StreamNorm ? row % p.streams * p.cols : 0);
    const bool normed = is_normed((Source)p.source);
    const float factor = normed ? norm_factor(from, p.cols, p.epsilon) : 1.0f;
    // Four rounds' loads are in flight at once.
    for (u32 first = 0; first < p.cols; first += 1024) {
        Eight x[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            u32 col = first + 256 * i + 8 * lane;
            x[i] = col < p.cols ? load_source((Source)p.source, from, p.cols, col, p.streams, p.input_stride / p.streams) : Eight{};
            if (normed && col < p.cols) x[i] = times(x[i], load_eight(gains + col));
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            u32 col = first + 256 * i + 8 * lane;
            if (first + 256 * i >= p.cols) break;
#pragma unroll
            for (int j = 0; j < 8; j++) x[i].at[j] *= factor;
            if (p.floats && col < p.cols) store_eight(p.floats + (u64)row * p.cols + col, x[i]);
            if (!p.rounded) continue;
            Rounded rounded = round_group(x[i]);
            if (col / 128 * 128 >= p.cols) continue;
            Words4* record = p.rounded + record_chunk(p.rows, col / 128);
            RecordScales& scales = *(RecordScales*)(record + scales_chunk(p.rows, row));
            ((Words2*)(record + bytes_chunk(row)))[lane % 16] = rounded.bytes;
            if (lane % 4) continue;
            scales.steps.at[lane % 16 / 4] = rounded.scale.step;
            scales.sums.at[lane % 16 / 4] = SUMS_IN_TWO_PARTS ? in_two_parts(rounded.scale.sum) : __float_as_uint(rounded.scale.sum);
        }
    }
}
