// What the attention kernels share. `mixer/attention/shape.rs` mirrors the layouts.
//
// Defines: HEADS, KV_HEADS, HEAD_SIZE (d), GATED, Q_NORM, K_NORM, ROPE_PAIRS, ROPE_HALVES; and for sparse attention
// INDEX_HEADS (else 0), INDEX_SIZE, BLOCK_TOKENS, BLOCKS_KEPT; and the sizes that the host expects.
#pragma once
#include "attention_cache.cuh"
#include "block_cache.cuh"
#include "handshake.cuh"
#include "rows.cuh"

// Query heads that share a KV head.
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int HEAD_STRIDE = HEAD_SIZE + ROW_PADDING;

// Places in a projected row.
constexpr int QUERY_WIDTH = GATED ? 2 * HEAD_SIZE : HEAD_SIZE;
constexpr int KEYS = HEADS * QUERY_WIDTH;
constexpr int VALUES = KEYS + KV_HEADS * HEAD_SIZE;
constexpr int INDEX_QUERIES = VALUES + KV_HEADS * HEAD_SIZE;

// A rotating pair's frequency in turns a position, as the sum of two floats, and the part of the position it follows.
struct alignas(16) Frequency { float high, low, component, padding; };

struct AttentionConstants {
    Frequency frequencies[ROPE_PAIRS];
    float q_norm[HEAD_SIZE];
    float k_norm[HEAD_SIZE];
#if INDEX_HEADS
    float index_q_norm[INDEX_SIZE];
    float index_k_norm[INDEX_SIZE];
#endif
};

// One layer's part of a page's body. Keys are as `spread` leaves them.
struct Page {
    CachedToken cache[KV_HEADS][PAGE_TOKENS];
#if INDEX_HEADS
    u16 raw_keys[PAGE_TOKENS][INDEX_SIZE];         // kept for all, so that a sequence can be cut anywhere
    u32 positions[PAGE_TOKENS / BLOCK_TOKENS][4];  // of each block's first token
#endif
};
static_assert(sizeof(Page) == PAGE_BYTES);

// A row's keys are cut into tiles, and tile j belongs to split j mod `splits`: a matter of position alone.
struct AttentionArguments {
    const Row* rows;
    const float* projected;
    float* out;
    const AttentionConstants* constants;
    u64 page_offset;
    u64 index_offset;
    u16* queries;        // rows x H x d, in tile order
    float* partials;     // rows x H x partials_each x d: weighted sums of values
    Floats2* weights;    // for each of those: the largest score, and the sum of weights relative to it
    u16* index_queries;  // rows x INDEX_HEADS x INDEX_SIZE
    float* scores;       // rows x score_stride
    u32* chosen;         // rows x BLOCKS_KEPT, rising
    const CachedToken** places;     // rows x KV_HEADS x (BLOCKS_KEPT + 1): where those and the unfinished one lie
    const BlockCache* block_cache;  // null unless a decode step has pages in RAM. Only then are `places` listed.
    u8* desks;           // null unless the cores may take part
    Handshake* handshake;
    u32 desk_bytes;
    u32 layer;
    u32 count;
    u32 stride;
    u32 splits;
    u32 score_stride;
    float epsilon;
    float scale;         // times log2(e)
    u32 decoding;
    u32 partials_each;   // those of the splits, and with desks then the cores'
};

DEVICE bool has_cores(const AttentionArguments& a, const Row& row) { return INDEX_HEADS && a.desks && row.tokens_in_ram; }

DEVICE Page* page_of(const AttentionArguments& a, const PagePlace* pages, u32 token) {
    u8* body = pages[token / PAGE_TOKENS].body;
    return (Page*)((u64)body & 1 ? body - 1 : body + a.page_offset);
}

DEVICE CachedToken* cached_token(const AttentionArguments& a, const PagePlace* pages, int kv_head, u32 token) {
    return page_of(a, pages, token)->cache[kv_head] + token % PAGE_TOKENS;
}

#if INDEX_HEADS
// A layer's part of a page's index is the keys of its complete blocks, each in tile order.
DEVICE u16* pooled_key(const AttentionArguments& a, const PagePlace* pages, u32 block) {
    constexpr u32 PAGE_BLOCKS = PAGE_TOKENS / BLOCK_TOKENS;
    return (u16*)(pages[block / PAGE_BLOCKS].index + a.index_offset) + block % PAGE_BLOCKS * INDEX_SIZE;
}

DEVICE const CachedToken** place_of(const AttentionArguments& a, u64 number, int kv_head, u32 rank) {
    return a.places + (number * KV_HEADS + kv_head) * (BLOCKS_KEPT + 1) + rank;
}
#endif

// How many tokens the one at `index` attends to.
DEVICE u32 visible_tokens(u32 index) {
#if INDEX_HEADS
    return min(index + 1, BLOCKS_KEPT * BLOCK_TOKENS + (index + 1) % BLOCK_TOKENS);
#else
    return index + 1;
#endif
}

// Tile order puts side by side the two words that a lane takes from a row of a `Tile`.
DEVICE int tile_order(int word) { return (word & ~7) | word % 4 * 2 | word / 4 % 2; }

// A tile from global memory, given the lane's two rows in tile order.
DEVICE Tile load_ordered_tile(const u16* upper, const u16* lower) {
    Words2 first = ((const Words2*)upper)[lane_member()], second = ((const Words2*)lower)[lane_member()];
    return {{first.at[0], second.at[0], first.at[1], second.at[1]}};
}
