// Quantised weights times 8-bit activations, for prompts, on matrix instructions where the card has them.
//
// Blocks go to shared memory as they lie on the card, and each warp decodes its 32 rows straight into matrix
// fragments, which then serve its 64 tokens.
//
// Defines: FORMAT, COLS, GROUPED, WARPS, STAGES, BLOCKS (on a multiprocessor), SHARED_BYTES, and WHOLE_BLOCKS if the rows
// are a multiple of a block's.
// `products/tiles.rs` chooses them.
#include "activations.cuh"
#include "tile_i8.cuh"
#include "tiles.cuh"

using F = FORMAT;
constexpr int THREADS = 32 * WARPS, ROWS = 32 * WARPS, TOKENS = 64;
constexpr int STEP = F::VALUES > 128 ? F::VALUES : 128, STEPS = (COLS + STEP - 1) / STEP, RECORDS = STEP / 128;
constexpr int ROW_BYTES = COLS / F::VALUES * F::BYTES, STEP_BYTES = STEP / F::VALUES * F::BYTES;
constexpr int INPUT_BYTES = (COLS + 127) / 128 * sizeof(Record);
// A row's step starts this far, at most, into its first 16 bytes.
constexpr int SKEW = (ROW_BYTES | STEP_BYTES) % 16 ? 16 - ((ROW_BYTES | STEP_BYTES) & -(ROW_BYTES | STEP_BYTES)) : 0;
constexpr int ROW_CHUNKS = (STEP_BYTES + SKEW + 15) / 16, RECORD_CHUNKS = sizeof(Record) / 16;

// Odd numbers of 16-byte chunks keep eight rows on different banks.
struct Stage {
    Words4 weights[ROWS][ROW_CHUNKS | 1];
    Words4 inputs[RECORDS][TOKENS][RECORD_CHUNKS | 1];
};

