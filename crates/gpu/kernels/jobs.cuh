// Work lists for products grouped by expert. A use is one expert for one row: row * k + rank.
#pragma once
#include "intrinsics.cuh"

// In decode steps: an expert and up to four of its uses. The list has a place for each use, and ends with empty ones.
struct alignas(16) Job {
    u64 address;
    u32 count;
    u8 uses[4];
    u64 keep_at;  // if set, a slot to which the products copy the expert as it comes over the link
    u16 listed;   // the places that are not empty
    u16 heavy;    // the first of those, whose experts have several uses
    u32 is_in_ram;
};

// Reads past the multiprocessor's own cache, which may hold an earlier layer's jobs.
DEVICE Job load_job(const Job* from) {
    const u64 address = __ldcg((const u64*)from), rest = __ldcg((const u64*)from + 1), keep_at = __ldcg((const u64*)from + 2);
    const u64 last = __ldcg((const u64*)from + 3);
    return {address, (u32)rest, {(u8)(rest >> 32), (u8)(rest >> 40), (u8)(rest >> 48), (u8)(rest >> 56)}, keep_at, (u16)last, (u16)(last >> 16), (u32)(last >> 32)};
}

// In prompts: an expert and a stretch of the list of uses sorted by expert.
struct alignas(16) Batch {
    u64 address;
    u32 first, count;
};
