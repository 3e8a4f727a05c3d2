// Measures a card's ceilings with plain kernels, on all of it and on a slice of 32 multiprocessors.
//
//     nvcc -O2 -std=c++17 -arch=native ceilings.cu -o ceilings -lcuda && ./ceilings
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

constexpr int THREADS = 256, IN_FLIGHT = 8, PRODUCT_ROUNDS = 20000, SLICE = 32;

void check(int status) {
    if (status) std::fprintf(stderr, "the driver answered with error %d\n", status), std::exit(1);
}

// The test on the sum keeps the compiler from dropping the loads.
__global__ void stream(const uint4* from, size_t count, int* out) {
    const size_t stride = (size_t)gridDim.x * THREADS;
    unsigned sum = 0;
    for (size_t at = blockIdx.x * THREADS + threadIdx.x; at + (IN_FLIGHT - 1) * stride < count; at += IN_FLIGHT * stride) {
        uint4 pieces[IN_FLIGHT];
        for (int i = 0; i < IN_FLIGHT; i++) pieces[i] = __ldcg(from + at + i * stride);
        for (uint4 piece : pieces) sum ^= piece.x ^ piece.y ^ piece.z ^ piece.w;
    }
    if (sum == 1) *out = 1;
}

// The instruction on 8 bits that GeForce cards have too. A warp's call has 4,096 MACs.
__global__ void multiply(int* out) {
    int sums[IN_FLIGHT][4] = {}, total = 0;
    const unsigned a = threadIdx.x * 0x01234567u, b = a * 77;
    for (int round = 0; round < PRODUCT_ROUNDS; round++) {
#pragma unroll
        for (auto& sum : sums) {
            asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%4,%5}, {%5,%4}, {%0,%1,%2,%3};"
                : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3]) : "r"(a), "r"(b));
        }
    }
    for (auto& sum : sums) total += sum[0];
    if (total == 1) *out = 1;
}

template <class Work> double least_seconds(Work work) {
    cudaEvent_t start, end;
    check(cudaEventCreate(&start)), check(cudaEventCreate(&end));
    float least = 1e9, milliseconds;
    for (int trial = 0; trial < 8; trial++) {
        check(cudaEventRecord(start)), work(), check(cudaEventRecord(end)), check(cudaEventSynchronize(end));
        check(cudaEventElapsedTime(&milliseconds, start, end));
        least = std::min(least, milliseconds);
    }
    return least / 1e3;
}

void measure(int sms) {
    // Whole rounds of `stream`.
    const size_t round_bytes = (size_t)8 * sms * THREADS * IN_FLIGHT * sizeof(uint4), bytes = 32 * round_bytes;
    uint4 *on_card, *in_ram;
    check(cudaMalloc(&on_card, bytes)), check(cudaMemset(on_card, 0x35, bytes)), check(cudaMallocHost(&in_ram, 4 * round_bytes));
    auto gbs = [&](const uint4* from, size_t bytes) {
        return bytes / 1e9 / least_seconds([&] { stream<<<8 * sms, THREADS>>>(from, bytes / sizeof(uint4), (int*)on_card); });
    };
    const double copy = least_seconds([&] { check(cudaMemcpyAsync(on_card, in_ram, 4 * round_bytes, cudaMemcpyDefault)); });
    const double products = least_seconds([&] { multiply<<<2 * sms, THREADS>>>((int*)on_card); });
    std::printf("%d multiprocessors: VRAM %.0f GB/s; the link %.1f by a copy and %.1f by a kernel; %.0f TMAC/s\n", sms,
                gbs(on_card, bytes), 4 * round_bytes / 1e9 / copy, gbs(in_ram, 4 * round_bytes),
                2.0 * sms * (THREADS / 32) * PRODUCT_ROUNDS * IN_FLIGHT * 4096 / 1e12 / products);
    check(cudaFree(on_card)), check(cudaFreeHost(in_ram));
}

int main() {
    CUdevResource all, slice, rest;
    check(cudaFree(nullptr)), check(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
    measure(all.sm.smCount);
    if (all.sm.smCount <= SLICE) return 0;

    unsigned parts = 1;
    CUdevResourceDesc description;
    CUgreenCtx green;
    CUcontext context;
    check(cuDevSmResourceSplitByCount(&slice, &parts, &all, &rest, CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, SLICE));
    check(cuDevResourceGenerateDesc(&description, &slice, 1));
    check(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    check(cuCtxFromGreenCtx(&context, green)), check(cuCtxSetCurrent(context));
    measure(slice.sm.smCount);
}
