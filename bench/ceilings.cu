// Measures a card's ceilings with plain kernels, on all of it and on a slice of 32 multiprocessors.
//
//     nvcc -O2 -std=c++17 -arch=native ceilings.cu -o ceilings -lcuda && ./ceilings
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "plain_decoders.cuh"

constexpr int THREADS = 256, IN_FLIGHT = 8, PRODUCT_ROUNDS = 20000, SLICE = 32, BOOK_ROWS = 1024, MATRICES = 64;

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

// The same with a block format's scales: each result is multiplied by its row's and by its token's, as floats.
// With HALVES, as in Q6_K, each 16 of a row's 32 values have a scale of their own. Four weights serve 64 tokens, and take
// DECODING integer instructions first. OFFSETS, as in Q4_K, are one more product for every four of these.
template <bool HALVES, int DECODING = 0, bool OFFSETS = false> __global__ void multiply_and_scale(int* out) {
    float sums[IN_FLIGHT][4] = {}, total = 0;
    const float row_scale = __int_as_float(0x3a000000 + threadIdx.x), origin = -0x1.8p23f * row_scale, token_scale = 3 * row_scale;
    // All differ, or the compiler would copy them for each instruction.
    unsigned a[4], b[IN_FLIGHT][2], starts[4];
    for (int j = 0; j < 4; j++) a[j] = threadIdx.x * (0x01234567u + j), starts[j] = 0x4b400000 + threadIdx.x + j;
    for (int i = 0; i < 2 * IN_FLIGHT; i++) b[i / 2][i % 2] = a[0] * (77 + i);
#pragma unroll 4
    for (int round = 0; round < PRODUCT_ROUNDS; round++, a[0]++, a[2] += HALVES) {
#pragma unroll
        for (int i = 0; i < 4 * DECODING; i++) asm volatile("prmt.b32 %0, %0, %1, 0x4321;" : "+r"(a[i % 4]) : "r"(b[0][0]));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT && OFFSETS && round % 4 == 0; i++) {
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i][0]), "r"(b[i][1]));
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            float scaled[4] = {origin, origin, origin, origin};
#pragma unroll
            for (int h = 0; h < 1 + HALVES; h++) {
                int dots[4];
                if (HALVES) {
                    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%8,%9,%10};"
                        : "=r"(dots[0]), "=r"(dots[1]), "=r"(dots[2]), "=r"(dots[3])
                        : "r"(a[2 * h]), "r"(a[2 * h + 1]), "r"(b[i][h]), "r"(starts[0]), "r"(starts[1]), "r"(starts[2]), "r"(starts[3]));
                } else {
                    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
                        : "=r"(dots[0]), "=r"(dots[1]), "=r"(dots[2]), "=r"(dots[3])
                        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i][0]), "r"(b[i][1]), "r"(starts[0]), "r"(starts[1]), "r"(starts[2]), "r"(starts[3]));
                }
                for (int j = 0; j < 4; j++) scaled[j] = fmaf(__int_as_float(dots[j]), h ? token_scale : row_scale, scaled[j]);
            }
            for (int j = 0; j < 4; j++) sums[i][j] = fmaf(scaled[j], token_scale, sums[i][j]);
        }
    }
    for (auto& sum : sums) total += sum[0] + sum[1] + sum[2] + sum[3];
    if (total == 1) *out = 1;
}

// A decoder's two kinds of instruction, in turn: logic, and a dot product of four bytes.
__global__ void integers(int* out) {
    unsigned words[IN_FLIGHT], sums[IN_FLIGHT] = {}, total = 0;
    for (int i = 0; i < IN_FLIGHT; i++) words[i] = threadIdx.x * 77 + i;
#pragma unroll 8
    for (int round = 0; round < PRODUCT_ROUNDS; round++) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) words[i] ^= sums[i] & 0x3f3f3f3f, sums[i] = __dp4a(words[i], threadIdx.x, sums[i]);
    }
    for (unsigned sum : sums) total += sum;
    if (total == 1) *out = 1;
}

// Random words of a book in shared memory. Each names the next, and all lie on one cycle.
__global__ void look_up(int* out) {
    __shared__ unsigned book[BOOK_ROWS];
    auto scatter = [](unsigned row) { return row = row * 421 % BOOK_ROWS, row ^= row >> 4, row = row * 757 % BOOK_ROWS, 4 * (row ^ row >> 5); };
    for (unsigned row = threadIdx.x; row < BOOK_ROWS; row += THREADS) book[scatter(row) / 4] = scatter(row + 1);
    __syncthreads();
    unsigned places[IN_FLIGHT], total = 0;
    for (int i = 0; i < IN_FLIGHT; i++) places[i] = scatter(IN_FLIGHT * threadIdx.x + i);
    for (int round = 0; round < PRODUCT_ROUNDS; round++) {
        for (unsigned& place : places) place = *(const unsigned*)((const char*)book + place);
    }
    for (unsigned place : places) total += place;
    if (total == 1) *out = 1;
}

