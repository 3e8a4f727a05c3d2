// Leaves a row's first chosen blocks to the cores, if those lie in RAM. `desks.rs` is the host's side.
//
// Defines: TILE_KEYS. The cores get whole tiles.
#pragma once
#include "attention.cuh"

constexpr int TILE_BLOCKS = TILE_KEYS / BLOCK_TOKENS;

// A row's place in RAM that both sides see. Each side clears the other's flag before it raises its own.
struct Desk {
    u32 posted, padding[31];  // the layer << 16 | the number of blocks
    u32 answered, padding_too[31];
    Floats4 means[HEADS * HEAD_SIZE / 4];
    Words4 queries[HEADS * HEAD_SIZE / 8];
    float log_weights[HEADS];
    u32 blocks[BLOCKS_KEPT];
};

// The row's block of this rank, among those that it sees.
DEVICE u32 block_at(const AttentionArguments& a, u64 number, u32 complete, u32 rank) {
    if (complete <= BLOCKS_KEPT) return rank;
    return rank < BLOCKS_KEPT ? a.chosen[number * BLOCKS_KEPT + rank] : complete;
}

// How many of the row's first tiles the cores take. The whole block calls this.
template <int THREADS> DEVICE int count_core_tiles(const AttentionArguments& a, u64 number, const Row& row) {
    if (!has_cores(a, row)) return 0;
    int in_ram = 0;
    for (int first = 0; first < BLOCKS_KEPT / TILE_BLOCKS; first += THREADS) {
        const u32 last_rank = (first + threadIdx.x + 1) * TILE_BLOCKS - 1;
        const u32 block = block_at(a, number, (row.index + 1) / BLOCK_TOKENS, last_rank);
        in_ram += __syncthreads_count(last_rank < BLOCKS_KEPT && block < row.tokens_in_ram / BLOCK_TOKENS);
    }
    const int keys = max(in_ram * TILE_KEYS - row.link_keys, 0) * row.cores_share / WHOLE_SHARE;
    return (keys + TILE_KEYS / 2) / TILE_KEYS;
}

template <int THREADS> DEVICE void ask_cores(const AttentionArguments& a, u64 number, const Row& row, u32 blocks, Desk* desk) {
    const Words4* queries = (const Words4*)(a.queries + number * HEADS * HEAD_SIZE);
#pragma unroll 4
    for (int i = 2 * threadIdx.x; i < HEADS * HEAD_SIZE / 8; i += 2 * THREADS) {
        // Undoes `tile_order`.
        const Words4 low = queries[i], high = queries[i + 1];
        desk->queries[i] = {{low.at[0], low.at[2], high.at[0], high.at[2]}};
        desk->queries[i + 1] = {{low.at[1], low.at[3], high.at[1], high.at[3]}};
    }
#pragma unroll 4
    for (u32 rank = threadIdx.x; rank < blocks; rank += THREADS) desk->blocks[rank] = block_at(a, number, (row.index + 1) / BLOCK_TOKENS, rank);
    if (threadIdx.x == 0) *(volatile u32*)&desk->answered = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
        // After the barrier, this fence also orders the other threads' writes.
        __threadfence_system();
        *(volatile u32*)&desk->posted = a.layer << 16 | blocks;
        await_release(&desk->answered, 1, a.handshake);
    }
    __syncthreads();
}

// Leaves the cores' answer as the row's last partial sums, with no weight if they take no tiles. The whole block calls this.
template <int THREADS> DEVICE void attend_on_cores(const AttentionArguments& a, u64 number, const Row& row, int tiles) {
    Desk* desk = (Desk*)(a.desks + number * a.desk_bytes);
    if (tiles) ask_cores<THREADS>(a, number, row, tiles * TILE_BLOCKS, desk);

    // All reads cross the link together.
    constexpr int FOURS = HEADS * HEAD_SIZE / 4, ROUNDS = (FOURS + THREADS - 1) / THREADS, BATCH = ROUNDS < 16 ? ROUNDS : 16;
    auto partial_of = [&](int head) { return (number * HEADS + head) * a.partials_each + a.splits; };
#pragma unroll 1
    for (int first = threadIdx.x; first < FOURS; first += BATCH * THREADS) {
        Floats4 means[BATCH];
        float log_weights[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int four = min(first + i * THREADS, FOURS - 1);
            means[i] = {};
            if (tiles) means[i] = desk->means[four];
            log_weights[i] = tiles && four % (HEAD_SIZE / 4) == 0 ? desk->log_weights[four / (HEAD_SIZE / 4)] : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int value = 4 * (first + i * THREADS), head = value / HEAD_SIZE, column = value % HEAD_SIZE;
            if (head >= HEADS) continue;
            // Value by value, or AMD's compiler keeps the batch in memory.
            *(Floats4*)(a.partials + partial_of(head) * HEAD_SIZE + column) = {{means[i].at[0], means[i].at[1], means[i].at[2], means[i].at[3]}};
            const Floats2 weight = {{tiles ? __fdividef(log_weights[i] * 1.442695041f, a.scale) : -1e30f, tiles ? 1.0f : 0.0f}};
            if (column == 0) a.weights[partial_of(head)] = weight;
        }
    }
}
