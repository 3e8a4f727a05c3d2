// One decoder for each block format. All products read weights through these.
//
// A quantised format is a view of one block, cut into groups of 32 values and those into halves h of 16:
//   word(s, h, t)  values 32 s + 16 h + 4 t ... + 3, as four signed bytes q
//   scale(s, h)    and, where OFFSET is set, offset(s, h): a value is scale q + offset
// SPLIT says that the two halves of a group differ in scale, and then BOUND is a power of two that no |q| exceeds.
// CODED_SCALE says that such a scale is scale_unit() scale_code(s, h), and that a code is a whole number within 128.
// PAIRED says that groups 2 p and 2 p + 1 share their bytes, and that decode_pair(p) gives both for little more than one.
// A scale has at most 22 significant bits.
#pragma once
#include "intrinsics.cuh"

constexpr u32 EACH_BYTE = 0x01010101u;

// Eight words, and each half's scale and offset. With CODED_SCALE the first scale is the unit.
struct Group { u32 words[8], more_words[8]; float scales[2], offsets[2]; int scale_codes[2]; };

template <int VALUES_, int BYTES_, int BOUND_ = 0, bool OFFSET_ = false, int BOOK_BYTES_ = 0> struct Block {
    static constexpr int VALUES = VALUES_, BYTES = BYTES_, BOUND = BOUND_, BOOK_BYTES = BOOK_BYTES_;
    static constexpr bool FLOAT = false, SPLIT = BOUND_ > 0, OFFSET = OFFSET_, CODED_SCALE = false, PAIRED = false;
    // Matrices start on 16 bytes, so a block is as aligned as its size.
    static constexpr int ALIGN = (BYTES & -BYTES) < 16 ? (BYTES & -BYTES) : 16;

    // The block starts `lead` bytes after an aligned word. Where that is a constant, aligned words need no shift.
    const u8* base;
    u32 lead;
    const u8* book;

    DEVICE u32 byte_at(int at) const { return (base + lead)[at]; }
    DEVICE u32 short_at(int at) const { return *(const u16*)(base + lead + at); }
    DEVICE float half_at(int at) const { return half_to_float((u16)short_at(at)); }

    // Word i of the field at `at`. Constant i's of one field merge into wide loads, or share their aligned halves.
    // Its bits come `shift` places lower, which is below 8; those that enter at the top are anything.
    DEVICE u32 word_at(int at, int i = 0, int shift = 0) const {
        const u8* field = base + at;
        if constexpr (ALIGN == 16) {
            return ((const Words4*)field)->at[i] >> shift;
        } else if constexpr (ALIGN >= 4) {
            return ((const u32*)field)[i] >> shift;
        } else {
            const u32 skew = lead + (at & 3);
            const u32* aligned = (const u32*)(base + (skew & 4) + (at & ~3));
            return __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew + shift);
        }
    }

    DEVICE u32 nibbles(int at, int h, int t) const { return word_at(at, t, 4 * h) & 15 * EACH_BYTE; }

    DEVICE u32 bit_pairs(int at, int s, int h, int t) const {
        return word_at(at + 32 * (s / 4), 4 * h + t, 2 * (s % 4)) & 3 * EACH_BYTE;
    }

    DEVICE u32 book_word(u32 index) const { return ((const u32*)book)[index]; }
    DEVICE u32 book_half_row(u32 row, int t) const { return ((const Words2*)book)[row].at[t & 1]; }
};

// Subtracts N from four bytes below 128.
template <u32 N> DEVICE u32 minus(u32 word) { return (word + (128 - N) * EACH_BYTE) ^ 128 * EACH_BYTE; }

// Bit i of the low four goes to the bottom of byte i.
DEVICE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081u & EACH_BYTE; }

// Negates those of four non-zero bytes that are all ones in `mask`.
DEVICE u32 negated(u32 word, u32 mask) { return (word & ~mask) | ((0x01010100u - word) & mask); }

