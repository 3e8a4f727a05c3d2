// The kernels that open and close a step, which move its few inputs and results through mapped memory.
// A kernel does this sooner than a copy engine, which may be busy with experts.
#include "intrinsics.cuh"

struct TableUpdate { u64 index, entry; };

// Written by the host before each step, so that one graph serves all.
struct Inbox {
    u32 table_words, updates;
};

struct ReceiveParameters {
    const Inbox* inbox;
    const TableUpdate* updates;
    u64* expert_table;
    const Words4* host_tables;
    Words4* tables;
    const Words4* from[2];
    Words4* to[2];
    u32 words[2];
};

// Later kernels read the tables before they wait, so none may start until these are written.
extern "C" __global__ void __launch_bounds__(256) receive(const ReceiveParameters p) {
    const u32 first = blockIdx.x * 256 + threadIdx.x, stride = gridDim.x * 256;
    // The first round of each list is read unasked, so that all reads cross the link together.
    const Inbox inbox = *p.inbox;
    Words4 table = blockIdx.x == 0 ? p.host_tables[first] : Words4{};
    TableUpdate update = blockIdx.x == 0 ? p.updates[first] : TableUpdate{};
    for (u32 i = first, split = p.words[0] / 4; i < split + p.words[1] / 4; i += stride) {
        *(i < split ? p.to[0] + i : p.to[1] + (i - split)) = *(i < split ? p.from[0] + i : p.from[1] + (i - split));
    }
    for (u32 i = first; i < inbox.table_words / 4; i += stride) p.tables[i] = i < 256 ? table : p.host_tables[i];
    for (u32 i = first; i < inbox.updates; i += stride) {
        if (i >= 256) update = p.updates[i];
        p.expert_table[update.index] = update.entry;
    }
    __threadfence();
}

struct SendParameters {
    const Words4* from;
    Words4* to;
    u32* flag;
    u32 words, padding;
};

// Copies the step's report to the host and then says so.
extern "C" __global__ void __launch_bounds__(256) send(const SendParameters p) {
    await_earlier_kernels();
    for (u32 i = threadIdx.x; 4 * i < p.words; i += 256) p.to[i] = p.from[i];
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        *(volatile u32*)p.flag = 1;
    }
}

struct PickParameters {
    const Words4* from;
    Words4* to;
    const u32* rows;
    u32 row_words, padding;
};

// Gathers the rows that are drawn from, one block each.
extern "C" __global__ void __launch_bounds__(256) pick_rows(const PickParameters p) {
    await_earlier_kernels();
    const u32 size = p.row_words / 4;
    for (u32 i = threadIdx.x; i < size; i += 256) p.to[blockIdx.x * size + i] = p.from[(u64)p.rows[blockIdx.x] * size + i];
}