__device__ void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize(), cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The test on the sum keeps the compiler from dropping the work.
__device__ void write_row(unsigned* out, unsigned sum) {
    for (unsigned i = threadIdx.x * gridDim.x + blockIdx.x; i < 8 * THREADS || sum == 1; i += gridDim.x * THREADS, sum = 0) out[i % (8 * THREADS)] = sum == 1;
}

// A kernel of a decode step with no arithmetic: it reads its weights and a row from the kernel before, and writes a row.
// From sm_90 on it starts early, and then asks for its first weights if it knows them.
template <bool IS_KNOWN_LATE> __global__ void reads(const uint4* from, unsigned count, const uint4* in, unsigned* out) {
    __shared__ unsigned row[THREADS];
    const unsigned stride = gridDim.x * THREADS;
    unsigned at = blockIdx.x * THREADS + threadIdx.x, sum = 0;
    uint4 pieces[IN_FLIGHT];
    auto load = [&](unsigned at) { return at < count ? __ldcg(from + at) : uint4{}; };
    if (IS_KNOWN_LATE) await_earlier_kernel(), from += __ldcg(&in->x) >> 31;
    for (int i = 0; i < IN_FLIGHT; i++) pieces[i] = load(at + i * stride);
    if (!IS_KNOWN_LATE) {
        await_earlier_kernel();
        row[threadIdx.x] = __ldcg(in + threadIdx.x).x ^ __ldcg(in + THREADS + threadIdx.x).x;
        __syncthreads();
        sum = row[THREADS - 1 - threadIdx.x];
    }
    for (; at < count; at += IN_FLIGHT * stride) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) sum ^= pieces[i].x ^ pieces[i].y ^ pieces[i].z ^ pieces[i].w, pieces[i] = load(at + (IN_FLIGHT + i) * stride);
    }
    write_row(out, sum);
}

// The same with a plain decoder and its dot products. A warp's pieces lie together, and the warps of a block lie apart.
template <class Format, bool IS_KNOWN_LATE> __global__ void __launch_bounds__(THREADS, 2) decodes(const uint4* from, unsigned count, const uint4* in, unsigned* out) {
    constexpr unsigned PIECES = Format::PIECES, WARP_PIECES = 32 * PIECES;
    __shared__ uint4 book[Format::BOOK_WORDS / 4 + 1];
    const unsigned stride = gridDim.x * THREADS * PIECES;
    unsigned at = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * WARP_PIECES + threadIdx.x % 32;
    uint4 pieces[2][PIECES];
    auto load = [&](int turn, unsigned at) {
        if (at >= count) return;
#pragma unroll
        for (unsigned i = 0; i < PIECES; i++) pieces[turn][i] = __ldcg(from + at + 32 * i);
    };
    for (int i = threadIdx.x; i < Format::BOOK_WORDS / 4; i += THREADS) book[i] = {i & 0x333u, 1, 2, 3};
    __syncthreads();
    if (IS_KNOWN_LATE) await_earlier_kernel(), from += __ldcg(&in->x) >> 31;
    load(0, at), load(1, at + stride);
    if (!IS_KNOWN_LATE) await_earlier_kernel();
    const Inputs x = ((const Inputs*)in)[threadIdx.x % 32];
    float sum = 0;
    for (; at < count; at += 2 * stride) {
#pragma unroll
        for (int turn = 0; turn < 2; turn++) {
            if (at + turn * stride < count) sum += Format::dot((const unsigned*)pieces[turn], x, (const unsigned*)book);
            load(turn, at + (turn + 2) * stride);
        }
    }
    write_row(out, __float_as_uint(sum));
}

// The kernels of a delta net's layer in a decode step, by the bytes that they read. Experts are known only after the wait.
struct Node { const char* name; double megabytes; void (*kernel)(const uint4*, unsigned, const uint4*, unsigned*) = reads<false>; };
const std::vector<Node> QWEN36 = {{"in", 27.26}, {"mixer", 2.1}, {"out", 8.91}, {"router", 4.33}, {"choose", 0},
                                  {"gate and up", 9.44, reads<true>}, {"down", 6.88}, {"combine", 0}};
const std::vector<Node> FLASH_NEXT = {{"streams down", 3.65}, {"streams up", 3.48}, {"in", 35.39}, {"mixer", 3.15}, {"out", 12.9},
                                      {"streams down", 3.65}, {"streams up", 3.48}, {"router", 7.94}, {"choose", 0},
                                      {"gate and up", 11.52, reads<true>}, {"down", 10.96}, {"combine", 0}};
// The routed experts' weights alone, in pieces of 16 bytes.
const std::vector<Node> DECODED = {{"qwen36's down", 5.77, decodes<Q5_K, false>}, {"IQ2_S gate and up", 10.24, decodes<IQ2_S, true>},
                                   {"IQ3_XXS gate and up", 12.29, decodes<IQ3_XXS, true>}, {"IQ4_NL down", 9.22, decodes<IQ4_NL, false>}};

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