// Negates those of four non-zero bytes whose bit is set in the low (`half` = 0) or high half of the byte `signs`.
DEVICE u32 with_signs(u32 word, u32 signs, int half) {
#ifdef __HIP__
    u32 ones = spread_bits(signs >> 4 * half);
    return (word ^ ones * 255) + ones;
#else
    // Copies of `signs`, nine bits apart, bring another of its bits to the top of each byte.
    return negated(word, ptx::prmt(signs * (half ? 0x08040201u : 0x80402010u), 0, 0x89ab));
#endif
}

DEVICE u32 byte_of(u32 word, int i) { return __byte_perm(word, 0, 0x4440 + i); }

// `factor`, which is below 256, times byte i, plus `sum`.
DEVICE u32 add_byte_times(u32 sum, u32 word, int i, u32 factor) {
#if __CUDA_ARCH__ >= 610
    return ptx::dp4a_unsigned(word, factor << 8 * i, sum);
#else
    return sum + factor * byte_of(word, i);
#endif
}

// Seven sign bits and the eighth that makes their count even.
DEVICE u32 even_signs(u32 bits) { return (bits & 127) | (__popc(bits & 127) & 1) << 7; }

// `with_signs`, for seven bits and no more, which `even_signs` would complete.
DEVICE u32 with_even_signs(u32 word, u32 seven, int half) {
#ifdef __HIP__
    return with_signs(word, even_signs(seven), half);
#else
    // Copies of the seven, side by side, bring another of them to the top of each byte.
    return negated(word, ptx::prmt(half ? seven * 0x20408u + ((u32)__popc(seven) << 31) : seven * 0x10204080u, 0, 0xba98));
#endif
}

// The compiler would put a constant into a register anew for each permute. It cannot know that blocks have one dimension.
DEVICE u32 kept(u32 constant) { return constant + threadIdx.y; }

// The low (h = 0) or high nibbles of `word`, through a table of 16 bytes.
template <u32 T0, u32 T1, u32 T2, u32 T3> DEVICE u32 look_up(u32 word, int h) {
#ifdef __HIP__
    u32 nibbles = word >> 4 * h, low = nibbles & 7 * EACH_BYTE, pick = 0x03020100u | (nibbles & 8 * EACH_BYTE) >> 1;
    return rdna::perm(rdna::perm(T3, T2, low), rdna::perm(T1, T0, low), pick);
#else
    u32 low = word & 0x77777777u, pick = 0x32103210u | (word & 0x88888888u) >> 1;
    u32 first = ptx::prmt(ptx::prmt(kept(T0), T1, low), ptx::prmt(kept(T2), T3, low), pick);
    u32 second = ptx::prmt(ptx::prmt(kept(T0), T1, low >> 16), ptx::prmt(kept(T2), T3, low >> 16), pick >> 16);
    return __byte_perm(first, second, h ? 0x7531 : 0x6420);
#endif
}

constexpr u32 NONLINEAR[4] = {0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u};

DEVICE u32 nonlinear(u32 word, int h) { return look_up<NONLINEAR[0], NONLINEAR[1], NONLINEAR[2], NONLINEAR[3]>(word, h); }

DEVICE u32 doubled_fp4(u32 word, int h) { return look_up<0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu>(word, h); }

// The magnitude of an E4M3 number: its bits are those of an F16 that is 256 times smaller.
DEVICE float e4m3(u32 byte) { return 256.0f * half_to_float((u16)((byte & 127) << 7)); }

struct Q8_0 : Block<32, 34> {
    DEVICE u32 word(int, int h, int t) const { return word_at(2, 4 * h + t); }
    DEVICE float scale(int, int) const { return half_at(0); }
};

// `regrouping.rs` makes this of a dense matrix, and `RegroupedQ6_K` too.
struct RegroupedQ8_0 : Block<128, 136> {
    DEVICE u32 word(int s, int h, int t) const { return ((const Words2*)(base + 8 + 32 * s + 16 * h))[t / 2].at[t % 2]; }
    DEVICE float scale(int s, int) const { return half_at(2 * s); }
};

