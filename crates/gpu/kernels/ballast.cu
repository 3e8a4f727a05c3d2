// For --link-gbs: reads useless bytes over the link for those that kernels have read from RAM.
#include "jobs.cuh"

struct BallastParameters {
    const Job* jobs;     // of which those in RAM count; null for one of `words_each`
    const u64* ballast;  // zeros in pinned RAM
    u64 words_each;
    u32 ballast_words, places;  // a power of two; and of the list of jobs, at most 256
};

extern "C" __global__ void __launch_bounds__(256) read_ballast(const BallastParameters p) {
    await_earlier_kernels();
    const Job job = threadIdx.x < p.places ? load_job(p.jobs + threadIdx.x) : Job{};
    const u64 crossed = p.jobs ? __syncthreads_count(job.count && job.is_in_ram) : 1;
    u64 seen = 0;
#pragma unroll 4
    for (u64 i = blockIdx.x * 256 + threadIdx.x; i < crossed * p.words_each; i += gridDim.x * 256) {
        seen |= *(const volatile u64*)(p.ballast + (i & (p.ballast_words - 1)));
    }
    // Never so with zeros, but the kernel cannot end before its reads are back.
    if (seen) *(u64*)p.ballast = seen;
}
