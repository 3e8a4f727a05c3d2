// The least that a decode step's product does with each format of the stand-ins' experts. A lane has the fields of 256
// weights in registers, each as the file packs it but on whole words, and meets the same 32 inputs in every group.
#pragma once

constexpr unsigned EACH_BYTE = 0x01010101u;

struct Inputs { int words[8]; float step, sum; };

__device__ unsigned permute(unsigned low, unsigned high, unsigned selectors) {
    unsigned bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// `factor` times byte i of `word`, plus `sum`.
__device__ unsigned add_byte(unsigned sum, unsigned word, int i, unsigned factor) {
    return i < 2 ? __dp2a_lo(factor << 16 * i, word, sum) : __dp2a_hi(factor << 16 * (i - 2), word, sum);
}

__device__ unsigned word_at(const unsigned* book, unsigned byte) { return *(const unsigned*)((const char*)book + byte); }

// Eight words of rows, eight of signs, two of the rows' high bits and two of scales. A row selects among three magnitudes.
struct IQ2_S {
    static constexpr int PIECES = 5, BOOK_WORDS = 1024;

    static __device__ float dot(const unsigned* words, const Inputs& x, const unsigned* book) {
        float sum = 0;
#pragma unroll
        for (int group = 0; group < 8; group++) {
            int dots[2] = {};
#pragma unroll
            for (int row = 0; row < 4; row++) {
                const unsigned high = words[16 + group / 4] >> 2 * row & 3 * EACH_BYTE;
                const unsigned magnitudes = word_at(book, add_byte(add_byte(0, words[group], row, 4), high, group % 4, 1024));
                const unsigned selectors = magnitudes | (add_byte(0, words[8 + group], row, 1) * 0x08040201u >> 1 & 0x44444444u);
                for (int i = 0; i < 2; i++) {
                    const int weights = permute(0x002b1908u + threadIdx.y, 0x00d5e7f8u, selectors >> 16 * i);
                    dots[row / 2] = __dp4a(weights, x.words[2 * row + i], dots[row / 2]);
                }
            }
            auto scale = [&](int half) { return (int)add_byte(1, words[18 + group / 4] >> 4 * half & 15 * EACH_BYTE, group % 4, 2); };
            sum = fmaf(dots[0] * scale(0) + dots[1] * scale(1), x.step, sum);
        }
        return sum;
    }
};

// Sixteen words of rows, and eight of signs and scales. Each lane has a copy of the book in a bank of its own.
struct IQ3_XXS {
    static constexpr int PIECES = 6, BOOK_WORDS = 256 * 32;

    static __device__ float dot(const unsigned* words, const Inputs& x, const unsigned* book) {
        float sum = 0;
#pragma unroll
        for (int group = 0; group < 8; group++) {
            int dot = 0;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const unsigned magnitudes = word_at(book, add_byte(threadIdx.x % 32 * 4, words[2 * group + i / 4], i % 4, 128));
                const unsigned seven = words[16 + group] >> 7 * (i / 2) & 127;
                const unsigned mask = permute(i % 2 ? seven * 0x20408u + (__popc(seven) << 31) : seven * 0x10204080u, 0, 0xba98);
                dot = __dp4a((int)((magnitudes & ~mask) | ((0x01010100u - magnitudes) & mask)), x.words[i], dot);
            }
            sum = fmaf(dot * (int)(words[16 + group] >> 27 | 1), x.step, sum);
        }
        return sum;
    }
};

// Four words of scales, and 32 of nibbles. Each of two permutes takes half of the table.
struct IQ4_NL {
    static constexpr int PIECES = 9, BOOK_WORDS = 0;

    static __device__ float dot(const unsigned* words, const Inputs& x, const unsigned*) {
        float sum = 0;
#pragma unroll
        for (int group = 0; group < 8; group++) {
            int dot = 0;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const unsigned word = words[4 + 4 * group + i / 2];
                dot = __dp4a((int)permute(0xbfad9881u + threadIdx.y, 0xf6eaddcfu, word >> 16 * (i % 2)), x.words[i], dot);
                dot = __dp4a((int)permute(0x271a0e02u + threadIdx.y, 0x725a4636u, (word ^ 0x88888888u) >> 16 * (i % 2)), x.words[i], dot);
            }
            sum = fmaf(dot * __half2float(__ushort_as_half(words[group / 2] >> 16 * (group % 2))), x.step, sum);
        }
        return sum;
    }
};

// A word of factors, three of scales and minimums, eight of fifth bits and 32 of nibbles.
struct Q5_K {
    static constexpr int PIECES = 11, BOOK_WORDS = 0;

    static __device__ float dot(const unsigned* words, const Inputs& x, const unsigned*) {
        float sums[2] = {};
#pragma unroll
        for (int group = 0; group < 8; group++) {
            int dot = 0;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                // An odd group's values are doubled, so that one turn serves two.
                const unsigned low = words[12 + group / 2 * 8 + i] >> 3 * (group % 2), fifths = words[4 + i];
                const unsigned turned = __funnelshift_r(fifths, fifths, group / 2 * 2 + 28), unit = EACH_BYTE << group % 2;
                dot = __dp4a((int)((low & 15 * unit) | (turned & 16 * unit)), x.words[i], dot);
            }
            auto code = [&](int which) {
                const unsigned own = words[1 + which], late = (words[3] >> 4 * which & 15 * EACH_BYTE) | (own >> 2 & 48 * EACH_BYTE);
                return (int)add_byte(0, group < 4 ? own & 63 * EACH_BYTE : late, group % 4, which || group % 2 ? 1 : 2);
            };
            sums[0] = fmaf(dot * code(0), x.step, sums[0]), sums[1] = fmaf(code(1), x.sum, sums[1]);
        }
        return 0.5f * sums[0] * __half2float(__ushort_as_half(words[0])) - sums[1] * __half2float(__ushort_as_half(words[0] >> 16));
    }
};
