// The builtins that the kernels use: NVRTC's, which need no header, or with __HIP__ those of `kernels/hip.cuh`.
// `entries.rs` deals with `__global__` and `__launch_bounds__`.
#pragma once
#include "fiber.h"

#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ __thread
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)
#define __builtin_assume(condition) ((condition) ? (void)0 : host::fail("an assumption is false"))

#define threadIdx (host::self->index)
#define blockIdx (host::self->block_index)
#define blockDim (host::self->launch->block)
#define gridDim (host::self->launch->grid)
constexpr int warpSize = 32;

typedef unsigned long size_t;

#define VECTORS(name, T) \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned)
#undef VECTORS

extern "C" {
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), powf(float, float);
float sinf(float), cosf(float), tanhf(float), erff(float), sqrtf(float), ldexpf(float, int), fmodf(float, float);
float fabsf(float), copysignf(float, float), fmaf(float, float, float);
float floorf(float), ceilf(float), truncf(float), rintf(float), nearbyintf(float), roundf(float);
void sincosf(float, float*, float*), sincos(double, double*, double*);
double exp(double), exp2(double), log(double), pow(double, double), sqrt(double), sin(double), cos(double);
double floor(double), rint(double), fabs(double), fma(double, double, double);
}

// Barriers and fences

inline void __syncthreads() { host::barrier(false); }
#ifndef __HIP__
inline int __syncthreads_count(int vote) { return host::barrier(vote); }
#endif
inline void __syncwarp(unsigned mask = ~0u) { host::meet(host::nothing, mask); }
inline void __threadfence() { asm volatile("" ::: "memory"); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

// Warp operations

namespace host {

inline int lane() { return self->index.x % 32; }

template <class T> inline T take_from(unsigned mask, T value, int source) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    __builtin_memcpy(self->operands, &value, sizeof value);
    self->operands[2] = source;
    meet(shuffle, mask);
    __builtin_memcpy(&value, self->value.words, sizeof value);
    return value;
}

inline unsigned combine(Collective* collective, unsigned mask, unsigned operand) {
    self->operands[0] = operand;
    meet(collective, mask);
    return self->value.words[0];
}

}  // namespace host

#ifndef __HIP__
template <class T> inline auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return host::take_from(mask, +value, (host::lane() & -width) | (source & (width - 1)));
}
template <class T> inline auto __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    int lane = host::lane(), source = lane ^ (bits & 31);
    return host::take_from(mask, +value, source > (lane | (width - 1)) ? lane : source);
}
template <class T> inline auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    int lane = host::lane(), source = lane - (int)(delta & 31);
    return host::take_from(mask, +value, source < (lane & -width) ? lane : source);
}
template <class T> inline auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    int lane = host::lane(), source = lane + (int)(delta & 31);
    return host::take_from(mask, +value, source > (lane | (width - 1)) ? lane : source);
}
inline unsigned __ballot_sync(unsigned mask, int vote) { return host::combine(host::ballot, mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
#endif
#if __CUDA_ARCH__ >= 800
inline unsigned __reduce_max_sync(unsigned mask, unsigned v) { return host::combine(host::reduce_max, mask, v); }
#endif

// Memory

template <class T> inline T __ldg(const T* address) { return *address; }
template <class T> inline T __ldcg(const T* address) { __threadfence(); return *address; }

namespace host {

template <class T, class Change> inline T update(T* address, Change change) {
    T old = *(volatile T*)address, changed;
    do changed = change(old);
    while (!__atomic_compare_exchange(address, &old, &changed, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}

}  // namespace host

#define ATOMIC(name, result) \
    template <class T> inline T name(T* address, decltype(T()) value) { \
        return host::update(address, [=](T old) { return result; }); \
    }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicMax, old > value ? old : value) ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)
#undef ATOMIC

template <class T> inline T atomicCAS(T* address, decltype(T()) expected, decltype(T()) value) {
    return host::update(address, [=](T old) { return old == expected ? value : old; });
}

// Integers

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int abs(int x) { return x < 0 ? -x : x; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long)high << 32 | low) >> (shift & 31);
}
#ifndef __HIP__
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    unsigned long bytes = (unsigned long)y << 32 | x;
    auto pick = [=](int i) { return (unsigned)(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}
#endif

#define BYTEWISE(name, result) \
    inline unsigned name(unsigned x, unsigned y) { \
        typedef char Bytes __attribute__((vector_size(16))); \
        typedef unsigned Words __attribute__((vector_size(16))); \
        Bytes a = (Bytes)Words{x}, b = (Bytes)Words{y}; \
        return ((Words)(result))[0]; \
    }
BYTEWISE(__vsub4, a - b) BYTEWISE(__vcmpne4, a != b)
#undef BYTEWISE

// Floats

inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
template <class A, class B> inline auto max(A a, B b) { decltype(a + b) x = a, y = b; return x > y || y != y ? x : y; }
template <class A, class B> inline auto min(A a, B b) { decltype(a + b) x = a, y = b; return x < y || y != y ? x : y; }
inline bool isnan(float x) { return x != x; }
inline bool isfinite(float x) { return __builtin_isfinite(x); }

inline unsigned __float_as_uint(float x) { return host::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return host::bit_cast<float>(x); }
inline float __int_as_float(int x) { return host::bit_cast<float>(x); }
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : (int)fmaxf(x, -0x1p31f); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline unsigned long long __float2ull_rn(float x) {
    return x >= 0x1p64f ? ~0ull : x > 0 ? (unsigned long long)rintf(x) : 0;
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return exp2f(x * 1.442695041f); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
