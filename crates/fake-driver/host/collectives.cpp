// Operations of a whole warp. Fragment layouts follow the PTX ISA, where lane = 4 * group + member.
#include "fiber.h"

#include <immintrin.h>
#include <string.h>

namespace host {

#define EACH_LANE(lane, mask) \
    for (unsigned rest = mask, lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

void nothing(Thread*, unsigned) {}

// Operands: the value's two words and the source lane. A source that takes no part gives poison.
void shuffle(Thread* lanes, unsigned mask) {
    EACH_LANE(lane, mask) {
        unsigned source = lanes[lane].operands[2];
        if (mask >> source & 1) memcpy(lanes[lane].value.words, lanes[source].operands, 8);
        else memset(lanes[lane].value.words, 0xff, 8);
    }
}

template <class Combine> static void reduce(Thread* lanes, unsigned mask, unsigned result, Combine combine) {
    EACH_LANE(lane, mask) result = combine(result, lanes[lane].operands[0], lane);
    EACH_LANE(lane, mask) lanes[lane].value.words[0] = result;
}

void ballot(Thread* lanes, unsigned mask) {
    reduce(lanes, mask, 0, [](unsigned votes, unsigned vote, unsigned lane) { return votes | (vote != 0) << lane; });
}

void reduce_max(Thread* lanes, unsigned mask) {
    reduce(lanes, mask, 0, [](unsigned a, unsigned b, unsigned) { return a > b ? a : b; });
}

static void require_whole_warp(unsigned mask) {
    if (~mask) fail("a matrix instruction lacks some lanes of its warp");
}

// Lane l names row l % 8 of matrix l / 8. A lane gets row `group`, columns 2 * member and the next, of each matrix.
template <bool TRANSPOSED> static void load(Thread* lanes, unsigned mask) {
    require_whole_warp(mask);
    unsigned short matrices[4][8][8];
    for (int lane = 0; lane < 32; lane++) memcpy(matrices[lane / 8][lane % 8], lanes[lane].value.address, 16);
    for (int lane = 0; lane < 32; lane++) {
        int row = lane / 4, column = lane % 4 * 2;
        for (int m = 0; m < 4; m++) {
            auto at = [&](int c) -> unsigned { return TRANSPOSED ? matrices[m][c][row] : matrices[m][row][c]; };
            lanes[lane].value.words[m] = at(column) | at(column + 1) << 16;
        }
    }
}

void load_matrices(Thread* lanes, unsigned mask) { load<false>(lanes, mask); }

void load_matrices_transposed(Thread* lanes, unsigned mask) { load<true>(lanes, mask); }

// All shapes lay their words out alike. With A of 8 * HALVES rows, and rows of 4 * STEPS words:
//   operands[step * HALVES + half] is word 4 * step + member of A's row 8 * half + group,
//   operands[4 + step] is word 4 * step + member of B's column `group`,
//   value[2 * half + i] is C's row 8 * half + group, column 2 * member + i.
template <class Element, int HALVES, int STEPS> static void multiply(Thread* lanes, unsigned mask) {
    require_whole_warp(mask);
    const bool swapped = has_flaw(WRONG_MATRICES);
    typename Element::Columns b[4 * STEPS];
    for (int word = 0; word < 4 * STEPS; word++) {
        auto column = [&](int group) { return (int)lanes[4 * (group ^ swapped) + word % 4].operands[4 + word / 4]; };
        b[word] = Element::unpack(
            _mm256_setr_epi32(column(0), column(1), column(2), column(3), column(4), column(5), column(6), column(7)));
    }
    for (int row = 0; row < 8 * HALVES; row++) {
        Thread* members = lanes + row % 8 * 4;
        int half = row / 8;
        typename Element::Row c;
        for (int m = 0; m < 4; m++) memcpy((char*)&c + 8 * m, members[m].value.words + 2 * half, 8);
        for (int word = 0; word < 4 * STEPS; word++)
            c = Element::add(c, members[word % 4].operands[word / 4 * HALVES + half], b[word]);
        for (int m = 0; m < 4; m++) memcpy(members[m].value.words + 2 * half, (char*)&c + 8 * m, 8);
    }
}

// Four signed bytes a word.
struct Bytes {
    typedef __m256i Row;
    struct Columns { __m256i even, odd; };
    static Columns unpack(__m256i words) {
        return {_mm256_srai_epi16(_mm256_slli_epi16(words, 8), 8), _mm256_srai_epi16(words, 8)};
    }
    static Row add(Row c, unsigned word, Columns b) {
        Columns a = unpack(_mm256_set1_epi32(word));
        Row products = _mm256_add_epi32(_mm256_madd_epi16(a.even, b.even), _mm256_madd_epi16(a.odd, b.odd));
        return _mm256_add_epi32(c, products);
    }
};

// Two F16 values a word.
struct Halves {
    typedef __m256 Row;
    struct Columns { __m256 even, odd; };
    static Columns unpack(__m256i words) {
        auto widen = [](__m256i low) {
            return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
        };
        return {widen(_mm256_and_si256(words, _mm256_set1_epi32(0xffff))), widen(_mm256_srli_epi32(words, 16))};
    }
    static Row add(Row c, unsigned word, Columns b) {
        auto spread = [](short half) { return _mm256_cvtph_ps(_mm_set1_epi16(half)); };
        return _mm256_fmadd_ps(spread(word >> 16), b.odd, _mm256_fmadd_ps(spread(word), b.even, c));
    }
};

// Two BF16 values a word.
struct UpperHalves {
    typedef __m256 Row;
    struct Columns { __m256 even, odd; };
    static Columns unpack(__m256i words) {
        return {_mm256_castsi256_ps(_mm256_slli_epi32(words, 16)), _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_srli_epi32(words, 16), 16))};
    }
    static Row add(Row c, unsigned word, Columns b) {
        const Columns a = unpack(_mm256_set1_epi32(word));
        return _mm256_fmadd_ps(a.odd, b.odd, _mm256_fmadd_ps(a.even, b.even, c));
    }
};

void multiply_m8n8k16_s8(Thread* lanes, unsigned mask) { multiply<Bytes, 1, 1>(lanes, mask); }

void multiply_m16n8k16_s8(Thread* lanes, unsigned mask) { multiply<Bytes, 2, 1>(lanes, mask); }

void multiply_m16n8k32_s8(Thread* lanes, unsigned mask) { multiply<Bytes, 2, 2>(lanes, mask); }

void multiply_m16n8k8_f16(Thread* lanes, unsigned mask) { multiply<Halves, 2, 1>(lanes, mask); }

void multiply_m16n8k16_f16(Thread* lanes, unsigned mask) { multiply<Halves, 2, 2>(lanes, mask); }

void multiply_m16n8k16_bf16(Thread* lanes, unsigned mask) { multiply<UpperHalves, 2, 2>(lanes, mask); }

}  // namespace host