struct Q4_0 : Block<32, 18> {
    DEVICE u32 word(int, int h, int t) const { return minus<8>(nibbles(2, h, t)); }
    DEVICE float scale(int, int) const { return half_at(0); }
};

struct Q4_1 : Block<32, 20, 0, true> {
    DEVICE u32 word(int, int h, int t) const { return nibbles(4, h, t); }
    DEVICE float scale(int, int) const { return half_at(0); }
    DEVICE float offset(int, int) const { return half_at(2); }
};

struct Q5_0 : Block<32, 22> {
    DEVICE u32 word(int, int h, int t) const {
        return minus<16>(nibbles(6, h, t) | spread_bits(short_at(2 + 2 * h) >> 4 * t) << 4);
    }
    DEVICE float scale(int, int) const { return half_at(0); }
};

struct Q5_1 : Block<32, 24, 0, true> {
    DEVICE u32 word(int, int h, int t) const { return nibbles(8, h, t) | spread_bits(word_at(4) >> (16 * h + 4 * t)) << 4; }
    DEVICE float scale(int, int) const { return half_at(0); }
    DEVICE float offset(int, int) const { return half_at(2); }
};

struct Q1_0 : Block<128, 18> {
    DEVICE u32 word(int s, int h, int t) const { return minus<1>(2 * spread_bits(short_at(2 + 4 * s + 2 * h) >> 4 * t)); }
    DEVICE float scale(int, int) const { return half_at(0); }
};

struct Q2_0 : Block<64, 18> {
    DEVICE u32 word(int s, int h, int t) const {
        u32 pairs = word_at(2 + 8 * s, h) >> 8 * t & 255;
        pairs |= pairs << 12;
        return minus<1>((pairs | pairs << 6) & 3 * EACH_BYTE);
    }
    DEVICE float scale(int, int) const { return half_at(0); }
};

struct IQ4_NL : Block<32, 18> {
    DEVICE u32 codes(int, int t) const { return word_at(2, t); }
    DEVICE u32 word(int s, int h, int t) const { return nonlinear(codes(s, t), h); }
    DEVICE float scale(int, int) const { return half_at(0); }
};

struct MXFP4 : Block<32, 17> {
    DEVICE u32 word(int, int h, int t) const { return doubled_fp4(word_at(1, t), h); }
    DEVICE float scale(int, int) const {
        u32 exponent = byte_at(0);
        return __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
    }
};

struct NVFP4 : Block<64, 36, 16> {
    DEVICE u32 word(int s, int h, int t) const { return doubled_fp4(word_at(4 + 16 * s + 8 * h, t & 1), t >> 1); }
    DEVICE float scale(int s, int h) const {
        u32 byte = byte_at(2 * s + h);
        return byte == 127 ? 0.0f : 0.5f * e4m3(byte);
    }
};

struct Q2_K : Block<256, 84, 4, true> {
    DEVICE u32 word(int s, int h, int t) const { return bit_pairs(16, s, h, t); }
    DEVICE float scale(int s, int h) const { return half_at(80) * (float)(byte_at(2 * s + h) & 15); }
    DEVICE float offset(int s, int h) const { return -half_at(82) * (float)(byte_at(2 * s + h) >> 4); }
};

struct Q3_K : Block<256, 110, 4> {
    DEVICE u32 word(int s, int h, int t) const {
        return minus<4>(bit_pairs(32, s, h, t) | (word_at(0, 4 * h + t, s) & EACH_BYTE) << 2);
    }
    DEVICE float scale(int s, int h) const {
        int i = 2 * s + h;
        int code = (byte_at(96 + i % 8) >> 4 * (i / 8) & 15) | (byte_at(104 + i % 4) >> 2 * (i / 4) & 3) << 4;
        return half_at(108) * (float)(code - 32);
    }
};

