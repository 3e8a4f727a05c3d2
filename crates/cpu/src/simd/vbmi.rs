//! Byte permutes and bit shuffles across 64 bytes: AVX-512 VBMI and GFNI, as on Zen 4, Ice Lake and all later ones.

use std::arch::x86_64::*;

use bytemuck::{must_cast, pod_read_unaligned};

use super::{Avx512, Simd, hidden, unroll};

/// A value of this type is proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub struct Vbmi(Avx512);

/// A constant vector of 64 bytes, 16 lanes or 8 pairs of lanes.
macro_rules! table {
    ([$kind:ty; $count:literal], $index:ident => $value:expr) => {
        const {
            let (mut all, mut $index) = ([0; $count], 0);
            while $index < $count {
                all[$index] = $value as $kind;
                $index += 1;
            }
            bytemuck::must_cast::<[$kind; $count], std::arch::x86_64::__m512i>(all)
        }
    };
}
pub(crate) use table;

/// As `dispatch!`, for a `Vbmi`.
macro_rules! with_vbmi {
    ($proof:ident => $body:expr) => {{
        let _: $crate::simd::Vbmi = $proof;
        $crate::simd::dispatch!(
            @enter $proof, $body, "avx2,fma,f16c,bmi1,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,gfni"
        )
    }};
}
pub(crate) use with_vbmi;