// Microseconds for each in a graph of such kernels, with the best number of blocks.
double node_microseconds(int sms, const Node& node, const uint4* weights, unsigned* rows) {
    const unsigned count = node.megabytes * 1e6 / sizeof(uint4);
    int major;
    cudaStream_t recorder;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0)), check(cudaStreamCreate(&recorder));
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = major >= 9;
    double least = 1e9;
    for (int blocks : {1, sms, 2 * sms, 3 * sms, 4 * sms}) {
        if (blocks == 1 && count) continue;
        cudaGraph_t graph;
        cudaGraphExec_t ready;
        const cudaLaunchConfig_t launch{dim3(blocks), dim3(THREADS), 0, recorder, &early, 1};
        check(cudaStreamBeginCapture(recorder, cudaStreamCaptureModeGlobal));
        for (size_t i = 0; i < 4 * MATRICES; i++) {
            const uint4 *own = weights + i % MATRICES * (count / 64 * 64), *in = (uint4*)(rows + i % 2 * 8 * THREADS);
            check(cudaLaunchKernelEx(&launch, node.kernel, own, count, in, rows + (i + 1) % 2 * 8 * THREADS));
        }
        check(cudaStreamEndCapture(recorder, &graph)), check(cudaGraphInstantiate(&ready, graph));
        least = std::min(least, least_seconds([&] { check(cudaGraphLaunch(ready, nullptr)); }));
        check(cudaGraphExecDestroy(ready)), check(cudaGraphDestroy(graph));
    }
    check(cudaStreamDestroy(recorder));
    return least * 1e6 / (4 * MATRICES);
}

void measure_nodes(int sms, const char* title, const std::vector<Node>& nodes) {
    std::vector<unsigned> noise(9'000'000);
    std::generate(noise.begin(), noise.end(), std::mt19937());
    const size_t matrix_bytes = noise.size() * sizeof(unsigned), row_bytes = 2 * 8 * THREADS * sizeof(unsigned);
    uint4* weights;
    unsigned* rows;
    check(cudaMalloc(&weights, MATRICES * matrix_bytes));
    for (int i = 0; i < MATRICES; i++) check(cudaMemcpy((char*)weights + i * matrix_bytes, i ? weights : (void*)noise.data(), matrix_bytes, cudaMemcpyDefault));
    check(cudaMalloc(&rows, row_bytes)), check(cudaMemset(rows, 0, row_bytes));
    double total = 0;
    std::printf("  %s, µs:", title);
    for (const Node& node : nodes) {
        const double own = node_microseconds(sms, node, weights, rows);
        total += own, std::printf(" %s %.2f,", node.name, own);
    }
    std::printf(" together %.1f\n", total);
    check(cudaFree(weights)), check(cudaFree(rows));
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
    const double trillions = 2.0 * sms * (THREADS / 32) * PRODUCT_ROUNDS * IN_FLIGHT * 4096 / 1e12;
    auto tmacs = [&](void (*kernel)(int*)) { return trillions / least_seconds([&] { kernel<<<2 * sms, THREADS>>>((int*)on_card); }); };
    std::printf("%d multiprocessors: VRAM %.0f GB/s; the link %.1f by a copy and %.1f by a kernel; %.0f TMAC/s, %.0f with scales, or %.0f with two\n", sms,
                gbs(on_card, bytes), 4 * round_bytes / 1e9 / copy, gbs(in_ram, 4 * round_bytes), tmacs(multiply),
                tmacs(multiply_and_scale<false>), tmacs(multiply_and_scale<true>));
    std::printf("  TMAC/s with decoding like Q4_K's %.0f, Q5_K's %.0f, IQ4_NL's and IQ3_XXS's %.0f, and IQ2_S's %.0f\n", tmacs(multiply_and_scale<false, 1, true>),
                tmacs(multiply_and_scale<false, 3, true>), tmacs(multiply_and_scale<false, 5>), tmacs(multiply_and_scale<true, 5>));
    const double billions = 4.0 * sms * THREADS * PRODUCT_ROUNDS * IN_FLIGHT / 1e9;
    std::printf("  %.0f billion integer operations a second, or %.0f billion look-ups\n",
                2 * billions / least_seconds([&] { integers<<<4 * sms, THREADS>>>((int*)on_card); }),
                billions / least_seconds([&] { look_up<<<4 * sms, THREADS>>>((int*)on_card); }));
    check(cudaFree(on_card)), check(cudaFreeHost(in_ram));
    measure_nodes(sms, "plain reads of a layer of qwen36", QWEN36), measure_nodes(sms, "of flash-next", FLASH_NEXT);
    measure_nodes(sms, "plain decoders", DECODED);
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
