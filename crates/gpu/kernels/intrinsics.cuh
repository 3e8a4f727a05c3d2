// Small operations that differ between cards, each with a portable form.
#pragma once

// RDNA is the generation of AMD's card whose own instructions are used. It is 0 in the portable form, and on NVIDIA's.
#if !defined(__HIP__) || defined(PORTABLE)
#define RDNA 0
#elif defined(__GFX10__)
#define RDNA 2
#elif defined(__GFX11__)
#define RDNA 3
#else
#define RDNA 4
#endif

#ifdef __HIP__
// Older than any of NVIDIA's, so that none of their instructions is picked.
#define __CUDA_ARCH__ 0
#include "waves.cuh"
namespace isa = rdna;
#else
#include "ptx.cuh"
namespace isa = ptx;
#endif

using isa::exp2_approximate;
using isa::float_to_half;
using isa::half_to_float;
using isa::nanoseconds;
using isa::shared_memory;

constexpr u32 ALL_LANES = 0xffffffffu;

struct alignas(16) Words4 { u32 at[4]; };
struct alignas(8) Words2 { u32 at[2]; };
struct alignas(16) Floats4 { float at[4]; };
struct alignas(8) Floats2 { float at[2]; };

// c plus the dot product of four signed bytes.
DEVICE int dot4(u32 a, u32 b, int c) {
#if __CUDA_ARCH__ >= 610
    return ptx::dp4a(a, b, c);
#elif RDNA >= 2
    return rdna::dot4_i8(a, b, c);
#else
#ifdef __HIP__
    // AMD's compiler would give each byte of all the words a register, and then spill.
    rdna::take_turn(a, b, c);
#endif
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) c += (int)(i8)(a >> shift) * (int)(i8)(b >> shift);
    return c;
#endif
}

// Adds to a value that has no other writer. An atomic saves waiting for the old value, but on RDNA it is a loop.
DEVICE void add_alone(float* to, float value) {
#ifdef __HIP__
    *to += value;
#else
    atomicAdd(to, value);
#endif
}

// Whether the host or another block has released `word` here. If so, what that wrote before can be read.
DEVICE bool is_released(const u32* at, u32 word) {
#if __CUDA_ARCH__ >= 700
    // A fence would make a trip over the link.
    return ptx::ld_acquire_sys(at) == word;
#else
    if (*(const volatile u32*)at != word) return false;
    __threadfence_system();
    return true;
#endif
}

// Asks for memory to be brought into the cache that all multiprocessors share. AMD's cards have no such instruction.
DEVICE void prefetch(const void* global) {
#ifndef __HIP__
    ptx::prefetch_l2(global);
#endif
}

// Starts a copy of 16 aligned bytes. It is done once `copy_wait` leaves no more than the later commits pending.
DEVICE void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
    ptx::cp_async_16(shared, global);
#else
    *(Words4*)shared = *(const Words4*)global;
#endif
}

// Bytes that are PASSING are read once, and so should not push code, states and activations out of the card's cache.
template <bool PASSING = false> DEVICE void copy_async_if(bool wanted, void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
    if (PASSING) ptx::cp_async_16_passing_if(wanted, shared, global); else ptx::cp_async_16_if(wanted, shared, global);
#else
    if (wanted) copy_async(shared, global);
#endif
}

// Up to N such copies, which have all started after `finish`. The loops that add them must be unrolled.
template <int N, bool PASSING = false> struct Copies {
#ifdef __HIP__
    // All are loaded before one is stored, or each would wait for memory in turn.
    u32 words[N][4];
    Words4* places[N];
    bool are_wanted[N];
    int count = 0;

    DEVICE void add_if(bool wanted, void* shared, const void* global) {
        u32 own[4] = {};
        if (wanted) rdna::global_load(own, global);
#pragma unroll
        for (int w = 0; w < 4; w++) words[count][w] = own[w];
        places[count] = (Words4*)shared, are_wanted[count++] = wanted;
    }

    DEVICE void finish() {
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i < count && are_wanted[i]) *places[i] = {{words[i][0], words[i][1], words[i][2], words[i][3]}};
        }
    }
#else
    DEVICE void add_if(bool wanted, void* shared, const void* global) { copy_async_if<PASSING>(wanted, shared, global); }
    DEVICE void finish() {}
#endif
};

// threadIdx.x, but what follows from it is worked out here, and not kept in registers around a loop.
DEVICE u32 fresh_thread_index() {
#ifdef __HIP__
    float bits = __uint_as_float(threadIdx.x);
    rdna::settle(bits);
    return __float_as_uint(bits) % 1024;
#else
    return ptx::fresh_thread_index();
#endif
}

// threadIdx.x, but kept in a register. The compiler would ask for it anew inside loops, and that waits behind any copy.
template <int THREADS> DEVICE u32 held_thread_index() { return __shfl_sync(ALL_LANES, threadIdx.x, threadIdx.x % 32) % THREADS; }

// A branch around the store would keep its address from being worked out early.
DEVICE void store_if(bool wanted, Floats4* global, const Floats4& values) {
#ifdef __HIP__
    if (wanted) *global = values;
#else
    ptx::st_global_if(wanted, global, values.at);
#endif
}

// Ends a stretch of unrolled work on these sums. AMD's compiler would start all stretches at once, and then spill.
template <int N> DEVICE void settle(float (&sums)[N]) {
#ifdef __HIP__
#pragma unroll
    for (float& sum : sums) rdna::settle(sum);
#endif
}

DEVICE void copy_commit() {
#if __CUDA_ARCH__ >= 800
    ptx::cp_async_commit();
#endif
}

template <int PENDING> DEVICE void copy_wait() {
#if __CUDA_ARCH__ >= 800
    ptx::cp_async_wait<PENDING>();
#endif
}

constexpr bool KERNELS_OVERLAP = __CUDA_ARCH__ >= 900;

// Dependent launch. A decode kernel may start while the one before it still runs. Until this call it may read only what
// that kernel does not write, and may write nothing. Every block must call it, and `admit_next_kernel` too.
DEVICE void await_earlier_kernels_only() {
#if __CUDA_ARCH__ >= 900
    ptx::grid_dependency_wait();
#endif
}

// If this comes before the wait, the next kernel may at first read only what neither this one nor the one before writes.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    ptx::launch_dependents();
#endif
}

// The usual order, since blocks that start as older ones leave pile up on a few multiprocessors.
DEVICE void await_earlier_kernels() { await_earlier_kernels_only(), admit_next_kernel(); }

// Reductions over aligned groups of LANES lanes. The whole warp calls them, and every lane gets its group's result.
template <int LANES = 32> DEVICE float warp_sum(float value) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

template <int LANES = 32> DEVICE float warp_max(float value) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

DEVICE u32 warp_max_unsigned(u32 value) {
#if __CUDA_ARCH__ >= 800
    return ptx::redux_max(value);
#else
#pragma unroll
    for (int step = 16; step; step /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
#endif
}

// Maps floats to unsigned numbers of the same order.
DEVICE u32 float_order(float value) {
    u32 bits = __float_as_uint(value);
    return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

DEVICE float silu(float x) { return x * sigmoid(x); }
