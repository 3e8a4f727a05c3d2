// Drops the drafts that keep missing too many experts. `screening.rs` is the host's side.
#pragma once
#include "intrinsics.cuh"

// A layer's part in that.
enum ScreenRole : u32 { SCREEN_NONE, SCREEN_STARTS, SCREEN_GOES_ON };

// Among a step's tables.
struct Screen {
    u32 drafts;       // a bit for each row
    float most_rate;  // of misses a layer
    u32 most_layers;  // after which dropping saves too little
};

// In a dropped row's routing.
constexpr u32 NO_EXPERT = ~0u;

// A row's misses, apart from those that an earlier row has too. A layer that is guessed at counts as guessed, and so earlier.
struct alignas(8) RowMisses {
    u16 misses, layers;
    float least_rate;  // the highest that it has been sure to have at least

    DEVICE RowMisses after(u32 more, u32 more_layers, Screen screen) const {
        // The rate of which this count lies 1.5 standard deviations above the mean.
        const float root = sqrtf(misses + more + 0.5625f) - 0.75f, rate = root * root / (layers + more_layers);
        return {(u16)(misses + more), (u16)(layers + more_layers), layers < screen.most_layers ? fmaxf(least_rate, rate) : least_rate};
    }
};

// A bit for each draft that is past the limit, or follows such a one in its run. A warp calls this, a lane for each row.
DEVICE u32 dropped_rows(Screen screen, RowMisses own) {
    const u32 past = __ballot_sync(ALL_LANES, own.least_rate > screen.most_rate) & screen.drafts;
    // The carry passes through the rest of a run, and ends at the next one's first row.
    return (((screen.drafts + past) ^ screen.drafts) | past) & screen.drafts;
}

// Past the multiprocessor's own cache.
DEVICE RowMisses load_misses(const RowMisses* from) {
    const u64 word = __ldcg((const u64*)from);
    return {(u16)word, (u16)(word >> 16), __uint_as_float(word >> 32)};
}