// The header that Q4_K and Q5_K share: two F16 factors, then eight 6-bit scales and eight 6-bit minimums.
template <int BYTES_> struct SixBitScales : Block<256, BYTES_, 0, true> {
    static constexpr bool PAIRED = true;

    DEVICE float code(int s, int which) const {
        u32 own = this->word_at(0, 1 + which), late = this->word_at(0, 3) >> 4 * which;
        return (float)(__byte_perm(own & 63 * EACH_BYTE, (late & 15 * EACH_BYTE) | (own >> 2 & 48 * EACH_BYTE), s) & 255);
    }
    DEVICE float scale(int s, int) const { return half_to_float((u16)this->word_at(0)) * code(s, 0); }
    DEVICE float offset(int s, int) const { return -half_to_float((u16)(this->word_at(0) >> 16)) * code(s, 1); }
    DEVICE u32 low_bits(int at, int s, int h, int t) const { return this->nibbles(at + 32 * (s / 2) + 16 * h, s % 2, t); }

    DEVICE void scale_pair(Group (&groups)[2], u32 p) const {
        const Words4 header = *(const Words4*)this->base;
        // The bytes of both scales and both minimums, side by side.
        const u32 pick = p % 2 ? 0x7632 : 0x5410, own = __byte_perm(header.at[1], header.at[2], pick);
        const u32 late = __byte_perm(header.at[3], header.at[3] >> 4, pick);
        const u32 codes = p < 2 ? own & 63 * EACH_BYTE : (late & 15 * EACH_BYTE) | (own >> 2 & 48 * EACH_BYTE);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            groups[i].scales[0] = half_to_float((u16)header.at[0]) * (float)(u8)(codes >> 8 * i);
            groups[i].offsets[0] = -half_to_float((u16)(header.at[0] >> 16)) * (float)(u8)(codes >> (16 + 8 * i));
        }
    }
};

struct Q4_K : SixBitScales<144> {
    DEVICE u32 word(int s, int h, int t) const { return low_bits(16, s, h, t); }

    // The high nibbles stay where they are, and flipping their top bit makes them 16 (q - 8).
    DEVICE void decode_pair(Group (&groups)[2], u32 p) const {
        const Words4* from = (const Words4*)(base + 16) + 2 * p;
        const Words4 both[2] = {from[0], from[1]};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 word = both[i / 4].at[i % 4];
            groups[0].words[i] = word & 15 * EACH_BYTE, groups[1].words[i] = (word & 0xf0 * EACH_BYTE) ^ 0x80 * EACH_BYTE;
        }
        scale_pair(groups, p);
        groups[1].offsets[0] = fmaf(8.0f, groups[1].scales[0], groups[1].offsets[0]), groups[1].scales[0] *= 1.0f / 16;
    }
};

struct Q5_K : SixBitScales<176> {
    DEVICE u32 word(int s, int h, int t) const {
        u32 high = word_at(16 + 16 * h, t);
        return low_bits(48, s, h, t) | (__funnelshift_r(high, high, s + 28) & 16 * EACH_BYTE);
    }

    // One turn brings both fifth bits into place, if the second group's values are doubled.
    DEVICE void decode_pair(Group (&groups)[2], u32 p) const {
        const Words4 *fifths = (const Words4*)(base + 16), *from = (const Words4*)(base + 48) + 2 * p;
        const Words4 high[2] = {fifths[0], fifths[1]}, both[2] = {from[0], from[1]};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 word = both[i / 4].at[i % 4], turned = __funnelshift_r(high[i / 4].at[i % 4], high[i / 4].at[i % 4], 2 * p + 28);
            groups[0].words[i] = (word & 15 * EACH_BYTE) | (turned & 16 * EACH_BYTE);
            groups[1].words[i] = (word >> 3 & 30 * EACH_BYTE) | (turned & 32 * EACH_BYTE);
        }
        scale_pair(groups, p);
        groups[1].scales[0] *= 0.5f;
    }
};

