// CUDA's qualifiers and plain functions, for hipRTC. Each is one of clang's builtins or of AMD's device library.
// hipRTC's own header is left out, since later releases add names to it that would clash with those of `waves.cuh`.
#pragma once
#include "types.cuh"

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
// A wish for more resident blocks would be met by spilling, so the compiler is left to choose.
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

extern "C" {
__device__ __attribute__((const)) __SIZE_TYPE__ __ockl_get_local_size(u32), __ockl_get_num_groups(u32);
__device__ __attribute__((const)) float __ocml_exp_f32(float), __ocml_log_f32(float), __ocml_log1p_f32(float);
__device__ __attribute__((const)) float __ocml_rsqrt_f32(float);
}

struct Place { u32 x, y, z; };

#define threadIdx (Place{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (Place{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()})
#define blockDim (Place{(u32)__ockl_get_local_size(0)})
#define gridDim (Place{(u32)__ockl_get_num_groups(0), (u32)__ockl_get_num_groups(1), (u32)__ockl_get_num_groups(2)})

DEVICE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void __syncwarp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
DEVICE void __threadfence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }

template <class T> DEVICE T __ldg(const T* from) { return *from; }
// No kernel here overlaps one whose results it reads, and each starts with its caches empty.
template <class T> DEVICE T __ldcg(const T* from) { return *from; }

DEVICE u32 atomicAdd(u32* to, u32 value) { return __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE u32 atomicExch(u32* to, u32 value) { return __hip_atomic_exchange(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE u32 atomicOr(u32* to, u32 value) { return __hip_atomic_fetch_or(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE u32 atomicMax(u32* to, u32 value) { return __hip_atomic_fetch_max(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }

DEVICE u64 atomicCAS(u64* to, u64 expected, u64 value) {
    __hip_atomic_compare_exchange_strong(to, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}

DEVICE int __popc(u32 x) { return __builtin_popcount(x); }
DEVICE int __ffs(int x) { return __builtin_ffs(x); }
DEVICE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
DEVICE u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return __builtin_amdgcn_alignbit(high, low, shift); }

// As in CUDA, a signed number beside an unsigned one counts as unsigned.
template <class A, class B> DEVICE auto min(A a, B b) { decltype(a + b) x = a, y = b; return x < y ? x : y; }
template <class A, class B> DEVICE auto max(A a, B b) { decltype(a + b) x = a, y = b; return x > y ? x : y; }

DEVICE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
DEVICE float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

DEVICE bool isnan(float x) { return __builtin_isnan(x); }
DEVICE bool isfinite(float x) { return __builtin_isfinite(x); }
DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float floorf(float x) { return __builtin_floorf(x); }
DEVICE float rintf(float x) { return __builtin_rintf(x); }
DEVICE float roundf(float x) { return __builtin_roundf(x); }
DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
DEVICE float rsqrtf(float x) { return __ocml_rsqrt_f32(x); }
DEVICE float expf(float x) { return __ocml_exp_f32(x); }
DEVICE float logf(float x) { return __ocml_log_f32(x); }
DEVICE float log1pf(float x) { return __ocml_log1p_f32(x); }

// CUDA's conversions saturate, where C++ leaves the result open.
DEVICE int __float2int_rz(float x) { return isnan(x) ? 0 : x >= 0x1p31f ? 0x7fffffff : (int)fmaxf(x, -0x1p31f); }
DEVICE u64 __float2ull_rn(float x) { return x >= 0x1p64f ? ~0ull : (u64)rintf(fmaxf(x, 0.0f)); }

// These two are never fused with a neighbour.
DEVICE float __fadd_rn(float a, float b) {
#pragma clang fp contract(off)
    return a + b;
}

DEVICE float __fmul_rn(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
}

DEVICE float __fdiv_rn(float a, float b) { return a / b; }
DEVICE float __frcp_rn(float x) { return 1.0f / x; }
DEVICE float __fdividef(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
DEVICE float __expf(float x) { return __builtin_amdgcn_exp2f(x * 1.442695041f); }
// The instructions take an angle in turns.
DEVICE float __sinf(float x) { return __builtin_amdgcn_sinf(x * 0.159154943f); }
DEVICE float __cosf(float x) { return __builtin_amdgcn_cosf(x * 0.159154943f); }
