// What the prompt products share: their parameters, and which tokens a block works on.
#pragma once
#include "formats.cuh"
#include "jobs.cuh"
#include "streams.cuh"

struct TileParameters {
    const u8* weights;     // when grouped, an offset from each batch's address
    const u8* book;
    const u8* input;       // rows of records, or of F32 for float weights
    const float* gains;    // if set, F32 rows are normed on their way in
    float* output;
    const float* stream_weights;
    const Batch* batches;  // grouped only
    const u32* sorted;     // grouped only: use u reads input row u / uses_per_input and writes output row u
    u32 uses_per_input;
    u32 input_stride, output_stride;
    u32 rows;
    u32 input_rows, padding;
    u32 tokens;
    u32 slices;
    u32 adds;              // results are scaled and added to so many streams of the output
    float scale, epsilon;
    u32 is_aligned;        // every four results of a use lie on 16 bytes, in each stream
};

// A block's tokens. blockIdx.y picks them, and blockIdx.x the weight rows, so that blocks which run together share inputs.
template <bool GROUPED_, int TOKENS_> struct TileTokens {
    const u8* weights;
    u32 first, count, slice = 0;

    DEVICE TileTokens(const TileParameters& p, u32 row_bytes) {
        if constexpr (GROUPED_) {
            Batch batch = p.batches[blockIdx.y];
            weights = p.weights + batch.address, first = batch.first, count = batch.count;
        } else {
            slice = blockIdx.y % p.slices, weights = p.weights + (u64)slice * slice_rows(p.rows, row_bytes) * row_bytes;
            first = blockIdx.y / p.slices * TOKENS_, count = min((u32)TOKENS_, p.tokens - first);
        }
    }

    // Places past the last token repeat it.
    DEVICE u32 use(const TileParameters& p, u32 token) const {
        u32 at = first + min(token, count - 1);
        return GROUPED_ ? p.sorted[at] : at * p.slices + slice;
    }
};

DEVICE float stream_scale(const TileParameters& p, u32 use, u32 stream) {
    return p.adds > 1 ? p.scale * __ldg(p.stream_weights + use * MOST_STREAMS + stream) : p.scale;
}

// Writes a use's results for `row` and the rows that follow at steps of APART, as far as the matrix goes.
template <bool GROUPED_, bool ALL_EXIST, int COUNT, int APART = 1>
DEVICE void write_outputs(const TileParameters& p, u32 use, u32 row, const float (&sums)[COUNT]) {
    float* to = p.output + (u64)use * p.output_stride + row;
    if (GROUPED_ || p.adds == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (ALL_EXIST || row + APART * i < p.rows) to[APART * i] = sums[i];
        }
        return;
    }
#pragma unroll 1
    for (u32 stream = 0; stream < p.adds; stream++, to += p.rows) {
        const float scale = stream_scale(p, use, stream);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (ALL_EXIST || row + APART * i < p.rows) add_alone(to + APART * i, scale * sums[i]);
        }
    }
}
