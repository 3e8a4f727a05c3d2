// How a step's rows reach their sequences' state. `rows.rs` mirrors this.
#pragma once
#include "intrinsics.cuh"

constexpr u32 PAGE_TOKENS = 256;

// A KV page has two parts, and a layer adds its own offset to each.
struct PagePlace {
    u8* body;   // on the card or in RAM. If odd: one past the start of the running layer's own part.
    u8* index;  // on the card
};

struct Row {
    u32 index;        // the token's place in its sequence; at 0 the recurrent state counts as zero
    u32 position[3];
    u32 run_rows;     // in a run's first row its length, in the others 0
    u32 is_tentative; // its run leaves the state to a commit
    const PagePlace* pages;
    u8* state;        // the sequence's recurrent state; a layer adds its own offset
    // So many of the sequence's first tokens lie where the cores can attend to them. Of the row's keys among those, the
    // cores take their share of all but `link_keys`.
    u32 tokens_in_ram;
    u16 link_keys, cores_share;
};

constexpr int WHOLE_SHARE = 256;
