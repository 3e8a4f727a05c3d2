// Draws tokens, to the contract of `Draw` in `step.rs`.
#include "sample.cuh"

constexpr u32 SLICE_THREADS = SLICE_TOKENS / LANE_TOKENS;

DEVICE float adjust(float logit, Adjustment by) {
    return __fadd_rn(logit > 0 ? logit / by.repeat : __fmul_rn(logit, by.repeat), by.bias);
}

// Brings what every block of `sample_groups` reads, since hundreds of small reads would queue for the link.
// Only an earlier step has read what it writes, so it need not wait first. Grid: draws.
extern "C" __global__ void __launch_bounds__(128) fetch_draws(const Parameters p) {
    if (threadIdx.x < sizeof(Draw) / 8) ((u64*)(p.fetched_draws + blockIdx.x))[threadIdx.x] = ((const u64*)(p.draws + blockIdx.x))[threadIdx.x];
    for (u32 i = blockIdx.x * (SLICES + 1) + threadIdx.x; i < (blockIdx.x + 1) * (SLICES + 1); i += 128) p.fetched_starts[i] = p.slice_starts[i];
    await_earlier_kernels();
}

// Grid: slices x draws. A warp takes a group.
extern "C" __global__ void __launch_bounds__(SLICE_THREADS) sample_groups(const Parameters p) {
    __shared__ Draw draw;
    __shared__ u32 adjusted_range[2], mask[SLICE_TOKENS / 32];
    __shared__ float slice[SLICE_TOKENS];
    const u32 t = threadIdx.x, row = blockIdx.y, start = blockIdx.x * SLICE_TOKENS;
    const u32 group = start / GROUP_TOKENS + t / 32, first = group * GROUP_TOKENS + t % 32;

    await_earlier_kernels();
    load_draw(draw, p.fetched_draws + row);
    if (t / 2 == 16) adjusted_range[t % 2] = p.fetched_starts[row * (SLICES + 1) + blockIdx.x + t % 2];
    __syncthreads();
    if (t < SLICE_TOKENS / 32) {
        const u32 word = start / 32 + t;
        mask[t] = draw.is_masked && word < MASK_WORDS ? p.masks[row * MASK_WORDS + word] : ~0u;
    }
    u32 next = adjusted_range[0] + t;
    Adjustment adjustment = next < adjusted_range[1] ? p.adjustments[next] : Adjustment{};
    __syncthreads();

    u32* const row_keys = p.keys + (u64)row * VOCABULARY;
    float logits[LANE_TOKENS];
    bool is_finite = true;
#pragma unroll
    for (u32 i = 0; i < LANE_TOKENS; i++) {
        logits[i] = first + 32 * i < VOCABULARY ? __uint_as_float(row_keys[first + 32 * i]) : 0.0f;
        is_finite &= isfinite(logits[i]);
    }
    if (adjusted_range[0] < adjusted_range[1]) {
#pragma unroll
        for (u32 i = 0; i < LANE_TOKENS; i++) slice[first - start + 32 * i] = logits[i];
        __syncthreads();
        while (next < adjusted_range[1]) {
            slice[adjustment.token - start] = adjust(slice[adjustment.token - start], adjustment);
            if ((next += SLICE_THREADS) < adjusted_range[1]) adjustment = p.adjustments[next];
        }
        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < LANE_TOKENS; i++) logits[i] = slice[first - start + 32 * i];
    }

    const bool is_greedy = draw.temperature == 0;
    u32 keys[LANE_TOKENS];
    Summary summary{};
#pragma unroll
    for (u32 i = 0; i < LANE_TOKENS; i++) {
        const u32 token = first + 32 * i;
        const bool is_allowed = token < VOCABULARY && mask[(token - start) / 32] >> t % 32 & 1;
        is_finite &= !isnan(logits[i]);
        keys[i] = is_allowed ? key_of(is_greedy ? logits[i] : logits[i] / draw.temperature) : DROPPED;
        summary.largest = max(summary.largest, keys[i]);
        if (is_greedy) summary.winner = max(summary.winner, ticket(keys[i], token));
        else if (token < VOCABULARY) row_keys[token] = keys[i];
    }
    summary.largest = warp_max_unsigned(is_finite ? summary.largest : NOT_FINITE);
    if (!is_greedy && !draw.top_k) {
#pragma unroll
        for (u32 i = 0; i < LANE_TOKENS; i++) {
            if (keys[i] == DROPPED) continue;
            summary.mass += weight(keys[i], summary.largest);
            summary.winner = max(summary.winner, noisy_ticket(keys[i], first + 32 * i, draw.seed));
        }
        summary.mass = warp_sum(summary.mass);
    }
    summary.winner = warp_best(summary.winner);
    if (t % 32 == 0 && group < GROUPS) p.summaries[row * SLOTS + swap_slot_and_group(group)] = summary;
}

