// Brings a decode step's blocks from RAM into the block cache, and lists where `attention_sparse` finds each.
//
// Grid: rows x shares of a row's blocks, with a warp for each block and KV head. With desks, one more share comes first,
// which deals with the cores.
#include "attention_desk.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = 32 * WARPS;
constexpr int BLOCK_WORDS = BLOCK_TOKENS * sizeof(CachedToken) / sizeof(Words4);
// Words that a lane loads before it stores one.
constexpr int BATCH = 8;

// The whole warp calls this.
DEVICE void copy_block(Words4* to, const Words4* from) {
#pragma unroll 1
    for (int first = lane_index(); first < BLOCK_WORDS; first += 32 * BATCH) {
        u32 words[BATCH][4];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const Words4 word = from[first + 32 * i < BLOCK_WORDS ? first + 32 * i : first];
#pragma unroll
            for (int j = 0; j < 4; j++) words[i][j] = word.at[j];
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + 32 * i < BLOCK_WORDS) to[first + 32 * i] = {{words[i][0], words[i][1], words[i][2], words[i][3]}};
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_fetch(AttentionArguments a) {
    const u64 number = blockIdx.x;
    const int share = (int)blockIdx.y - (a.desks != nullptr), item = share * WARPS + threadIdx.x / 32;
    const Row row = a.rows[number];
    const BlockCache cache = *a.block_cache;
    await_earlier_kernels();
    const int core_tiles = count_core_tiles<THREADS>(a, number, row);
    if (share < 0) {
        if (has_cores(a, row)) attend_on_cores<THREADS>(a, number, row, core_tiles);
        return;
    }
    const int rank = item / KV_HEADS, kv_head = item % KV_HEADS;
    if (rank * BLOCK_TOKENS >= visible_tokens(row.index)) return;

    const u32 first_token = block_at(a, number, (row.index + 1) / BLOCK_TOKENS, rank) * BLOCK_TOKENS;
    const CachedToken* block = cached_token(a, row.pages, kv_head, first_token);
    if (rank >= core_tiles * TILE_BLOCKS && cache.is_in_ram(block)) {
        const Claim claim = cache.claim(block);
        if (lane_index() == 0) atomicAdd(claim.is_found ? &a.handshake->found_blocks : &a.handshake->missed_blocks, 1u);
        if (claim.slot && !claim.is_found) copy_block((Words4*)claim.slot, (const Words4*)block);
        if (claim.slot) block = (const CachedToken*)claim.slot;
    }
    if (lane_index() == 0) *place_of(a, number, kv_head, rank) = block;
}