// Rows this far apart have the same skew.
constexpr int PERIOD = 16 / ((ROW_BYTES | 16) & -(ROW_BYTES | 16));
constexpr int ROWS_AT_ONCE = THREADS / ROW_CHUNKS < PERIOD ? PERIOD : THREADS / ROW_CHUNKS / PERIOD * PERIOD;
constexpr int PLACE_ROUNDS = (ROWS_AT_ONCE * ROW_CHUNKS + THREADS - 1) / THREADS;
constexpr int TOKENS_AT_ONCE = THREADS / RECORD_CHUNKS, TOKEN_ROUNDS = (TOKENS + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE;

// Kept here and not in registers, of which the sums leave few.
struct alignas(16) Task {
    const u8* weights;
    u32 tokens;
};

struct Shared {
    Stage stages[STAGES];
    Task task;
    // Where the tokens' inputs start, in 16 bytes, and in the order in which threads want them.
    u32 input_starts[TOKENS_AT_ONCE * TOKEN_ROUNDS], uses[TOKENS];
    alignas(16) u8 book[F::BOOK_BYTES + 16];
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the host sizes the launch");

// An integer sum that starts from START needs no conversion: as a float, its bits are ORIGIN + sum * UNIT. A group with
// two scales uses subnormal floats, whose origin is small enough to take off once for both halves.
constexpr int START = F::SPLIT ? 16 * 128 * F::BOUND : 0x4b400000;
constexpr float ORIGIN = F::SPLIT ? 0x1p-138f * F::BOUND : 0x1.8p23f;
// Scales are raised by LIFT, and results by 1 / (LIFT * UNIT).
constexpr float LIFT = F::SPLIT ? 0x1p100f : 1, RESTORE = F::SPLIT ? 0x1p49f : 1;

// A thread keeps its place within a row, so that its addresses differ by constants.
DEVICE void fetch(Shared& shared, const TileParameters& p, u32 item, u32 first_row, int step) {
    Stage& stage = shared.stages[item % STAGES];
    if (first_row < p.rows) {
        // A load from shared memory would wait for any copy before it, so all come first.
        const Task task = shared.task;
        const u32 thread = fresh_thread_index(), token = min(thread / RECORD_CHUNKS, TOKENS_AT_ONCE - 1u);
        u32 input_starts[TOKEN_ROUNDS];
#pragma unroll
        for (int round = 0; round < TOKEN_ROUNDS; round++) input_starts[round] = shared.input_starts[token * TOKEN_ROUNDS + round];
#pragma unroll
        for (int round = 0; round < PLACE_ROUNDS; round++) {
            const u32 place = round * THREADS + thread, row = place / ROW_CHUNKS, chunk = place % ROW_CHUNKS;
            const u32 at = ((row * ROW_BYTES + step * STEP_BYTES) & ~15u) + 16 * chunk;
            const bool inside = row < ROWS_AT_ONCE && ((SKEW == 0 && COLS % STEP == 0) || at < (row + 1) * ROW_BYTES);
            const int rows = (WHOLE_BLOCKS ? ROWS : (int)min(p.rows - first_row, (u32)ROWS)) - (int)row;
            const u8* from = task.weights + (u64)first_row * ROW_BYTES + at;
            Words4* to = &stage.weights[row][chunk];
            Copies<(ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE> copies;
            if (!inside) continue;
#pragma unroll
            for (int first = 0; first < ROWS; first += ROWS_AT_ONCE) {
                const bool is_sure = WHOLE_BLOCKS && first + ROWS_AT_ONCE <= ROWS;
                copies.add_if(is_sure || first < rows, to + first * (ROW_CHUNKS | 1), from + first * ROW_BYTES);
            }
            copies.finish();
        }
        if (thread < TOKENS_AT_ONCE * RECORD_CHUNKS) {
            const u32 chunk = thread - token * RECORD_CHUNKS;
            const int tokens = (GROUPED ? task.tokens : TOKENS) - token;
            const u8* input = p.input + (step * RECORDS * sizeof(Record) + 16 * chunk);
            Words4* to = &stage.inputs[0][token][chunk];
            Copies<TOKEN_ROUNDS * RECORDS> copies;
#pragma unroll
            for (int first = 0; first < TOKENS; first += TOKENS_AT_ONCE) {
                const u8* from = input + (u64)input_starts[first / TOKENS_AT_ONCE] * 16;
                const bool wanted = (!GROUPED && first + TOKENS_AT_ONCE <= TOKENS) || first < tokens;
#pragma unroll
                for (int r = 0; r < RECORDS; r++) copies.add_if(wanted, to + (r * TOKENS + first) * (RECORD_CHUNKS | 1), from + r * sizeof(Record));
            }
            copies.finish();
        }
    }
    copy_commit();
}

// Each gives `Sums`, `first_own_row` and `add_step`.
#if RDNA >= 3
#include "tiles_quantised_wmma.cuh"
#else
#include "tiles_quantised_words.cuh"
#endif

// `row` is the lane's first.
DEVICE void write_sums(const Shared& shared, const TileParameters& p, const Sums& sums, u32 row) {
    const u32 tokens = shared.task.tokens;
#if RDNA >= 3
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
        const u32 token = i / 8 * 16 + result_row(i % 8);
        const float results[2] = {sums[i / 8][0][i % 8], sums[i / 8][1][i % 8]};
        if (token < tokens) write_outputs<GROUPED, WHOLE_BLOCKS, 2, 16>(p, shared.uses[token], row, results);
    }
#else
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const u32 token = i / 2 * 8 + fresh_thread_index() % 4 * 2 + i % 2;
        const auto& tile = sums[i / 2];
        const float results[4] = {RESTORE * tile[0][i % 2], RESTORE * tile[0][2 + i % 2], RESTORE * tile[1][i % 2], RESTORE * tile[1][2 + i % 2]};
        if (token < tokens) write_outputs<GROUPED, WHOLE_BLOCKS>(p, shared.uses[token], row, results);
    }
#endif
}

// A block takes every gridDim.x-th stretch of rows, and asks for the next one's first step before it writes its sums.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) quantised_tiles(const TileParameters p) {
    static_assert(STAGES <= 2);
    Shared& shared = *(Shared*)shared_memory();
    const TileTokens<GROUPED, TOKENS> tokens(p, ROW_BYTES);
    if (tokens.count == 0) return;
    if (threadIdx.x == 0) shared.task = {tokens.weights, tokens.count};
    const u32 warp_row = threadIdx.x / 32 * 32, own_row = warp_row + first_own_row(threadIdx.x % 32);

    for (u32 token = threadIdx.x; token < TOKENS; token += THREADS) {
        u32 use = tokens.use(p, token);
        shared.uses[token] = use;
        shared.input_starts[token % TOKENS_AT_ONCE * TOKEN_ROUNDS + token / TOKENS_AT_ONCE] = use / p.uses_per_input * (INPUT_BYTES / 16);
    }
    __syncthreads();
    fetch_book<F, THREADS>(shared.book, p.book);
    if (STAGES > 1) fetch(shared, p, 0, blockIdx.x * ROWS, 0);

    u32 item = 0;
#pragma unroll 1
    for (u32 first_row = blockIdx.x * ROWS; first_row < p.rows; first_row += gridDim.x * ROWS) {
        Sums sums = {};
#pragma unroll 1
        for (int step = 0; step < STEPS; step++, item++) {
            if (STAGES > 1) copy_wait<0>();
            __syncthreads();
            const bool wraps = step + STAGES - 1 == STEPS;
            fetch(shared, p, item + STAGES - 1, first_row + (wraps ? gridDim.x * ROWS : 0), wraps ? 0 : step + STAGES - 1);
            if (STAGES == 1) {
                copy_wait<0>();
                __syncthreads();
            }
            if (!WHOLE_BLOCKS && first_row + warp_row >= p.rows) continue;
            const Stage& stage = shared.stages[item % STAGES];
#if RDNA >= 3
            add_step(sums, stage, shared.book, step, own_row, tokens.count);
#else
            if (GROUPED && tokens.count <= 16) {
                add_step<2>(sums, stage, shared.book, step, own_row);
            } else if (GROUPED && tokens.count <= 32) {
                add_step<4>(sums, stage, shared.book, step, own_row);
            } else {
                add_step<8>(sums, stage, shared.book, step, own_row);
            }
#endif
        }
        write_sums(shared, p, sums, first_row + own_row);
    }
}
