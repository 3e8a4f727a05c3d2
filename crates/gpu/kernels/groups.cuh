// Whole groups of 32 weights, as a lane of a decode step's product takes them. Such a product is bound by its decoder, so
// some formats have a form of their own here. Each gives the values of `formats.cuh`.
#pragma once
#include "formats.cuh"

constexpr int THREADS = 256;

// The order of a group's values in its words, which the inputs must follow.
//   Nibbles  0 16 1 17 2 18 ...
//   Signs    3 7 2 6 1 5 0 4 in each run of eight
enum Order { InTurn, Nibbles, Signs };

// Four neighbouring lanes have eight inputs each. Orders them, and returns the lane's new place among the four.
template <Order ORDER> DEVICE u32 reorder(Words2& bytes) {
    const u32 member = threadIdx.x % 4;
    if constexpr (ORDER == Signs) bytes = {{__byte_perm(bytes.at[0], bytes.at[1], 0x6273), __byte_perm(bytes.at[0], bytes.at[1], 0x4051)}};
    if constexpr (ORDER == Nibbles) {
        const u32 other = __shfl_xor_sync(ALL_LANES, member < 2 ? bytes.at[1] : bytes.at[0], 2);
        const u32 low = member < 2 ? bytes.at[0] : other, high = member < 2 ? other : bytes.at[1];
        bytes = {{__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)}};
        return member % 2 * 2 + member / 2;
    }
    return member;
}

// All threads of a block make a book, commit their copies, and later store it. This one is used as it is.
template <class F> struct CopiedBook {
    static constexpr int BYTES = F::BOOK_BYTES;
    DEVICE CopiedBook(u8* shared, const u8* book) { fetch_book<F, THREADS>(shared, book); }
    DEVICE void store(u8*) const {}
};

// With TWO_TERMS, a value is the sum of its bytes in `words` and `more_words`.
template <class F> struct PlainGroups {
    static constexpr Order ORDER = InTurn;
    static constexpr bool TWO_TERMS = false;
    using Book = CopiedBook<F>;
    static DEVICE Group decode(const F& block, int s) { return decode_group(block, s); }
};

// Shared memory has room for so many copies of the book.
template <class F, int BOOK_COPIES> struct Groups : PlainGroups<F> {};

// AMD's permutes cannot spread a sign, and take a byte to select a byte.
#ifndef __HIP__

// A permute takes half of the table. A code of the other half gives -1 from the negative values, and 0 from the positive
// ones, which are raised by 1 for that.
template <class F> struct NonlinearGroups : PlainGroups<F> {
    static constexpr Order ORDER = Nibbles;
    static constexpr bool TWO_TERMS = true;

    static DEVICE Group decode(const F& block, int s) {
        Group group;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 selectors = block.codes(s, i / 2) >> 16 * (i % 2);
            group.words[i] = ptx::prmt(kept(NONLINEAR[0]), NONLINEAR[1], selectors);
            group.more_words[i] = ptx::prmt(kept(NONLINEAR[2] + EACH_BYTE), NONLINEAR[3] + EACH_BYTE, selectors ^ 0x8888);
        }
        group.scales[0] = block.scale(s, 0);
        return group;
    }
};

template <int N> struct Groups<IQ4_NL, N> : NonlinearGroups<IQ4_NL> {};
template <int N> struct Groups<IQ4_XS, N> : NonlinearGroups<IQ4_XS> {};

// The books of eight values have the magnitudes 8, 25 and 43. In shared memory a row is a word of selectors among those,
// and the signs join it as each selector's third bit.
template <class F> struct SelectorGroups : PlainGroups<F> {
    static constexpr Order ORDER = Signs;

    struct Book {
        static constexpr int BYTES = F::BOOK_BYTES / 2, EACH = BYTES / 4 / THREADS;
        Words2 rows[EACH];

        DEVICE Book(u8*, const u8* book) {
#pragma unroll
            for (int i = 0; i < EACH; i++) rows[i] = ((const Words2*)book)[i * THREADS + threadIdx.x];
        }

        DEVICE void store(u8* shared) const {
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                const u32 selectors = (rows[i].at[0] >> 4 & 3 * EACH_BYTE) | (rows[i].at[1] & 0x30 * EACH_BYTE);
                ((u32*)shared)[i * THREADS + threadIdx.x] = __byte_perm(selectors, 0, 0x0123);
            }
        }
    };

    static DEVICE Group decode(const F& block, int s) {
        Group group;
#pragma unroll
        for (int l = 0; l < 4; l++) {
            // Copies of the signs, nine bits apart, bring another of them to each nibble.
            const u32 selectors = *(const u32*)(block.book + block.row_times_4(s, l)) | (block.signs(s, l) * 0x08040201u >> 1 & 0x44444444u);
#pragma unroll
            for (int i = 0; i < 2; i++) group.words[2 * l + i] = ptx::prmt(kept(0x002b1908u), 0x00d5e7f8u, selectors >> 16 * i);
        }
        scale_group(group, block, s);
        return group;
    }
};

template <int N> struct Groups<IQ2_XXS, N> : SelectorGroups<IQ2_XXS> {};
template <int N> struct Groups<IQ2_XS, N> : SelectorGroups<IQ2_XS> {};
template <int N> struct Groups<IQ2_S, N> : SelectorGroups<IQ2_S> {};

// Lanes that look up random rows of one book mostly take three turns at the banks. A row's copies lie side by side.
template <int COPIES> struct SpreadBook {
    static constexpr int BYTES = IQ3_XXS::BOOK_BYTES * COPIES, EACH = BYTES / 16 / THREADS;
    u32 rows[EACH];

    DEVICE SpreadBook(u8*, const u8* book) {
#pragma unroll
        for (int i = 0; i < EACH; i++) rows[i] = ((const u32*)book)[(i * THREADS + threadIdx.x) / (COPIES / 4)];
    }

    DEVICE void store(u8* shared) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) ((Words4*)shared)[i * THREADS + threadIdx.x] = {{rows[i], rows[i], rows[i], rows[i]}};
    }
};

template <> struct SpreadBook<1> : CopiedBook<IQ3_XXS> { using CopiedBook::CopiedBook; };

template <int COPIES> struct Groups<IQ3_XXS, COPIES> : PlainGroups<IQ3_XXS> {
    using Book = SpreadBook<COPIES>;

    static DEVICE Group decode(const IQ3_XXS& block, int s) {
        Group group;
#pragma unroll
        for (int i = 0; i < 8; i++) group.words[i] = block.word<4 * COPIES>(s, i / 4, i % 4, threadIdx.x % COPIES * 4);
        scale_group(group, block, s);
        return group;
    }
};

#endif
