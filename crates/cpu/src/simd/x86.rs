//! The vector operations for AVX2, with and without AVX-VNNI, and for AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{bytes_of, must_cast, pod_read_unaligned};

use super::{Simd, UNIT_STEPS, Vbmi, fetch, unroll};

#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool = false>(());

#[derive(Clone, Copy, Debug)]
pub struct Avx512 {
    narrow: Avx2,
    gathers: bool,
    /// Only where it is present.
    vbmi: bool,
}

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Avx2(()))
    }
}

impl Avx512 {
    pub fn detect() -> Option<Avx512> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(|narrow| Avx512 { narrow, gathers: false, vbmi: Vbmi::is_present() })
    }

    /// Loads, gathers, and the fastest.
    #[cfg(test)]
    pub fn ways(self) -> [Avx512; 3] {
        let plain = Avx512 { vbmi: false, ..self };
        [plain.with_gathers(false), plain.with_gathers(true), self]
    }

    pub fn vbmi(self) -> Option<Vbmi> {
        // SAFETY: the flag says that it is present.
        self.vbmi.then(|| unsafe { Vbmi::new(self) })
    }

    #[inline(always)]
    pub fn with_gathers(self, gathers: bool) -> Avx512 {
        Avx512 { gathers, ..self }
    }
}

/// Functions that hide where a value came from, and cost no instruction.
macro_rules! barriers {
    ($($name:ident: $vector:ty, $class:ident, $feature:literal, [$($option:ident),*];)*) => {
        $(#[target_feature(enable = $feature)]
        #[inline]
        fn $name(mut a: $vector) -> $vector {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout($class) a, options(nostack, preserves_flags $(, $option)*)) };
            a
        })*
    };
}

// The `opaque` ones keep the compiler from merging shuffles into slower ones. The `settle` ones also stay in order.
barriers! {
    opaque: __m256i, ymm_reg, "avx", [pure, nomem];
    opaque_wide: __m512i, zmm_reg, "avx512f", [pure, nomem];
    settle_quad: __m128i, xmm_reg, "avx", [];
    settle_octet: __m256i, ymm_reg, "avx", [];
}

/// Methods whose bodies are instructions on registers. None touches memory through a pointer.
macro_rules! instructions {
    ($($seen:vis fn $name:ident $(<$life:lifetime>)? ($this:ident $(, $argument:ident: $kind:ty)*) -> $result:ty $body:block)*) => {
        $(#[inline(always)]
        $seen fn $name $(<$life>)? ($this $(, $argument: $kind)*) -> $result {
            // SAFETY: `self` exists only where the processor has the instructions.
            unsafe { $body }
        })*
    };
}

/// Methods that are one instruction on two vectors.
macro_rules! binary {
    ($vector:ty: $($name:ident = $instruction:ident),*) => {
        instructions! { $(fn $name(self, a: $vector, b: $vector) -> $vector { $instruction(a, b) })* }
    };
}

/// The vector made of `$item(i)` for each listed i.
macro_rules! assemble {
    ($item:ident: $($index:literal)*) => { must_cast([$($item($index)),*]) };
}

