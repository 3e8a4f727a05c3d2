// What a block of `tiles_quantised.cu` has in shared memory, and how it gets there.
//
// Weights lie as they do on the card, a step of whole blocks at a time, and each warp fetches its own 32 rows. Inputs
// come a record at a time, and serve all warps.
#pragma once
#include "activations.cuh"
#include "tiles.cuh"

using F = FORMAT;
constexpr int THREADS = 32 * WARPS, ROWS = 32 * WARPS, TOKENS = 64;
constexpr int STEP = F::VALUES > 128 ? F::VALUES : 128, STEP_RECORDS = STEP / 128, RECORDS = (COLS + 127) / 128;
constexpr int ROW_BYTES = COLS / F::VALUES * F::BYTES, STEP_BYTES = STEP / F::VALUES * F::BYTES;
// A row's step starts this far, at most, into its first 16 bytes.
constexpr int SKEW = (ROW_BYTES | STEP_BYTES) % 16 ? 16 - ((ROW_BYTES | STEP_BYTES) & -(ROW_BYTES | STEP_BYTES)) : 0;
constexpr int ROW_CHUNKS = (STEP_BYTES + SKEW + 15) / 16;

// Then the next record arrives while this one is multiplied. Otherwise a step's records come together.
constexpr bool COPIES_IN_BACKGROUND = __CUDA_ARCH__ >= 800;
constexpr int BUFFERS = COPIES_IN_BACKGROUND ? 2 : STEP_RECORDS;
constexpr bool USES_SUMS = F::OFFSET && !F::SPLIT;
constexpr int HALVES = F::SPLIT ? 2 : 1, SCALE_PLANES = HALVES * (F::OFFSET ? 2 : 1);

// A line of 128 bytes is copied in one go only into a whole line, and else in four. So in place of padding, a token's
// halves of groups are shuffled, to keep eight tokens on different banks.
struct Inputs {
    Words4 halves[TOKENS][8];
    RecordScales scales[TOKENS];

    // `first` is a multiple of eight. It is added last, and so becomes a load's constant offset.
    DEVICE const Words4& half(int first, u32 token, u32 half) const { return (&halves[token][half ^ token % 8])[8 * first]; }
};

// Where a warp's lanes hand each other what they have decoded of a record.
union Exchange {
    Words4 halves[EXCHANGES_WORDS ? 16 : 1][9];
    Floats4 scales[SCALE_PLANES][8][5];  // of four rows: by plane, g and group
};

