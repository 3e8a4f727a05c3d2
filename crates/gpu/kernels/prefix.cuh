// Sums across a block.
#pragma once
#include "intrinsics.cuh"

// The sum of `value` over the earlier threads, and over all. The whole block calls this, and meets at a barrier in it.
struct Prefix { u32 before, total; };

template <int WARPS> DEVICE Prefix block_prefix(u32 value, u32 (&by_warp)[WARPS]) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 through = value;
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane >= step) through += earlier;
    }
    if (lane == 31) by_warp[warp] = through;
    __syncthreads();
    Prefix prefix = {through - value, 0};
#pragma unroll
    for (u32 other = 0; other < WARPS; other++) prefix.before += other < warp ? by_warp[other] : 0, prefix.total += by_warp[other];
    return prefix;
}
