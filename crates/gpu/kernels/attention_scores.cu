// The indexer's score of every complete block, for the rows that cannot keep them all.
//
// Grid: shares of the blocks x groups of up to 16 rows of one sequence. In a decode step there is a group for each row,
// which is that row's run or nothing. A warp takes 16 pooled keys at a time from the pages straight into registers.
#include "attention.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = 32 * WARPS;
constexpr int GROUP_ROWS = 16;
constexpr int INDEX_STRIDE = INDEX_SIZE + ROW_PADDING;
static_assert(GROUP_ROWS * INDEX_HEADS * INDEX_STRIDE * sizeof(u16) == SHARED_BYTES);

struct Keys { Tile at[INDEX_SIZE / 16]; };

// Blocks from `first` on. Those past the complete ones hold anything, and their scores are never read.
DEVICE Keys load_keys(const AttentionArguments& a, const PagePlace* pages, u32 first) {
    const u16* upper = pooled_key(a, pages, first) + lane_row() * INDEX_SIZE;
    Keys keys;
#pragma unroll
    for (int k = 0; k < INDEX_SIZE; k += 16) keys.at[k / 16] = load_ordered_tile(upper + k, upper + 8 * INDEX_SIZE + k);
    return keys;
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_scores(AttentionArguments a) {
    u16* queries = (u16*)shared_memory();  // GROUP_ROWS x INDEX_HEADS padded rows
    u32 first_row = a.decoding ? blockIdx.y : blockIdx.y * GROUP_ROWS;
    Row row = a.rows[first_row];
    int rows = a.decoding ? row.run_rows : min((u32)GROUP_ROWS, a.count - first_row);
    u32 blocks = (row.index + rows) / BLOCK_TOKENS;
    u32 first = (blockIdx.x * WARPS + threadIdx.x / 32) * 16, step = gridDim.x * WARPS * 16;
    if (rows == 0 || blocks <= BLOCKS_KEPT || blockIdx.x * WARPS * 16 >= blocks) return await_earlier_kernels();
    // Keys of earlier steps need not wait for this one's.
    bool is_early = KERNELS_OVERLAP && first + 16 <= row.index / BLOCK_TOKENS;
    Keys next = is_early ? load_keys(a, row.pages, first) : Keys{};
    await_earlier_kernels();

    const u16* source = a.index_queries + (u64)first_row * INDEX_HEADS * INDEX_SIZE;
    copy_pieces_async<GROUP_ROWS * INDEX_HEADS * INDEX_SIZE / 8 / THREADS>([&](int i) {
        int number = i * THREADS + threadIdx.x;
        return piece_of_rows<INDEX_SIZE>(queries, source, number, number < rows * INDEX_HEADS * INDEX_SIZE / 8);
    });
    copy_commit();
    if (!is_early && first < blocks) next = load_keys(a, row.pages, first);
    copy_wait<0>();
    __syncthreads();

#pragma unroll 1
    for (; first < blocks; first += step) {
        Keys keys = next;
        if (first + step < blocks) next = load_keys(a, row.pages, first + step);
#pragma unroll 1
        for (int column = 0; column < rows * INDEX_HEADS; column += 16) {
            float products[2][4] = {};
#pragma unroll
            for (int k = 0; k < INDEX_SIZE / 16; k++) {
                multiply_transposed<2>(products, keys.at[k], queries + column * INDEX_STRIDE + 16 * k, INDEX_STRIDE);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float* pair = &products[i / 2][i % 2 * 2];
                float score = row_sum<INDEX_HEADS / 2>(fmaxf(pair[0], 0.0f) + fmaxf(pair[1], 0.0f));
                int query = column + i / 2 * 8 + lane_column(), block = first + lane_row() + i % 2 * 8;
                if (query % INDEX_HEADS == 0 && query < rows * INDEX_HEADS) {
                    a.scores[(u64)(first_row + query / INDEX_HEADS) * a.score_stride + block] = score;
                }
            }
        }
    }
}