// The six bits go to the top of their byte, where flipping one takes the 32 off.
struct Q6_K : Block<256, 210, 128> {
    static constexpr bool CODED_SCALE = true;

    DEVICE u32 word(int s, int h, int t) const {
        u32 low = nibbles(64 * (s / 4) + 32 * (s % 2), s / 2 % 2, 4 * h + t);
        return 4 * low + 64 * (bit_pairs(128, s, h, t) ^ 2 * EACH_BYTE);
    }
    DEVICE float scale_unit() const { return 0.25f * half_at(208); }
    DEVICE int scale_code(int s, int h) const { return (i8)(short_at(192 + 2 * s) >> 8 * h); }
    DEVICE float scale(int s, int h) const { return scale_unit() * (float)scale_code(s, h); }
};

// A block that does not start on a word has its last six bytes first.
struct RegroupedQ6_K : Q6_K {
    DEVICE const u8* codes() const { return base + 4 * lead; }
    DEVICE u32 late_short(int at) const { return *(const u16*)(codes() + at - (at >= BYTES - 6 ? BYTES / 2 * (int)lead : 0)); }

    DEVICE u32 word(int s, int h, int t) const {
        const u32 own = ((const u32*)codes())[4 * s + t], pair = ((const u32*)codes())[32 + 4 * (s / 2) + t];
        return (h ? 4 * own ^ pair * (s % 2 ? 1 : 16) : own) & 0xfc * EACH_BYTE;
    }
    DEVICE float scale_unit() const { return 0.25f * half_to_float((u16)late_short(208)); }
    DEVICE int scale_code(int s, int h) const { return h ? (short)late_short(192 + 2 * s) >> 8 : (i8)late_short(192 + 2 * s); }
    DEVICE float scale(int s, int h) const { return scale_unit() * (float)scale_code(s, h); }
};

struct IQ4_XS : Block<256, 136> {
    DEVICE u32 codes(int s, int t) const { return word_at(8 + 16 * s, t); }
    DEVICE u32 word(int s, int h, int t) const { return nonlinear(codes(s, t), h); }
    DEVICE float scale(int s, int) const {
        int code = (word_at(4) >> 4 * s & 15) | (short_at(2) >> 2 * s & 3) << 4;
        return half_at(0) * (float)(code - 32);
    }
};

struct TQ2_0 : Block<256, 66> {
    DEVICE u32 word(int s, int h, int t) const { return minus<1>(bit_pairs(0, s, h, t)); }
    DEVICE float scale(int, int) const { return half_at(64); }
};

struct TQ1_0 : Block<256, 54> {
    DEVICE u32 word(int s, int h, int t) const {
        int half = 2 * s + h;
        u32 packed = word_at(half < 10 ? 16 * h + 4 * t : half < 15 ? 32 + 4 * t : 48);
        u32 power = (u32)(0x511b090301ull >> 8 * (half < 10 ? s : half < 15 ? half - 10 : t)) & 255;
        u32 even = ((packed & 0x00ff00ffu) * power & 0x00ff00ffu) * 3 >> 8;
        u32 odd = ((packed >> 8 & 0x00ff00ffu) * power & 0x00ff00ffu) * 3;
        return minus<1>((even & 0x00030003u) | (odd & 0x03000300u));
    }
    DEVICE float scale(int, int) const { return half_at(52); }
};

// In the code-book formats, l = 2 h + t / 2 numbers the four runs of eight values in a group.

template <class F> DEVICE u32 signed_half_row(const F& block, int s, int l, int t) {
    return with_signs(((const Words2*)(block.book + 2 * block.row_times_4(s, l)))->at[t & 1], block.signs(s, l), t & 1);
}

