// What the sampling kernels share. `sampling.rs` mirrors the structures. Needs VOCABULARY.
//
// `sample_groups` turns each logit into a key, which orders as the adjusted logit does, and sums up each group of
// tokens. `sample_token` then reads only the groups whose largest key matters.
#pragma once
#include "intrinsics.cuh"

constexpr u32 GROUP_TOKENS = 256, LANE_TOKENS = GROUP_TOKENS / 32;
constexpr u32 GROUPS = (VOCABULARY + GROUP_TOKENS - 1) / GROUP_TOKENS;
constexpr u32 SLICE_TOKENS = 8 * GROUP_TOKENS;
constexpr u32 SLICES = (VOCABULARY + SLICE_TOKENS - 1) / SLICE_TOKENS;
constexpr u32 MASK_WORDS = (VOCABULARY + 31) / 32;

// Summaries lie so that each thread of `sample_token` reads its own, and neighbouring groups go to different warps.
constexpr u32 SLOTS = (GROUPS + 1023) / 1024 * 1024;
DEVICE u32 swap_slot_and_group(u32 index) { return index / 1024 * 1024 + index % 32 * 32 + index / 32 % 32; }

constexpr u32 DROPPED = 0;               // the key of a masked token
constexpr u32 NOT_FINITE = 0xffffffffu;  // as a key, and as the token drawn

struct Draw {
    u64 seed;
    float temperature;
    u32 top_k;  // 0 keeps all
    float top_p, min_p;
    u32 is_masked, padding;
};

struct Adjustment { u32 token; float repeat, bias; };

struct alignas(16) Summary {
    u32 largest;  // key
    float mass;   // the sum of exp(logit - largest); only without top-k
    u64 winner;   // the best ticket before any cut; only without top-k
};

struct Parameters {
    u32* keys;           // [draws][VOCABULARY], the logits at first
    Summary* summaries;  // [draws][SLOTS]
    Draw* fetched_draws;  // what `fetch_draws` makes of the next two
    u32* fetched_starts;
    // In mapped memory:
    const Draw* draws;
    const u32* slice_starts;  // [draws][SLICES + 1], into `adjustments`
    const u32* masks;         // [draws][MASK_WORDS]
    const Adjustment* adjustments;
    u32* tokens;
};

// A barrier must follow.
DEVICE void load_draw(Draw& shared, const Draw* from) {
    if (threadIdx.x < sizeof(Draw) / 8) ((u64*)&shared)[threadIdx.x] = __ldcg((const u64*)from + threadIdx.x);
}

// Adding zero makes the two zeros equal.
DEVICE u32 key_of(float logit) { return float_order(__fadd_rn(logit, 0.0f)); }

DEVICE float logit_of(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu)); }

// How likely a token is next to the largest, which may be infinite.
DEVICE float weight(u32 key, u32 largest) { return key == largest ? 1.0f : expf(logit_of(key) - logit_of(largest)); }

// `gumbel` of `step.rs`.
DEVICE float gumbel(u64 seed, u32 token) {
    u64 z = seed + (token + 1ull) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return -logf(-logf(((u32)((z ^ z >> 31) >> 41) + 0.5f) / (1 << 23)));
}

// The largest ticket wins: the best score, and the lowest token among equals.
DEVICE u64 ticket(u32 score, u32 token) { return (u64)score << 32 | ~token; }

DEVICE u64 noisy_ticket(u32 key, u32 token, u64 seed) {
    return ticket(key_of(logit_of(key) + gumbel(seed, token)), token);
}

DEVICE u32 token_of(u64 ticket) { return ~(u32)ticket; }

DEVICE u64 warp_best(u64 ticket) {
    u32 score = warp_max_unsigned(ticket >> 32);
    return (u64)score << 32 | warp_max_unsigned(ticket >> 32 == score ? (u32)ticket : 0);
}
