// How kernels wait for the cores.
#pragma once
#include "screening.cuh"

// On the card, for the whole of a step.
struct Handshake {
    u32 last_ticket;
    u32 awaited;  // the current layer's ticket, or 0 if the cores have no part in it
    u32 timed_out;
    u32 link_uses;
    u32 arrived, overdue;  // experts that were wanted after their copy had been promised
    u32 watched, answered; // the last ticket for which a block has watched the mailbox, and that it has seen there
    u32 found_blocks, missed_blocks;  // in the block cache
    u32 dropped_rows, padding;        // as of the last layer that has chosen
    RowMisses rows[16];
};

// Windows resets a card that is busy for two seconds.
constexpr u64 PATIENCE_NS = 1000000000;

// Waits until `word` is released here, or else voids the step, in which no kernel waits from then on.
DEVICE void await_release(const u32* at, u32 word, Handshake* handshake) {
    const u64 start = nanoseconds();
    while (!is_released(at, word) && !*(volatile u32*)&handshake->timed_out) {
        if (nanoseconds() - start > PATIENCE_NS) *(volatile u32*)&handshake->timed_out = 1;
    }
}