struct IQ2_XXS : Block<256, 66, 0, false, 2048> {
    DEVICE u32 row_times_4(int s, int l) const { return add_byte_times(0, word_at(2 + 8 * s, 0), l, 4); }
    DEVICE u32 signs(int s, int l) const { return even_signs(word_at(2 + 8 * s, 1) >> 7 * l); }
    DEVICE u32 word(int s, int h, int t) const { return signed_half_row(*this, s, 2 * h + t / 2, t); }
    DEVICE float scale(int s, int) const { return half_at(0) * (0.125f + 0.25f * (float)(word_at(2 + 8 * s, 1) >> 28)); }
};

struct IQ2_XS : Block<256, 74, 64, false, 4096> {
    DEVICE u32 code(int s, int l) const { return word_at(2 + 8 * s, l / 2) >> 16 * (l % 2); }
    DEVICE u32 row_times_4(int s, int l) const { return 4 * (code(s, l) & 511); }
    DEVICE u32 signs(int s, int l) const { return even_signs(code(s, l) >> 9); }
    DEVICE u32 word(int s, int h, int t) const { return signed_half_row(*this, s, 2 * h + t / 2, t); }
    DEVICE float scale(int s, int h) const { return half_at(0) * (0.125f + 0.25f * (float)(byte_at(66 + s) >> 4 * h & 15)); }
};

struct IQ2_S : Block<256, 82, 64, false, 8192> {
    static constexpr bool CODED_SCALE = true;

    DEVICE u32 row_times_4(int s, int l) const { return add_byte_times(byte_at(66 + s) << (10 - 2 * l) & 0xc00, word_at(2 + 4 * s), l, 4); }
    DEVICE u32 signs(int s, int l) const { return add_byte_times(0, word_at(34 + 4 * s), l, 1); }
    DEVICE u32 word(int s, int h, int t) const { return signed_half_row(*this, s, 2 * h + t / 2, t); }
    DEVICE float scale_unit() const { return 0.125f * half_at(0); }
    DEVICE int scale_code(int s, int h) const { return 2 * byte_at(74 + s) >> 4 * h & 30 | 1; }
    DEVICE float scale(int s, int h) const { return scale_unit() * (float)scale_code(s, h); }
};

struct IQ3_XXS : Block<256, 98, 0, false, 1024> {
    DEVICE u32 seven_signs(int s, int l) const { return word_at(66 + 4 * s) >> 7 * l & 127; }
    DEVICE u32 rows(int s, int h) const { return word_at(2 + 8 * s, h); }

    // In a book whose rows are APART bytes apart, from byte `first` on.
    template <u32 APART = 4> DEVICE u32 word(int s, int h, int t, u32 first = 0) const {
        return with_even_signs(*(const u32*)(book + add_byte_times(first, rows(s, h), t, APART)), seven_signs(s, 2 * h + t / 2), t & 1);
    }
    DEVICE float scale(int s, int) const { return half_at(0) * (0.25f + 0.5f * (float)(word_at(66 + 4 * s) >> 28)); }
};

struct IQ3_S : Block<256, 110, 0, false, 2048> {
    DEVICE u32 word(int s, int h, int t) const {
        u32 row = byte_of(word_at(2 + 8 * s, h), t) | (byte_at(66 + s) << (8 - 4 * h - t) & 0x100);
        return with_signs(book_word(row), byte_of(word_at(74 + 4 * s), 2 * h + t / 2), t & 1);
    }
    DEVICE float scale(int s, int) const { return half_at(0) * (float)(1 + 2 * (byte_at(106 + s / 2) >> 4 * (s % 2) & 15)); }
};

// Eight times the sum of a book entry (-1, 0 or 1) and of 1/8 with the given sign.
DEVICE u32 eighths(u32 entries, bool negative) {
    u32 raised = ((entries & 3 * EACH_BYTE) + EACH_BYTE & 3 * EACH_BYTE) << 3;
    return minus<9>(raised + (negative ? 0 : 2 * EACH_BYTE));
}

