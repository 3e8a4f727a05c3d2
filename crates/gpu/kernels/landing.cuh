// Experts that the host copies to the card on a guess, two layers before they are wanted. `experts/guesses.rs` is the host's side.
#pragma once
#include "intrinsics.cuh"

constexpr int LANDING_PLACES = 16;

// A copy that the host has queued. Its low 16 bits are 1 + the expert, the next 16 the microseconds for which it may
// be awaited, and the high half is a number, which follows the layer's experts to the card.
typedef u64 Promise;

DEVICE bool has_landed(Promise promise, const u32* number) { return *(const volatile u32*)number == promise >> 32; }

// One for each layer, in RAM that both sides see. The host clears it between steps.
struct Board {
    Promise promises[LANDING_PLACES];
    u32 report, padding[15];  // `board_report`
    u32 guesses[320];         // for each row and each of GUESSED ranks, 1 + the expert that is likely to have it
};

// What the layer that guesses waits for: whether promised copies and the cores, and experts that it reads over the link.
// The guesses of `dropped` rows are void.
DEVICE u32 board_report(bool awaits_copies, bool has_cores, u32 over_link, u32 dropped) {
    return 1 | has_cores << 1 | awaits_copies << 2 | over_link << 8 | dropped << 16;
}

// A layer's promises, in shared memory.
struct Promises {
    Promise words[LANDING_PLACES];

    // The last threads of 256 have one each.
    static DEVICE u32 own_place() { return threadIdx.x - (256 - LANDING_PLACES); }
    static DEVICE bool has_own(const Board* board) { return board && own_place() < LANDING_PLACES; }

    static DEVICE Promise own(const Board* board) { return has_own(board) ? *(const volatile Promise*)(board->promises + own_place()) : 0; }
    static DEVICE u32 last_landed(const Board* board, const u32* number) { return has_own(board) ? *(const volatile u32*)number : 0; }

    // Says whether any had not landed. The whole block calls this, and meets at a barrier in it.
    DEVICE bool list(Promise own, u32 landed) {
        if (own_place() < LANDING_PLACES) words[own_place()] = own;
        return __syncthreads_count(own && own >> 32 != landed);
    }

    // LANDING_PLACES if the expert is not promised.
    DEVICE u32 place_of(u32 expert) const {
        u32 place = LANDING_PLACES;
#pragma unroll
        for (u32 i = 0; i < LANDING_PLACES; i++) place = (u16)words[i] == 1 + expert ? i : place;
        return place;
    }

    // False if the copy is overdue. The expert can still be read from RAM.
    DEVICE bool await(u32 place, const u32* landed) const {
        const u64 end = nanoseconds() + 1000 * (u64)(u16)(words[place] >> 16);
        while (!has_landed(words[place], landed)) {
            if (nanoseconds() > end) return false;
        }
        return true;
    }
};
