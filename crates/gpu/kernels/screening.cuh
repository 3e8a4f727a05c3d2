// Drops the drafts that have missed too many experts in a step's first layers. `screening.rs` is the host's side.
#pragma once
#include "intrinsics.cuh"

// A layer's part in that.
enum ScreenRole : u32 { SCREEN_NONE, SCREEN_STARTS, SCREEN_COUNTS, SCREEN_DROPS };

// Among a step's tables.
struct Screen {
    u32 drafts;  // a bit for each row
    u32 most_misses;
};

// A bit for each draft that is past the limit, or follows such a one in its run. A warp calls this, a lane for each row.
DEVICE u32 dropped_rows(Screen screen, u32 own_misses) {
    const u32 past = __ballot_sync(ALL_LANES, own_misses > screen.most_misses) & screen.drafts;
    // The carry passes through the rest of a run, and ends at the next one's first row.
    return (((screen.drafts + past) ^ screen.drafts) | past) & screen.drafts;
}