struct IQ1_S : Block<256, 50, 0, false, 16384> {
    DEVICE u32 word(int s, int h, int t) const {
        int l = 2 * h + t / 2;
        u32 high = short_at(34 + 2 * s), row = (word_at(2 + 4 * s) >> 8 * l & 255) | (high >> 3 * l & 7) << 8;
        return eighths(book_half_row(row, t), high >> 15);
    }
    DEVICE float scale(int s, int) const { return half_at(0) * (0.125f + 0.25f * (float)(short_at(34 + 2 * s) >> 12 & 7)); }
};

struct IQ1_M : Block<256, 56, 16, false, 16384> {
    DEVICE u32 word(int s, int h, int t) const {
        int l = 2 * h + t / 2;
        u32 high = short_at(32 + 2 * s) >> 4 * l, row = (word_at(4 * s) >> 8 * l & 255) | (high & 7) << 8;
        return eighths(book_half_row(row, t), high & 8);
    }
    DEVICE float scale(int s, int h) const {
        u32 a = word_at(48), b = word_at(52);
        float d = half_to_float((u16)((a >> 12 & 15) | (a >> 24 & 240) | (b >> 4 & 0xf00) | (b >> 16 & 0xf000)));
        return d * (0.125f + 0.25f * (float)(short_at(48 + s / 2 * 2) >> 3 * (2 * (s % 2) + h) & 7));
    }
};

// A float format gives value i of 16 aligned bytes.
template <int BYTES_, bool FITS_BF16_ = false> struct Floats {
    static constexpr int VALUES = 1, BYTES = BYTES_, BOOK_BYTES = 0;
    static constexpr bool FLOAT = true, PAIRED = false, FITS_BF16 = FITS_BF16_;
};

struct F32 : Floats<4> {
    static DEVICE float value(const Words4& words, int i) { return __uint_as_float(words.at[i]); }
};

struct F16 : Floats<2> {
    static DEVICE float value(const Words4& words, int i) { return half_to_float((u16)(words.at[i / 2] >> 16 * (i % 2))); }
};

struct BF16 : Floats<2, true> {
    static DEVICE float value(const Words4& words, int i) { return __uint_as_float(words.at[i / 2] >> 16 * (i % 2) << 16); }
};

struct F8_E4M3 : Floats<1, true> {
    static DEVICE float value(const Words4& words, int i) {
        u32 byte = words.at[i / 4] >> 8 * (i % 4);
        float magnitude = (byte & 127) == 127 ? __uint_as_float(0x7fc00000u) : e4m3(byte);
        return byte & 128 ? -magnitude : magnitude;
    }
};

// The block `offset` bytes after `aligned`, which is on 16 bytes, or on 4 if the format's blocks are not.
template <class F> DEVICE F view_block(const u8* aligned, u32 offset, const u8* book) {
    F block;
    block.lead = F::ALIGN < 4 ? offset % 4 : 0;
    block.base = aligned + (offset - block.lead);
    block.book = book;
    return block;
}

template <class F> DEVICE void scale_group(Group& group, const F& block, int s) {
#pragma unroll
    for (int h = 0; h < (F::SPLIT ? 2 : 1); h++) {
        if constexpr (F::CODED_SCALE) group.scales[0] = block.scale_unit(), group.scale_codes[h] = block.scale_code(s, h);
        else group.scales[h] = block.scale(s, h);
        if constexpr (F::OFFSET) group.offsets[h] = block.offset(s, h);
    }
}

template <class F> DEVICE Group decode_group(const F& block, int s) {
    Group group;
#pragma unroll
    for (int i = 0; i < 8; i++) group.words[i] = block.word(s, i / 4, i % 4);
    scale_group(group, block, s);
    return group;
}

// The whole block of threads starts copying F's code book; it arrives with the next commit.
template <class F, int THREADS> DEVICE void fetch_book(u8* shared, const u8* book) {
    for (u32 at = 16 * threadIdx.x; F::BOOK_BYTES && at < F::BOOK_BYTES; at += 16 * THREADS) copy_async(shared + at, book + at);
}