/// Methods whose bodies are instructions on registers.
macro_rules! instructions {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {
        $($(#[$doc])*
        #[inline(always)]
        pub fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` exists only where the processor has the instructions.
            unsafe { $body }
        })*
    };
}

impl Vbmi {
    pub fn is_present() -> bool {
        is_x86_feature_detected!("avx512vbmi") && is_x86_feature_detected!("gfni")
    }

    /// # Safety
    /// It `is_present`.
    pub(super) unsafe fn new(s: Avx512) -> Self {
        Self(s)
    }

    #[inline(always)]
    pub fn wide(self) -> Avx512 {
        self.0
    }

    /// Lane i has the sum of vector i, in an order that is the same for all. Absent ones count as 0.
    #[inline(always)]
    pub fn sums(self, vectors: &[__m512]) -> __m512 {
        let (s, mut all) = (self.0, [self.0.zero(); 16]);
        all[..vectors.len()].copy_from_slice(vectors);
        unroll!(AT in [0, 1, 2, 3, 4, 5, 6, 7] { all[AT] = self.fold_lanes(all[2 * AT], all[2 * AT + 1]) });
        unroll!(AT in [0, 1, 2, 3] { all[AT] = self.fold_pairs(all[2 * AT], all[2 * AT + 1]) });
        for (to, first) in [(0, 0), (1, 2), (0, 0)] {
            let [even, odd] = s.even_and_odd_quads(must_cast(all[first]), must_cast(all[first + 1]));
            all[to] = s.add(must_cast(even), must_cast(odd));
        }
        all[0]
    }

    /// Keeps a large table where it is. Else the compiler copies it to the stack, where its vectors straddle cache lines.
    #[inline(always)]
    pub fn in_place<T>(self, table: &T) -> &T {
        // SAFETY: the address stays that of the table.
        unsafe { &*hidden(std::ptr::from_ref(table).cast()).cast() }
    }

    instructions! {
        /// Of 16, 32 or 64 bytes. Zeros follow.
        fn load(bytes: &[u8]) -> __m512i {
            match bytes.len() {
                16 => _mm512_zextsi128_si512(pod_read_unaligned(bytes)),
                32 => _mm512_zextsi256_si512(pod_read_unaligned(bytes)),
                _ => pod_read_unaligned(bytes),
            }
        }
        /// The first in the even pairs of lanes, and the second in the odd ones.
        fn alternate(words: [i64; 2]) -> __m512i { _mm512_mask_set1_epi64(_mm512_set1_epi64(words[0]), 0xaa, words[1]) }
        fn splat_half(bits: u16) -> __m512 { _mm512_broadcastss_ps(_mm_cvtph_ps(_mm_cvtsi32_si128(bits.into()))) }
        /// Halves each quad of both: two sums of `a` and two of `b`, in turn.
        fn fold_lanes(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b)) }
        /// Adds each quad's halves: those of `a`, and then those of `b`.
        fn fold_pairs(a: __m512, b: __m512) -> __m512 {
            _mm512_add_ps(_mm512_shuffle_ps::<0b01_00_01_00>(a, b), _mm512_shuffle_ps::<0b11_10_11_10>(a, b))
        }
        /// The two F16 values of `bits` in turn.
        fn splat_two_halves(bits: i32) -> __m512 { _mm512_cvtph_ps(_mm256_set1_epi32(bits)) }
        fn splat_quad(bytes: [u8; 16]) -> __m512i { _mm512_broadcast_i32x4(must_cast(bytes)) }
        /// Each even lane twice.
        fn even_floats(lanes: __m512) -> __m512 { _mm512_moveldup_ps(lanes) }
        /// Exchanges the halves of each quad.
        fn swap_eights(bytes: __m512i) -> __m512i { _mm512_shuffle_epi32::<0b01_00_11_10>(bytes) }
        /// Byte `indices[i] mod 64` of the table in each byte i.
        fn bytes_of(table: __m512i, indices: __m512i) -> __m512i { _mm512_permutexvar_epi8(indices, table) }
        /// `bytes_of` in the bytes of `mask`, and `others` elsewhere.
        fn bytes_where(mask: u64, table: __m512i, indices: __m512i, others: __m512i) -> __m512i {
            _mm512_mask_permutexvar_epi8(others, mask, indices, table)
        }
        fn bytes_of_two(tables: [__m512i; 2], indices: __m512i) -> __m512i {
            _mm512_permutex2var_epi8(tables[0], indices, tables[1])
        }
        fn lanes_of_two(tables: [__m512i; 2], indices: __m512i) -> __m512i {
            _mm512_permutex2var_epi32(tables[0], indices, tables[1])
        }
        fn floats_of(table: __m512, indices: __m512i) -> __m512 { _mm512_permutexvar_ps(indices, table) }
        /// The lower halves of both, and their upper halves.
        fn regroup(two: [__m512i; 2]) -> [__m512i; 2] {
            [_mm512_shuffle_i64x2::<0b01_00_01_00>(two[0], two[1]), _mm512_shuffle_i64x2::<0b11_10_11_10>(two[0], two[1])]
        }
        /// The bytes of both in turn: those of the even pairs of lanes, and those of the odd ones.
        fn interleave(two: [__m512i; 2]) -> [__m512i; 2] {
            [_mm512_unpacklo_epi8(two[0], two[1]), _mm512_unpackhi_epi8(two[0], two[1])]
        }
        /// In each byte i, the eight bits of its own pair of lanes that start at bit `starts[i]`, going round.
        fn bit_fields(words: __m512i, starts: __m512i) -> __m512i { _mm512_multishift_epi64_epi8(starts, words) }
        /// Bit i of each byte becomes the parity of those of its bits that are in `sources[i]`.
        fn parities(bytes: __m512i, sources: [u8; 8]) -> __m512i {
            _mm512_gf2p8affine_epi64_epi8::<0>(bytes, _mm512_set1_epi64(i64::from_be_bytes(sources)))
        }
        /// `parities`, with the `sources` for each pair of lanes, the first in its highest byte.
        fn parities_by(bytes: __m512i, sources: __m512i) -> __m512i { _mm512_gf2p8affine_epi64_epi8::<0>(bytes, sources) }
        fn top_bits(bytes: __m512i) -> u64 { _mm512_movepi8_mask(bytes) }
        /// The bytes of `late` where the mask is set.
        fn blend(mask: u64, early: __m512i, late: __m512i) -> __m512i { _mm512_mask_blend_epi8(mask, early, late) }
        /// In each byte, the bits of `mask` from `own` and the rest from `others`.
        fn merge_bits(mask: u8, own: __m512i, others: __m512i) -> __m512i {
            _mm512_ternarylogic_epi32::<0xe2>(own, _mm512_set1_epi8(mask as i8), others)
        }
        fn negate(lanes: __m512i) -> __m512i { _mm512_sub_epi32(must_cast([0u32; 16]), lanes) }
    }
}