impl<const VNNI: bool> Avx2<VNNI> {
    instructions! {
        // Value 2 i + q in lane i of quad q.
        fn deal(self, octet: __m256) -> __m256 {
            _mm256_permutevar8x32_ps(octet, opaque(self.ints(|lane| (lane % 4 * 2 + lane / 4) as u32)))
        }
        // Halves each quad's 16-bit sums: two lanes for those of `a`, and two for those of `b`.
        fn fold_shorts(self, a: __m256i, b: __m256i) -> __m256 {
            must_cast(opaque(_mm256_add_epi16(_mm256_blend_epi32::<0b1100_1100>(a, b), _mm256_alignr_epi8::<8>(b, a))))
        }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const SHORT_SUMS: bool = !VNNI;
    const SUM_START: u32 = if VNNI { UNIT_STEPS } else { 0 };
    type Ints = __m256i;
    type Floats = __m256;
    type Octet = Avx2;

    #[inline(always)]
    fn octet(self) -> Avx2 {
        Avx2(())
    }

    #[inline(always)]
    fn extend(self, octet: __m256) -> __m256 {
        octet
    }

    #[inline(always)]
    fn ints(self, lane: impl Fn(usize) -> u32) -> __m256i {
        assemble!(lane: 0 1 2 3 4 5 6 7)
    }

    binary!(__m256i: and = _mm256_and_si256, or = _mm256_or_si256, xor = _mm256_xor_si256);
    binary!(__m256i: shift_left = _mm256_sllv_epi32, shift_right = _mm256_srlv_epi32);
    binary!(__m256i: add_ints = _mm256_add_epi32, add_bytes = _mm256_add_epi8, mul_shorts = _mm256_mullo_epi16);
    binary!(__m256: add = _mm256_add_ps, sub = _mm256_sub_ps, mul = _mm256_mul_ps, div = _mm256_div_ps);
    binary!(__m256: min = _mm256_min_ps, max = _mm256_max_ps);

    instructions! {
        fn spread(self, octet: __m256, first: usize) -> __m256 {
            // The calls for one octet share the shuffle that crosses quads.
            _mm256_permutevar_ps(self.deal(octet), self.splat_int(first as u32 / 2))
        }
        fn settle(self, a: __m256i) -> __m256i { settle_octet(a) }
        fn splat_int(self, value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn lookup(self, table: __m256i, indices: __m256i) -> __m256i { _mm256_shuffle_epi8(opaque(table), indices) }
        // Settling each quad keeps the compiler from loading everything first and running out of registers.
        fn pick(self, lane: impl Fn(usize) -> u32 + Copy) -> __m256i {
            let low = settle_quad(assemble!(lane: 0 1 2 3));
            _mm256_setr_m128i(low, settle_quad(assemble!(lane: 4 5 6 7)))
        }
        fn pick_pairs(self, two_lanes: impl Fn(usize) -> u64 + Copy) -> __m256i {
            // Broadcasts are plain loads, and blends need no shuffle unit.
            let mut all = opaque(_mm256_set1_epi64x(two_lanes(0) as i64));
            unroll!(PAIR in [1, 2, 3] {
                let pair = opaque(_mm256_set1_epi64x(two_lanes(PAIR) as i64));
                all = settle_octet(_mm256_blend_epi32::<{ 3 << (2 * PAIR) }>(all, pair));
            });
            all
        }
        fn quads<'a>(self, quad: impl Fn(usize) -> &'a [u8; 16]) -> __m256i {
            _mm256_setr_m128i(must_cast(*quad(0)), must_cast(*quad(1)))
        }
        fn widen_bytes(self, bytes: &[u8]) -> __m256i {
            _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(pod_read_unaligned(&bytes[..8])))
        }
        fn widen_shorts(self, bytes: &[u8]) -> __m256i { _mm256_cvtepu16_epi32(pod_read_unaligned(&bytes[..16])) }
        fn pack_bytes(self, v: [__m256i; 4]) -> __m256i {
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
            _mm256_permutevar8x32_epi32(bytes, self.ints(|lane| (lane % 2 * 4 + lane / 2) as u32))
        }
        fn transpose_quads(self, v: [__m256i; 4]) -> [__m256i; 4] {
            let (a, b) = (_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpacklo_epi32(v[2], v[3]));
            let (c, d) = (_mm256_unpackhi_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[2], v[3]));
            let low = [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)];
            [low[0], low[1], _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)]
        }
        fn signed(self, centre: u8, magnitudes: __m256i, signs: &[u64], first: usize) -> __m256i {
            let bits = self.ints(|lane| 0x0804_0201 << (4 * (lane % 2)));
            let spread = self.ints(|lane| 0x0101_0101 * (lane as u32 / 2));
            let flags = self.lookup(self.splat_int(fetch(&bytemuck::cast_slice(signs)[first / 32])), spread);
            // Positive and not zero, but carries into the sign when the bit is added.
            let below_sign = self.or(_mm256_sub_epi8(self.splat_byte(0x80), bits), self.splat_byte(1));
            let values = _mm256_sign_epi8(magnitudes, self.add_bytes(self.and(flags, bits), below_sign));
            self.add_bytes(values, self.splat_byte(centre))
        }
        fn byte_where(self, value: u8, flags: __m256i, bits: __m256i) -> __m256i {
            // The top bit negates, so its bytes are negated twice.
            _mm256_sign_epi8(_mm256_sign_epi8(self.splat_byte(value), bits), self.and(flags, bits))
        }
        fn accumulate(self, partial: __m256i, codes: __m256i, x: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpbusd_avx_epi32(partial, codes, x)
            } else {
                _mm256_add_epi16(partial, _mm256_maddubs_epi16(codes, x))
            }
        }
        fn total(self, partial: __m256i) -> __m256i {
            if VNNI { partial } else { _mm256_madd_epi16(partial, _mm256_set1_epi16(1)) }
        }
        // The multipliers are the scarcer units, so shuffles and additions first leave one lane for each quad.
        fn add_small_quads(self, sum: __m256, v: [__m256i; 4], scales: __m256) -> __m256 {
            let (a, b) = (self.fold_shorts(v[0], v[1]), self.fold_shorts(v[2], v[3]));
            let (evens, odds) = (_mm256_shuffle_ps::<0b10_00_10_00>(a, b), _mm256_shuffle_ps::<0b11_01_11_01>(a, b));
            let totals = self.total(_mm256_add_epi16(must_cast(evens), must_cast(odds)));
            self.fma(self.convert(totals), self.deal(scales), sum)
        }
        fn splat(self, value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn convert(self, ints: __m256i) -> __m256 { _mm256_cvtepi32_ps(ints) }
        fn round(self, a: __m256) -> __m256i { _mm256_cvtps_epi32(a) }
        fn halves(self, lane: impl Fn(usize) -> u16) -> __m256 { _mm256_cvtph_ps(assemble!(lane: 0 1 2 3 4 5 6 7)) }
        fn low_halves(self, lanes: __m256i) -> __m256 {
            let low = self.and(lanes, self.splat_int(0xffff));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        }
        fn load_halves(self, bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(pod_read_unaligned(&bytes[..16])) }
        fn store_halves(self, a: __m256, bytes: &mut [u8]) -> () {
            bytes[..16].copy_from_slice(bytes_of(&_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)));
        }
        fn fma(self, a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn swap_pairs(self, a: __m256) -> __m256 { _mm256_permute_ps::<0b10_11_00_01>(a) }
        fn sums(self, v: [__m256; 4]) -> [f32; 4] {
            let quads = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
            must_cast(_mm_add_ps(_mm256_castps256_ps128(quads), _mm256_extractf128_ps::<1>(quads)))
        }
        fn largest(self, a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl Avx512 {
    instructions! {
        fn split(self, a: __m512) -> (__m256, __m256) { (_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)) }
        fn join(self, low: __m256i, high: __m256i) -> __m512i {
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
        fn pair(self, low: &[u8; 32], high: &[u8; 32]) -> __m512i {
            opaque_wide(self.join(must_cast(*low), must_cast(*high)))
        }
        pub fn even_and_odd_quads(self, a: __m512i, b: __m512i) -> [__m512i; 2] {
            let (a, b) = (opaque_wide(a), opaque_wide(b));
            [_mm512_shuffle_i32x4::<0b10_00_10_00>(a, b), _mm512_shuffle_i32x4::<0b11_01_11_01>(a, b)]
        }
        fn fold(self, a: __m512) -> __m256 {
            let (low, high) = self.split(a);
            _mm256_add_ps(low, high)
        }
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const SHORT_SUMS: bool = false;
    const SUM_START: u32 = UNIT_STEPS;
    type Ints = __m512i;
    type Floats = __m512;
    type Octet = Avx2;

    #[inline(always)]
    fn octet(self) -> Avx2 {
        self.narrow
    }

    #[inline(always)]
    fn ints(self, lane: impl Fn(usize) -> u32) -> __m512i {
        assemble!(lane: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    }

    #[inline(always)]
    fn pick(self, lane: impl Fn(usize) -> u32 + Copy) -> __m512i {
        self.join(
            self.narrow.pick(lane),
            self.narrow.pick(
                #[inline(always)]
                |index| lane(index + 8),
            ),
        )
    }

    #[inline(always)]
    fn pick_pairs(self, two_lanes: impl Fn(usize) -> u64 + Copy) -> __m512i {
        let low = self.narrow.pick_pairs(two_lanes);
        self.join(
            low,
            self.narrow.pick_pairs(
                #[inline(always)]
                |index| two_lanes(index + 4),
            ),
        )
    }

    #[inline(always)]
    fn quads<'a>(self, quad: impl Fn(usize) -> &'a [u8; 16]) -> __m512i {
        self.join(self.narrow.quads(&quad), self.narrow.quads(|index| quad(index + 2)))
    }

    /// Loads of 32 bytes take a third fewer instructions than those of 16.
    #[inline(always)]
    fn turn_eight<'a>(self, row: impl Fn(usize) -> &'a [u8; 32]) -> [[__m512i; 4]; 2] {
        let mut pairs = [[self.splat_int(0); 4]; 2];
        unroll!(PAIR in [0, 1, 2, 3, 4, 5, 6, 7] {
            let first = PAIR / 4 * 8 + PAIR % 4;
            pairs[PAIR / 4][PAIR % 4] = self.pair(row(first), row(first + 4));
        });
        let (early, late) = (self.transpose_quads(pairs[0]), self.transpose_quads(pairs[1]));
        unroll!(WORD in [0, 1, 2, 3] { [pairs[0][WORD], pairs[1][WORD]] = self.even_and_odd_quads(early[WORD], late[WORD]) });
        pairs
    }

    #[inline(always)]
    fn prefers_gathers(self) -> bool {
        self.gathers
    }

    #[inline(always)]
    fn with_fixed_look_ups(self, work: impl FnOnce(Self)) {
        if self.gathers { work(self.with_gathers(true)) } else { work(self.with_gathers(false)) }
    }

    #[inline(always)]
    unsafe fn gather<const BYTES: usize>(self, table: &[[i8; BYTES]], indices: __m512i) -> __m512i {
        // SAFETY: the processor has the instructions, and the caller vouches for the indices.
        unsafe {
            if const { BYTES == 4 } {
                _mm512_i32gather_epi32::<4>(indices, table.as_ptr().cast())
            } else {
                _mm512_i64gather_epi64::<8>(indices, table.as_ptr().cast())
            }
        }
    }

    #[inline(always)]
    fn total(self, partial: __m512i) -> __m512i {
        partial
    }

    #[inline(always)]
    fn sums(self, v: [__m512; 4]) -> [f32; 4] {
        self.narrow.sums([self.fold(v[0]), self.fold(v[1]), self.fold(v[2]), self.fold(v[3])])
    }

    #[inline(always)]
    fn largest(self, a: __m512) -> f32 {
        let (low, high) = self.split(a);
        self.narrow.largest(self.narrow.max(low, high))
    }

    binary!(__m512i: and = _mm512_and_si512, or = _mm512_or_si512, xor = _mm512_xor_si512);
    binary!(__m512i: shift_left = _mm512_sllv_epi32, shift_right = _mm512_srlv_epi32);
    binary!(__m512i: add_ints = _mm512_add_epi32, add_bytes = _mm512_add_epi8, mul_shorts = _mm512_mullo_epi16);
    binary!(__m512: add = _mm512_add_ps, sub = _mm512_sub_ps, mul = _mm512_mul_ps, div = _mm512_div_ps);
    binary!(__m512: min = _mm512_min_ps, max = _mm512_max_ps);

    instructions! {
        fn extend(self, octet: __m256) -> __m512 { _mm512_zextps256_ps512(octet) }
        fn spread(self, octet: __m256, first: usize) -> __m512 {
            _mm512_permutexvar_ps(self.ints(|lane| (first + lane / 4) as u32), _mm512_castps256_ps512(octet))
        }
        fn lookup(self, table: __m512i, indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(opaque_wide(table), indices)
        }
        fn splat_int(self, value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn widen_bytes(self, bytes: &[u8]) -> __m512i { _mm512_cvtepu8_epi32(pod_read_unaligned(&bytes[..16])) }
        fn widen_shorts(self, bytes: &[u8]) -> __m512i { _mm512_cvtepu16_epi32(pod_read_unaligned(&bytes[..32])) }
        fn pack_bytes(self, v: [__m512i; 4]) -> __m512i {
            let bytes = _mm512_packs_epi16(_mm512_packs_epi32(v[0], v[1]), _mm512_packs_epi32(v[2], v[3]));
            _mm512_permutexvar_epi32(self.ints(|lane| (lane % 4 * 4 + lane / 4) as u32), bytes)
        }
        fn transpose_quads(self, v: [__m512i; 4]) -> [__m512i; 4] {
            let (a, b) = (_mm512_unpacklo_epi32(v[0], v[1]), _mm512_unpacklo_epi32(v[2], v[3]));
            let (c, d) = (_mm512_unpackhi_epi32(v[0], v[1]), _mm512_unpackhi_epi32(v[2], v[3]));
            let low = [_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b)];
            [low[0], low[1], _mm512_unpacklo_epi64(c, d), _mm512_unpackhi_epi64(c, d)]
        }
        fn signed(self, centre: u8, magnitudes: __m512i, signs: &[u64], first: usize) -> __m512i {
            let centre = self.splat_byte(centre);
            _mm512_mask_sub_epi8(self.add_bytes(centre, magnitudes), fetch(&signs[first / 64]), centre, magnitudes)
        }
        fn byte_where(self, value: u8, flags: __m512i, bits: __m512i) -> __m512i {
            _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(flags, bits), self.splat_byte(value))
        }
        fn accumulate(self, partial: __m512i, codes: __m512i, x: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(partial, codes, x)
        }
        fn splat(self, value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn convert(self, ints: __m512i) -> __m512 { _mm512_cvtepi32_ps(ints) }
        fn round(self, a: __m512) -> __m512i { _mm512_cvtps_epi32(a) }
        fn halves(self, lane: impl Fn(usize) -> u16) -> __m512 {
            _mm512_cvtph_ps(assemble!(lane: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15))
        }
        fn low_halves(self, lanes: __m512i) -> __m512 { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(lanes)) }
        // The plain intrinsic suppresses exceptions, which only the slower form on a register can.
        fn load_halves(self, bytes: &[u8]) -> __m512 {
            _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(pod_read_unaligned(&bytes[..32]))
        }
        fn store_halves(self, a: __m512, bytes: &mut [u8]) -> () {
            bytes[..32].copy_from_slice(bytes_of(&_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)));
        }
        fn fma(self, a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn swap_pairs(self, a: __m512) -> __m512 { _mm512_permute_ps::<0b10_11_00_01>(a) }
    }
}
