// The sums of `tiles_quantised.cu` in the layout of `tile_i8.cuh`.
//
// With g = lane / 4, a lane holds the results of its warp's rows 4 g to 4 g + 3, for two of every eight tokens.
#pragma once
#include "tile_i8.cuh"

constexpr int TILES = TOKENS / 8;

typedef float Sums[TILES][2][4];  // tile of tokens, pair of rows, result

// An integer sum that starts from START needs no conversion: as a float, its bits are ORIGIN + sum * UNIT. A group with
// two scales uses subnormal floats, whose origin is small enough to take off once for both halves.
constexpr int START = F::SPLIT ? 16 * 128 * F::BOUND : 0x4b400000;
constexpr float ORIGIN = F::SPLIT ? 0x1p-138f * F::BOUND : 0x1.8p23f;
// Scales are raised by LIFT, and results by 1 / (LIFT * UNIT).
constexpr float LIFT = F::SPLIT ? 0x1p100f : 1, RESTORE = F::SPLIT ? 0x1p49f : 1;

// Plane h is the scale of half h, and the planes after those are the offsets.
template <class G> DEVICE float plane_of(const G& block, int s, int plane) {
    if constexpr (G::OFFSET) {
        if (plane >= HALVES) return LIFT * block.offset(s, plane - HALVES);
    }
    return LIFT * block.scale(s, plane);
}

// One group's scales for a pair of rows.
struct Scales {
    float planes[2][SCALE_PLANES], origins[2];

    DEVICE void set(int r, const float (&own)[SCALE_PLANES]) {
        float factors = own[0];
#pragma unroll
        for (int plane = 0; plane < SCALE_PLANES; plane++) {
            planes[r][plane] = own[plane];
            if (F::SPLIT && plane > 0) factors += own[plane];
        }
        origins[r] = -ORIGIN * factors;
    }

    // All of a group's product, but for offsets that need the inputs' sums.
    DEVICE void add_product(float (&sums)[4], const RowWords& words, const ColumnWords& x, const float (&steps)[2]) const {
        float group[4] = {origins[0], origins[0], origins[1], origins[1]};
#pragma unroll
        for (int plane = 0; plane < (F::SPLIT ? SCALE_PLANES : 1); plane++) {
            RowWords ones;
#pragma unroll
            for (int i = 0; i < 2 * LANE_WORDS; i++) ones.at[i % 2][plane % 2][i / 2] = EACH_BYTE;
            int dots[4] = {START, START, START, START};
            if (F::SPLIT) add_half(dots, plane < HALVES ? words : ones, x, plane % 2); else add_group(dots, words, x);
#pragma unroll
            for (int i = 0; i < 4; i++) group[i] = fmaf(__int_as_float(dots[i]), planes[i / 2][plane], group[i]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] = fmaf(group[i], steps[i % 2], sums[i]);
    }

    DEVICE void add_offsets(float (&sums)[4], const float (&x_sums)[2]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] = fmaf(planes[i / 2][SCALE_PLANES - 1], x_sums[i % 2], sums[i]);
    }
};

// A lane's two columns are tokens four apart, so that four lanes find their scales on different banks.
DEVICE u32 token_of_column(u32 column) { return column / 2 + column % 2 * 4; }
DEVICE u32 own_token(u32 thread, int tile, int column) { return 8 * tile + thread % 4 + 4 * column; }

// `first_row` is the warp's.
DEVICE void write_sums(const Shared& shared, const TileParameters& p, const Sums& sums, u32 first_row, u32 tokens) {
    const u32 lane = fresh_thread_index() % 32, row = first_row + lane / 4 * 4;
    auto token = [&](int i) { return own_token(lane, i / 2, i % 2); };
    auto results = [&](int i) {
        const auto& tile = sums[i / 2];
        return Floats4{{RESTORE * tile[0][i % 2], RESTORE * tile[0][2 + i % 2], RESTORE * tile[1][i % 2], RESTORE * tile[1][2 + i % 2]}};
    };
    Floats4* own_output = (Floats4*)(p.output + row);
    u32 starts[2 * TILES];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) starts[i] = shared.output_chunks[token(i)];
    if (!p.is_aligned) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            if (token(i) < tokens) write_outputs<GROUPED, WHOLE_BLOCKS, 4>(p, shared.uses[token(i)], row, results(i).at);
        }
    } else if (!WHOLE_BLOCKS && row >= p.rows) {
        return;
    } else if (GROUPED || p.adds == 0) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            store_if(token(i) < tokens, own_output + starts[i], results(i));
        }
    } else {
        // So many tokens' loads are in flight together.
        constexpr int IN_FLIGHT = 8;
#pragma unroll 1
        for (u32 stream = 0; stream < p.adds; stream++, own_output += p.rows / 4) {
#pragma unroll
            for (int first = 0; first < 2 * TILES; first += IN_FLIGHT) {
                Floats4 earlier[IN_FLIGHT];
                float scales[IN_FLIGHT];
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++) {
                    earlier[i] = own_output[starts[first + i]], scales[i] = stream_scale(p, shared.uses[token(first + i)], stream);
                }
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++) {
#pragma unroll
                    for (int r = 0; r < 4; r++) earlier[i].at[r] = fmaf(scales[i], results(first + i).at[r], earlier[i].at[r]);
                    store_if(token(first + i) < tokens, own_output + starts[first + i], earlier[i]);
                }
            }
        }
    }
}
