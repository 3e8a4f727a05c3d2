// The card's copies of the blocks in RAM that decode steps have lately chosen. `sequences/block_cache.rs` is the host's side.
#pragma once
#include "intrinsics.cuh"

// Slots in a set: one for each lane.
constexpr u32 WAYS = 32;

struct Claim {
    u8* slot;       // null if this step wants all of the block's set
    bool is_found;  // else the caller fills the slot. Either way it holds the block once the kernel has ended.
};

// Among a step's tables.
struct BlockCache {
    const u8* pool;  // pages on the card lie from here to the tags
    // For each slot, its block's address over 16, and in the low 16 bits the last step that wanted it. The slots follow.
    u64* tags;
    u32 sets, slot_bytes, step, padding;

    DEVICE bool is_in_ram(const void* block) const { return block < pool || block >= tags; }

    // Finds the block in its set, or takes the slot there that has waited longest. The whole warp calls this.
    DEVICE Claim claim(const void* block) const {
        const u64 wanted = (u64)block << 12 | step;
        const u32 lane = threadIdx.x % 32, first = (((u64)block * 0x9e3779b97f4a7c15ull >> 32) * sets >> 32) * WAYS;
        // Goes round again only if another warp has changed the tag, which happens once in a step.
        while (sets) {
            const u64 tag = *(volatile u64*)(tags + first + lane);
            const u32 best = warp_max_unsigned((tag >> 16 == wanted >> 16 ? 1 << 16 : step - (u16)tag) * WAYS + lane);
            if (best < WAYS) break;
            const bool has_won = lane == best % WAYS && (tag == wanted || atomicCAS(tags + first + lane, tag, wanted) == tag);
            if (__any_sync(ALL_LANES, has_won)) {
                return {(u8*)(tags + sets * WAYS) + (u64)(first + best % WAYS) * slot_bytes, best / WAYS == 1 << 16};
            }
        }
        return {nullptr, false};
    }
};
