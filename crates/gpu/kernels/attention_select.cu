// Lists each row's BLOCKS_KEPT best blocks in rising order, preferring the earlier among equals. A block for each row.
//
// No score is negative, so their bits order them. Histograms find the last kept score digit by digit, until the digits
// tell it from the next.
//
// A long row is read only once. It is cut into groups of neighbouring blocks, and the best blocks all lie in the
// BLOCKS_KEPT groups with the best peaks. So two short selections replace a long one.
//
// Defines: MOST_GROUPS, at least twice BLOCKS_KEPT and a multiple of 4.
#include "attention.cuh"
#include "prefix.cuh"

constexpr int WARPS = 16;
constexpr int THREADS = 32 * WARPS;
// Four for each thread, for digits of 11 bits.
constexpr int BINS = 4 * THREADS;
// Fours of scores that a thread loads before it uses one.
constexpr int BATCH = 2, PEAK_BATCH = 8;

struct alignas(16) Shared {
    u32 bins[BINS];
    u32 peaks[MOST_GROUPS];
    u32 warp_totals[WARPS];
    u32 digit, wanted, in_bin, padding;
    u32 kept_groups[BLOCKS_KEPT];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Without its sign, so that -0 is 0.
DEVICE u32 score_bits(const Words4& four, int i) { return four.at[i] & 0x7fffffffu; }

// `count` places: the scores themselves, or those in the listed groups of 2^shift. None under `least` can be kept.
struct Candidates {
    const u32* scores;
    const u32* groups;
    u32 shift, count, least;

    DEVICE u32 index(u32 place) const { return groups ? groups[place >> shift] << shift | (place & ((1 << shift) - 1)) : place; }

    // Calls `visit(index, bits)` for a thread's own stretch of the places, in order.
    template <typename Visit> DEVICE void each(Visit visit) const {
        const u32 stretch = (count + 4 * THREADS - 1) / (4 * THREADS) * 4, end = min(count, (threadIdx.x + 1) * stretch);
#pragma unroll 1
        for (u32 place = threadIdx.x * stretch; place < end; place += 4 * BATCH) {
            u32 starts[BATCH];
            Words4 fours[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                starts[i] = index(place + 4 * i < end ? place + 4 * i : place);
                fours[i] = *(const Words4*)(scores + starts[i]);
            }
#pragma unroll
            for (int i = 0; i < 4 * BATCH; i++) {
                const u32 bits = score_bits(fours[i / 4], i % 4);
                if (place + i < end && bits >= least) visit(starts[i / 4] + i % 4, bits);
            }
        }
    }
};

// Lists the indices of the BLOCKS_KEPT best in `kept`, and returns a score that they all reach. The bins are clear,
// before and after.
DEVICE u32 keep_best(Shared& shared, const Candidates& candidates, u32* kept) {
    // Of the scores that agree with `last` in the `known` bits, the best `wanted` are kept.
    u32 last = 0, known = 0, wanted = BLOCKS_KEPT;
#pragma unroll 1
    for (int shift = 20; shift >= 0; shift -= 10) {
        candidates.each([&](u32, u32 bits) {
            if ((bits & known) == last) atomicAdd(&shared.bins[(bits & ~known) >> shift], 1u);
        });
        __syncthreads();
        // Thread 0 has the highest bins.
        const u32 first_bin = BINS - 4 * (threadIdx.x + 1);
        const Words4 own = *(Words4*)(shared.bins + first_bin);
        *(Words4*)(shared.bins + first_bin) = {};
        u32 above = block_prefix(own.at[0] + own.at[1] + own.at[2] + own.at[3], shared.warp_totals).before;
#pragma unroll
        for (int i = 3; i >= 0; i--) {
            if (above < wanted && wanted <= above + own.at[i]) {
                shared.digit = first_bin + i, shared.wanted = wanted - above, shared.in_bin = own.at[i];
            }
            above += own.at[i];
        }
        __syncthreads();
        last |= shared.digit << shift, known = ~0u << shift, wanted = shared.wanted;
        if (shared.in_bin == wanted) break;
    }

    // Twelve bits count the better ones, and the others those that are equal as far as is known.
    u32 better = 0, equal = 0;
    candidates.each([&](u32, u32 bits) { better += (bits & known) > last, equal += (bits & known) == last; });
    const u32 before = block_prefix(better | min(equal, wanted) << 12, shared.warp_totals).before;
    equal = before >> 12;
    u32 rank = (before & 0xfff) + min(equal, wanted);
    candidates.each([&](u32 index, u32 bits) {
        if ((bits & known) > last || ((bits & known) == last && equal++ < wanted)) kept[rank++] = index;
    });
    return last;
}

// For groups of 2^shift blocks. The peaks are clear.
DEVICE void find_peaks(Shared& shared, const u32* scores, u32 blocks, int shift) {
    const u32 whole = blocks & ~3u;
#pragma unroll 1
    for (u32 first = 4 * threadIdx.x; first < whole; first += 4 * PEAK_BATCH * THREADS) {
        // Past the end a thread takes its first four again.
        auto block = [&](int i) { return first + 4 * i * THREADS < whole ? first + 4 * i * THREADS : first; };
        Words4 fours[PEAK_BATCH];
#pragma unroll
        for (int i = 0; i < PEAK_BATCH; i++) fours[i] = *(const Words4*)(scores + block(i));
#pragma unroll
        for (int i = 0; i < PEAK_BATCH; i++) {
            const Words4& four = fours[i];
            atomicMax(&shared.peaks[block(i) >> shift], max(max(score_bits(four, 0), score_bits(four, 1)), max(score_bits(four, 2), score_bits(four, 3))));
        }
    }
    if (whole + threadIdx.x < blocks) atomicMax(&shared.peaks[whole >> shift], scores[whole + threadIdx.x] & 0x7fffffffu);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_select(AttentionArguments a) {
    Shared& shared = *(Shared*)shared_memory();
    const u64 row = blockIdx.x;
    const u32 blocks = (a.rows[row].index + 1) / BLOCK_TOKENS;
    for (u32 i = threadIdx.x; i < MOST_GROUPS / 4; i += THREADS) ((Words4*)shared.peaks)[i] = {};
    ((Words4*)shared.bins)[threadIdx.x] = {};
    __syncthreads();
    await_earlier_kernels();
    if (blocks <= BLOCKS_KEPT) return;

    const u32* scores = (const u32*)a.scores + row * a.score_stride;
    // The least groups that are few enough. Groups of two would leave as much to do as they save.
    const u32 shift = 32 - __clz((blocks - 1) / MOST_GROUPS);
    Candidates candidates = {scores, nullptr, 0, blocks, 0};
    if (shift >= 2) {
        find_peaks(shared, scores, blocks, shift);
        candidates = {shared.peaks, nullptr, 0, ((blocks - 1) >> shift) + 1, 0};
    }
    // A loop, so that the kernel holds `keep_best` only once.
#pragma unroll 1
    for (bool among_peaks = shift >= 2;; among_peaks = false) {
        __syncthreads();
        const u32 least = keep_best(shared, candidates, among_peaks ? shared.kept_groups : a.chosen + row * BLOCKS_KEPT);
        if (!among_peaks) break;
        __syncthreads();
        const u32 in_last = min(1u << shift, blocks - (shared.kept_groups[BLOCKS_KEPT - 1] << shift));
        candidates = {scores, shared.kept_groups, shift, ((BLOCKS_KEPT - 1) << shift) + in_last, least};
    }
}
