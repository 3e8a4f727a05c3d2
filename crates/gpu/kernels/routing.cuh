// The pieces from which `choose` routes a decode step, in one block of 256 threads.
//
// Defines: EXPERTS (E), USED (k).
#pragma once
#include "intrinsics.cuh"

constexpr int DECODE_USES = 16 * USED;
static_assert(DECODE_USES <= 256, "a thread and a byte for each use");

// An entry of the table is an expert's address on the card, or its address in pinned RAM plus IN_RAM, or IN_RAM alone.
constexpr u64 IN_RAM = 1;

// A slot that an expert may take as it comes over the link. In RAM that both sides see; an address of 0 marks none.
struct alignas(16) Vacancy {
    u64 address;
    u64 evicted_entry;  // the table's entry for the expert that holds the slot, once it has gone
    u32 evicted;        // 1 + that expert, or 0
    u32 taken_by;       // 1 + the expert that has taken the slot, or 0
    u64 slot;           // the host's
};

constexpr int VACANCIES = 16;

// On the card, for the whole of a step.
struct Handshake {
    u32 last_ticket;
    u32 awaited;  // the current layer's ticket, or 0 if the cores have no part in it
    u32 timed_out;
    u32 link_uses;
    u32 arrived, overdue;  // experts that were wanted after their copy had been promised
    u32 watched, answered; // the last ticket for which a block has watched the mailbox, and that it has seen there
};

// One warp picks a row's experts, best first. Lane `rank` returns that rank's expert and weight.
DEVICE void pick_experts(const float* logits, u32& expert, float& weight) {
    constexpr int EACH = (EXPERTS + 31) / 32;
    const u32 lane = threadIdx.x % 32;
    u32 keys[EACH], own_key = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) keys[i] = lane * EACH + i < EXPERTS ? max(float_order(logits[lane * EACH + i]), 1u) : 0;
#pragma unroll
    for (int rank = 0; rank < USED; rank++) {
        u32 local = 0, place = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) local = max(local, keys[i]);
        u32 best = warp_max_unsigned(local);
#pragma unroll
        for (int i = EACH - 1; i >= 0; i--) place = keys[i] == local ? i : place;
        u32 winner = __ffs(__ballot_sync(ALL_LANES, local == best)) - 1;
#pragma unroll
        for (int i = 0; i < EACH; i++) keys[i] = lane == winner && i == place ? 0 : keys[i];
        u32 picked = __shfl_sync(ALL_LANES, lane * EACH + place, winner);
        if (lane == rank) expert = picked, own_key = best;
    }
    float logit = __uint_as_float(own_key ^ (own_key >> 31 ? 0x80000000u : 0xffffffffu));
    float largest = __shfl_sync(ALL_LANES, logit, 0), share = lane < USED ? __expf(logit - largest) : 0;
    weight = __fdividef(share, warp_sum(share));
}

// The sum of `value` over the earlier threads, and over all. The whole block calls this, and meets at a barrier in it.
struct Prefix { u32 before, total; };

DEVICE Prefix block_prefix(u32 value, u32 (&by_warp)[8]) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 through = value;
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane >= step) through += earlier;
    }
    if (lane == 31) by_warp[warp] = through;
    __syncthreads();
    Prefix prefix = {through - value, 0};
#pragma unroll
    for (u32 other = 0; other < 8; other++) prefix.before += other < warp ? by_warp[other] : 0, prefix.total += by_warp[other];
    return prefix;
}

// A layer's vacancies that cost no expert which its rows want, the cheapest first.
struct Vacancies {
    Vacancy usable[VACANCIES];
    u32 places[VACANCIES], count;

    // Reading crosses the link, so it starts early.
    static DEVICE Vacancy own(const Vacancy* offered) { return offered && threadIdx.x < VACANCIES ? offered[threadIdx.x] : Vacancy{}; }

    // `wanted` is not 0 for an expert that must stay. A barrier follows.
    DEVICE void list(const Vacancy& own, const u32 (&wanted)[EXPERTS]) {
        if (threadIdx.x >= 32) return;
        const bool is_usable = own.address && !own.taken_by && !(own.evicted && wanted[own.evicted - 1]);
        const u32 all = __ballot_sync(ALL_LANES, is_usable), rank = __popc(all & ((1u << threadIdx.x) - 1));
        if (is_usable) usable[rank] = own, places[rank] = threadIdx.x;
        if (threadIdx.x == 0) count = __popc(all);
    }

    // Gives number `order`, which is below `count`, to an expert, and returns its address.
    DEVICE u64 take(u32 order, u32 expert, Vacancy* offered, u64* table) const {
        const Vacancy& vacancy = usable[order];
        offered[places[order]].taken_by = 1 + expert;
        if (vacancy.evicted) table[vacancy.evicted - 1] = vacancy.evicted_entry;
        return table[expert] = vacancy.address;
    }
};