constexpr u32 THREADS = 1024, OWN_GROUPS = SLOTS / THREADS;

// Probability is summed in fixed point, so that no order of work changes a sum.
static_assert(VOCABULARY < 1 << 22, "the sum must fit 64 bits");
DEVICE u64 fixed_point(float mass) { return __float2ull_rn(mass * (float)(1ull << 42)); }

DEVICE u64 warp_total(u64 value) {
#pragma unroll
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// Every thread gets the result.
template <u64 (*WARP_REDUCE)(u64)> DEVICE u64 block_reduce(u64 value) {
    __shared__ u64 partial[THREADS / 32];
    value = WARP_REDUCE(value);
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    return WARP_REDUCE(partial[threadIdx.x % 32]);
}

// The k-th largest of the keys that `visit` gives, a byte at a time. It is 0 if there are fewer.
template <class Visit> DEVICE u32 kth_largest(u32 k, Visit visit) {
    __shared__ u32 counts[4][256];
    const u32 lane = threadIdx.x % 32;
    __syncthreads();
    counts[threadIdx.x / 256][threadIdx.x % 256] = 0;
    __syncthreads();
    u32 found = 0;
#pragma unroll 1
    for (int byte = 3; byte >= 0; byte--) {
        visit([&](u32 key, u32) {
            if ((key ^ found) >> 8 * byte < 256) atomicAdd(&counts[byte][key >> 8 * byte & 255], 1u);
        });
        __syncthreads();
        // Every warp finds the digit for itself. A lane takes eight, the largest first.
        u32 own[8], own_total = 0;
#pragma unroll
        for (u32 i = 0; i < 8; i++) own_total += own[i] = counts[byte][255 - 8 * lane - i];
        u32 through = own_total;
#pragma unroll
        for (u32 step = 1; step < 32; step *= 2) {
            const u32 before = __shfl_up_sync(ALL_LANES, through, step);
            if (lane >= step) through += before;
        }
        const u32 holders = __ballot_sync(ALL_LANES, through >= k);
        if (!holders) return 0;
        u32 above = through - own_total, skipped = 0;
#pragma unroll
        for (u32 i = 0; i < 7; i++)
            if (skipped == i && above + own[i] < k) above += own[i], skipped++;
        found |= __shfl_sync(ALL_LANES, 255 - 8 * lane - skipped, __ffs(holders) - 1) << 8 * byte;
        k -= __shfl_sync(ALL_LANES, above, __ffs(holders) - 1);
    }
    return found;
}

// A row's tokens, spread over the block. Its methods are called by all threads together.
struct Tokens {
    const u32* keys;
    u32 group_largest[OWN_GROUPS];
    bool is_gathered;
    u32 own_key, own_token;

    // Calls `take(key, token)` for each token whose key is at least `floor`, which is above DROPPED.
    template <class Take> DEVICE void each(u32 floor, Take take) const {
        if (is_gathered) {
            if (own_key >= floor) take(own_key, own_token);
            return;
        }
#pragma unroll
        for (u32 round = 0; round < OWN_GROUPS; round++) {
            for (u32 rest = __ballot_sync(ALL_LANES, group_largest[round] >= floor); rest; rest &= rest - 1) {
                const u32 group = swap_slot_and_group(round * THREADS + threadIdx.x / 32 * 32 + __ffs(rest) - 1);
                const u32 first = group * GROUP_TOKENS + threadIdx.x % 32;
                u32 read[LANE_TOKENS];
#pragma unroll
                for (u32 i = 0; i < LANE_TOKENS; i++)
                    read[i] = first + 32 * i < VOCABULARY ? keys[first + 32 * i] : DROPPED;
#pragma unroll
                for (u32 i = 0; i < LANE_TOKENS; i++)
                    if (read[i] >= floor) take(read[i], first + 32 * i);
            }
        }
    }

    // If few enough tokens reach `floor`, gives each to a thread. No lower floor may be asked for afterwards.
    DEVICE void gather(u32 floor) {
        __shared__ u32 count;
        __shared__ Words2 gathered[THREADS];
        if (threadIdx.x == 0) count = 0;
        gathered[threadIdx.x] = {{DROPPED, 0}};
        __syncthreads();
        each(floor, [&](u32 key, u32 token) {
            const u32 place = atomicAdd(&count, 1u);
            if (place < THREADS) gathered[place] = {{key, token}};
        });
        __syncthreads();
        is_gathered = count <= THREADS;
        own_key = gathered[threadIdx.x].at[0], own_token = gathered[threadIdx.x].at[1];
    }

    // The least key that top-k keeps.
    DEVICE u32 keep_top(u32 k) {
        // k groups hold a key this large, so the k-th largest is no smaller.
        const u32 floor = max(DROPPED + 1, kth_largest(k, [&](auto take) {
#pragma unroll
            for (u32 round = 0; round < OWN_GROUPS; round++) take(group_largest[round], 0);
        }));
        gather(floor);
        return max(floor, kth_largest(k, [&](auto take) { each(floor, take); }));
    }

    DEVICE u64 mass(u32 floor, u32 largest) const {
        u64 sum = 0;
        each(floor, [&](u32 key, u32) { sum += fixed_point(weight(key, largest)); });
        return block_reduce<warp_total>(sum);
    }

    DEVICE u64 winner(u32 floor, u64 seed) const {
        u64 best = 0;
        each(floor, [&](u32 key, u32 token) { best = max(best, noisy_ticket(key, token, seed)); });
        return block_reduce<warp_best>(best);
    }
};

DEVICE u32 choose(const Draw& draw, const u32* keys, const Summary* summaries) {
    Tokens tokens{keys};
    float group_mass[OWN_GROUPS];
    u64 winner = 0, best_group = 0;
#pragma unroll
    for (u32 round = 0; round < OWN_GROUPS; round++) {
        const u32 slot = round * THREADS + threadIdx.x;
        const Summary summary = swap_slot_and_group(slot) < GROUPS ? summaries[slot] : Summary{};
        tokens.group_largest[round] = summary.largest, group_mass[round] = summary.mass;
        best_group = max(best_group, ticket(summary.largest, token_of(summary.winner)));
        winner = max(winner, summary.winner);
    }
    best_group = block_reduce<warp_best>(best_group);
    const u32 largest = best_group >> 32;
    if (largest == NOT_FINITE || largest == DROPPED) return NOT_FINITE;
    if (draw.temperature == 0) return token_of(best_group);

    const bool cuts_by_mass = draw.top_p < 1;
    u64 total = 0;
    if (draw.top_k) {
        const u32 floor = tokens.keep_top(draw.top_k);
        if (cuts_by_mass) total = tokens.mass(floor, largest);
        winner = tokens.winner(floor, draw.seed);
    } else {
#pragma unroll
        for (u32 round = 0; round < OWN_GROUPS; round++)
            if (group_mass[round] > 0)
                total += fixed_point(group_mass[round] * weight(tokens.group_largest[round], largest));
        if (cuts_by_mass) total = block_reduce<warp_total>(total);
        winner = block_reduce<warp_best>(winner);
    }

    // The thresholds of top-p and min-p are never computed. If they cut the winner, they cut all smaller keys too, so
    // the best ticket among the larger keys is tried next. The first try stands about as often as top-p says.
    for (;;) {
        const u32 key = keys[token_of(winner)];
        if (key == largest) break;
        const bool is_likely = weight(key, largest) >= draw.min_p;
        if (is_likely && (!cuts_by_mass || tokens.mass(key + 1, largest) < (double)draw.top_p * total)) break;
        winner = tokens.winner(key + 1, draw.seed);
    }
    return token_of(winner);
}

// Grid: draws.
extern "C" __global__ void __launch_bounds__(THREADS) sample_token(const Parameters p) {
    __shared__ Draw draw;
    load_draw(draw, p.fetched_draws + blockIdx.x);
    __syncthreads();
    await_earlier_kernels();
    const u32 token = choose(draw, p.keys + (u64)blockIdx.x * VOCABULARY, p.summaries + blockIdx.x * SLOTS);
    if (threadIdx.x == 0) p.tokens[blockIdx.x] = token;
}
