// What compiled kernels share with the runtime that schedules their threads.
#pragma once

struct uint3 { unsigned x, y, z; };

namespace host {

struct Block;
struct Thread;

// Turns the operands of a warp's lanes into their results. It runs once, when the last lane of `mask` arrives.
typedef void Collective(Thread* lanes, unsigned mask);

struct PendingCopy { void* to; const void* from; unsigned group; };

struct alignas(64) Thread {
    void* stack_pointer;
    struct Warp* warp;
    Collective* collective;  // what it waits in, if anything
    unsigned mask;
    unsigned lane_bit;
    unsigned operands[6];
    union { unsigned words[4]; int ints[4]; float floats[4]; const void* address; } value;  // in, then out
    uint3 index;
    uint3 block_index;
    const struct Launch* launch;
    Block* block;
    PendingCopy* copies;
    unsigned copy_count, copy_group;
};

struct Entry {
    void (*run)(const void* parameter);
    unsigned parameter_bytes;
    unsigned most_threads;
};

// `Launch` of `execute.rs`.
struct Launch {
    const Entry* entry;
    const void* parameter;
    unsigned char* stacks;
    unsigned char* shared;
    unsigned stack_bytes, shared_bytes;
    uint3 grid, block;
    unsigned dependent;
    unsigned serial;
    unsigned long flaw;
    void* escape[5];
    Block* running;
    char report[256];
};

// The running thread. A register, because fibers share the host thread's own storage.
register Thread* self asm("r15");

// `Flaw` of `board.rs`.
enum Flaw { WRONG_MATRICES = 1, WRONG_POWERS = 2 };

inline bool has_flaw(Flaw flaw) { return self->launch->flaw == flaw; }

void meet(Collective* collective, unsigned mask);
unsigned barrier(bool vote);  // gives the number of votes
void pause();
void note_dependency_wait();
void copy_start(void* shared, const void* global);
void copy_land(unsigned pending_groups);
[[noreturn]] void fail(const char* cause);

Collective nothing, shuffle, ballot, reduce_max;
Collective load_matrices, load_matrices_transposed;
Collective multiply_m8n8k16_s8, multiply_m16n8k16_s8, multiply_m16n8k32_s8, multiply_m16n8k8_f16, multiply_m16n8k16_f16,
    multiply_m16n8k16_bf16;
Collective wmma_rdna3_i8, wmma_rdna3_f16, wmma_rdna4_i8, wmma_rdna4_f16;

// What a lane's `value.address` points to in those four.
struct WmmaRegisters { const unsigned *a, *b; void* c; };

void require_shared(const void* address);  // of 16 aligned bytes

inline float from_half(unsigned short bits) {
    typedef short Halves __attribute__((vector_size(16)));
    return __builtin_ia32_vcvtph2ps(Halves{(short)bits})[0];
}

template <class To, class From> inline To bit_cast(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <class P> constexpr Entry entry(void (*)(P), void (*run)(const void*), unsigned most_threads, unsigned = 0) {
    return {run, sizeof(P), most_threads};
}

template <class P> inline void call(void (*kernel)(P), const void* parameter) { kernel(*(const P*)parameter); }

}  // namespace host