struct Shared {
    Inputs inputs[BUFFERS];
    // Row 4 g + r of a warp lies at [r][g]. An odd number of chunks keeps eight rows on different banks.
    Words4 weights[WARPS][4][8][ROW_CHUNKS | 1];
#if __CUDA_ARCH__ >= 750
    Exchange exchanges[WARPS];
#endif
    u32 input_rows[TOKENS], uses[TOKENS], output_chunks[TOKENS];
    alignas(16) u8 book[F::BOOK_BYTES + 16];
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the host sizes the launch");

// A group of 32 values within its block.
struct StagedGroup { F block; int s; };

// Of the warp's row 4 g + r.
DEVICE StagedGroup staged_group(const Shared& shared, u32 thread, u32 g, u32 r, u32 record, u32 group) {
    const u32 skew = SKEW ? (4 * g * ROW_BYTES + r * ROW_BYTES + record / STEP_RECORDS * STEP_BYTES) % 16 : 0;
    const u32 in_step = record % STEP_RECORDS * 4 + group;
    const u8* row = (const u8*)shared.weights[thread / 32][r][g] + (skew & ~3);
    return {view_block<F>(row, skew % 4 + 32 * in_step / F::VALUES * F::BYTES, shared.book), (int)(in_step % (F::VALUES / 32))};
}

// Only a row's last record can end early.
DEVICE bool has_group(u32 record, u32 group) { return COLS % 128 == 0 || group < COLS % 128 / 32 || record < RECORDS - 1; }

// Copies come in parts, to be spread among the products: a burst of them holds up the loads of every warp.
constexpr int PARTS = 4;

// Part r has the warp's rows 4 g + r. A lane keeps its place within a row, so that its addresses mostly differ by constants.
struct WeightsFetch {
    static constexpr int ROWS_AT_ONCE = 32 / ROW_CHUNKS, PART_COPIES = (8 + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    // Rows this far apart have the same skew.
    static constexpr int PERIOD = 16 / ((ROW_BYTES | 16) & -(ROW_BYTES | 16));
    const u8* stretch;
    Words4* to;
    u32 step, g, chunk, row;
    int rows_left;

    DEVICE WeightsFetch(Shared& shared, const TileParameters& p, u32 thread, const u8* weights, u32 first_row, u32 step) : step(step) {
        g = thread % 32 / ROW_CHUNKS, chunk = thread % 32 % ROW_CHUNKS, row = thread / 32 * 32 + 4 * g;
        stretch = weights + (u64)first_row * ROW_BYTES, to = shared.weights[thread / 32][0][0] + g * (ROW_CHUNKS | 1) + chunk;
        rows_left = (int)(p.rows - first_row - row);
    }

    template <class List> DEVICE void add_part(List& copies, int r, bool wanted) const {
#pragma unroll
        for (int first = 0; first < 8; first += ROWS_AT_ONCE) {
            const int later = 4 * first + r, like = later % PERIOD;
            const u32 at = (((row + like) * ROW_BYTES + step * STEP_BYTES) & ~15u) + 16 * chunk;
            const bool is_in_row = (SKEW == 0 && COLS % STEP == 0) || at < (row + like + 1) * ROW_BYTES;
            const bool exists = g < (8 - first < ROWS_AT_ONCE ? 8 - first : ROWS_AT_ONCE) && is_in_row && (WHOLE_BLOCKS || later < rows_left);
            copies.add_if(wanted && exists, to + (8 * r + first) * (ROW_CHUNKS | 1), stretch + at + (later - like) * ROW_BYTES);
        }
    }

    DEVICE void start_all() const {
        Copies<PARTS * PART_COPIES> copies;
#pragma unroll
        for (int part = 0; part < PARTS; part++) add_part(copies, part, true);
        copies.finish();
    }
};

// Eight threads take a token's bytes, and two its scales.
struct InputsFetch {
    static constexpr int TOKENS_AT_ONCE = THREADS / 8, ROUNDS = TOKENS / TOKENS_AT_ONCE, PART_ROUNDS = (ROUNDS + PARTS - 1) / PARTS;
    static constexpr int SCALE_ROUNDS = (2 * TOKENS + THREADS - 1) / THREADS, PART_COPIES = PART_ROUNDS + SCALE_ROUNDS;
    u32 thread, byte_chunks[ROUNDS], scale_chunks[SCALE_ROUNDS];

    DEVICE InputsFetch(const Shared& shared, const TileParameters& p, u32 thread) : thread(thread) {
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) byte_chunks[round] = bytes_chunk(shared.input_rows[round * TOKENS_AT_ONCE + thread / 8]) + thread % 8;
#pragma unroll
        for (int round = 0; round < SCALE_ROUNDS; round++) {
            scale_chunks[round] = scales_chunk(p.input_rows, shared.input_rows[(round * THREADS + thread) / 2 % TOKENS]) + thread % 2;
        }
    }

    template <class List> DEVICE void add_part(List& copies, int part, Inputs& inputs, const TileParameters& p, u32 tokens, u32 record) const {
        const Words4* chunks = (const Words4*)p.input + record_chunk(p.input_rows, record);
#pragma unroll
        for (int round = 0; round < SCALE_ROUNDS && part == 0; round++) {
            const u32 at = round * THREADS + thread;
            copies.add_if(at / 2 < tokens, (Words4*)inputs.scales + at, chunks + scale_chunks[round]);
        }
#pragma unroll
        for (int round = part * PART_ROUNDS; round < (part + 1) * PART_ROUNDS && round < ROUNDS; round++) {
            const u32 token = round * TOKENS_AT_ONCE + thread / 8;
            copies.add_if(token < tokens, inputs.halves[token] + (thread ^ token) % 8, chunks + byte_chunks[round]);
        }
    }

    DEVICE void start_all(Inputs& inputs, const TileParameters& p, u32 tokens, u32 record) const {
        Copies<ROUNDS + SCALE_ROUNDS> copies;
#pragma unroll
        for (int part = 0; part < PARTS; part++) add_part(copies, part, inputs, p, tokens, record);
        copies.finish();
    }
};
