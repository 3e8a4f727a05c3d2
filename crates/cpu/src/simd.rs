//! The vector operations that all kernels are written in, once for every instruction set.
//!
//! A vector is `LANES` 32-bit lanes, in quads of four (16 bytes). Code that uses these operations must be inlined into
//! `dispatch!`, which is what compiles it for the instruction set: hence `#[inline(always)]` throughout the kernels.

#[cfg(target_arch = "x86_64")]
mod gathers;
mod portable;
#[cfg(test)]
mod tests;
mod trickle;
#[cfg(target_arch = "x86_64")]
mod vbmi;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::Pod;
pub use portable::Portable;
pub use trickle::Trickle;
#[cfg(target_arch = "x86_64")]
pub use vbmi::Vbmi;
#[cfg(target_arch = "x86_64")]
pub(crate) use vbmi::{table, with_vbmi};
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

use crate::Isa;

/// The bits of the middle one of the floats that lie 1 apart.
pub const UNIT_STEPS: u32 = ((3 << 22) as f32).to_bits();

/// A value of such a type is proof that the processor has the instructions.
pub trait Simd: Copy + 'static {
    const LANES: usize;
    const QUADS: usize = Self::LANES / 4;
    /// Whether `accumulate` sums pairs of products in 16 bits, and not fours in 32.
    const SHORT_SUMS: bool;
    /// What a sum that goes to `scale_sum` starts from. It is 0 with `SHORT_SUMS`.
    const SUM_START: u32 = 0;
    /// Whether `fma` rounds only once.
    const FUSES: bool = true;
    /// Whether a vector is one register. If not, a kernel for a single input gains nothing.
    const HAS_REGISTERS: bool = true;
    type Ints: Pod;
    type Floats: Pod;
    /// The same instruction set with eight lanes.
    type Octet: Simd;

    fn octet(self) -> Self::Octet;
    /// Zeros follow the eight values.
    fn extend(self, octet: Octet<Self>) -> Self::Floats;
    /// Fills quad q with value `first + q`. `first` is a multiple of `QUADS`.
    fn spread(self, octet: Octet<Self>, first: usize) -> Self::Floats;

    fn splat_int(self, value: u32) -> Self::Ints;
    fn ints(self, lane: impl Fn(usize) -> u32) -> Self::Ints;
    /// Like `ints`, for lanes that are looked up in a table.
    fn pick(self, lane: impl Fn(usize) -> u32 + Copy) -> Self::Ints;
    fn pick_pairs(self, two_lanes: impl Fn(usize) -> u64 + Copy) -> Self::Ints;
    fn quads<'a>(self, quad: impl Fn(usize) -> &'a [u8; 16]) -> Self::Ints;
    /// One lane from each of the first `LANES` bytes.
    fn widen_bytes(self, bytes: &[u8]) -> Self::Ints;
    /// One lane from each of the first `LANES` pairs of bytes.
    fn widen_shorts(self, bytes: &[u8]) -> Self::Ints;
    /// The lanes of four vectors, which must fit signed bytes: dword `QUADS v + q` holds quad q of vector v.
    fn pack_bytes(self, vectors: [Self::Ints; 4]) -> Self::Ints;
    /// Transposes each quad's 4 × 4 lanes.
    fn transpose_quads(self, vectors: [Self::Ints; 4]) -> [Self::Ints; 4];

    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: Self::Ints) -> Self::Ints;
    fn shift_right(self, a: Self::Ints, bits: Self::Ints) -> Self::Ints;
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The low 16 bits of the products of 16-bit values.
    fn mul_shorts(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn add_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Each byte of `indices` picks one of its quad's 16 bytes in `table`, or 0 if its top bit is set.
    fn lookup(self, table: Self::Ints, indices: Self::Ints) -> Self::Ints;
    /// `centre ± magnitude`: minus in byte i if bit `first + i` of `signs` is set. `first` is a multiple of `4 LANES`.
    fn signed(self, centre: u8, magnitudes: Self::Ints, signs: &[u64], first: usize) -> Self::Ints;
    /// `value` in the bytes whose byte in `flags` has the one bit that is set in their byte of `bits`, and 0 in the others.
    fn byte_where(self, value: u8, flags: Self::Ints, bits: Self::Ints) -> Self::Ints;
    /// Adds the products of unsigned `codes` and signed `x`, byte by byte, to the partial sums of their lanes.
    fn accumulate(self, partial: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints;
    /// Turns partial sums into one integer a lane.
    fn total(self, partial: Self::Ints) -> Self::Ints;

    fn splat(self, value: f32) -> Self::Floats;
    fn convert(self, ints: Self::Ints) -> Self::Floats;
    /// To the nearest integer, for values within ±2²².
    fn round(self, a: Self::Floats) -> Self::Ints;
    /// The bits of one F16 for each lane.
    fn halves(self, lane: impl Fn(usize) -> u16) -> Self::Floats;
    /// The F16 in each lane's lower half.
    #[inline(always)]
    fn low_halves(self, lanes: Self::Ints) -> Self::Floats {
        self.halves(|lane| bytemuck::cast_slice::<_, u32>(&[lanes])[lane] as u16)
    }
    /// The first `LANES` F16 values.
    fn load_halves(self, bytes: &[u8]) -> Self::Floats;
    fn store_halves(self, a: Self::Floats, bytes: &mut [u8]);

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a b + c`.
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Exchanges lanes 2i and 2i + 1.
    fn swap_pairs(self, a: Self::Floats) -> Self::Floats;
    /// The sum of each vector's lanes, in an order that is the same for all four.
    fn sums(self, vectors: [Self::Floats; 4]) -> [f32; 4];
    fn largest(self, a: Self::Floats) -> f32;

    /// Vector w has word w of each lane's row.
    #[inline(always)]
    fn turn_four<'a>(self, row: impl Fn(usize) -> &'a [u8; 16]) -> [Self::Ints; 4] {
        let mut quads = [self.splat_int(0); 4];
        unroll!(ROW in [0, 1, 2, 3] { quads[ROW] = self.quads(#[inline(always)] |quad| row(4 * quad + ROW)) });
        self.transpose_quads(quads)
    }

    /// The same for twice as many.
    #[inline(always)]
    fn turn_eight<'a>(self, row: impl Fn(usize) -> &'a [u8; 32]) -> [[Self::Ints; 4]; 2] {
        let mut halves = [[self.splat_int(0); 4]; 2];
        unroll!(HALF in [0, 1] { halves[HALF] = self.turn_four(#[inline(always)] |lane| &row(lane).as_chunks().0[HALF]) });
        halves
    }

    /// Whether `gather` is faster than `pick`.
    #[inline(always)]
    fn prefers_gathers(self) -> bool {
        false
    }

    /// Calls `work` with a copy whose way of looking up code books is a constant, so that each way has its own loop.
    #[inline(always)]
    fn with_fixed_look_ups(self, work: impl FnOnce(Self)) {
        work(self);
    }

    /// The table's row for each index. Rows have 4 or 8 bytes, and indices as many.
    ///
    /// # Safety
    /// Every index is within the table.
    #[inline(always)]
    unsafe fn gather<const BYTES: usize>(self, table: &[[i8; BYTES]], mut indices: Self::Ints) -> Self::Ints {
        for place in bytemuck::bytes_of_mut(&mut indices).as_chunks_mut::<BYTES>().0 {
            *place = table[bytemuck::pod_read_unaligned::<u32>(&place[..4]) as usize].map(i8::cast_unsigned);
        }
        indices
    }

    /// Adds eight quads of partial sums, each times its own scale, to any of `sum`'s lanes. Any four partial sums
    /// fit 16 bits together.
    fn add_small_quads(self, _sum: Self::Floats, _partials: [Self::Ints; 4], _scales: Octet<Self>) -> Self::Floats {
        unreachable!("only with `SHORT_SUMS`")
    }

    /// A sum that started from `SUM_START`, times a scale.
    #[inline(always)]
    fn scale_sum(self, sum: Self::Ints, scale: Self::Floats) -> Self::Floats {
        self.scale_sum_from(Self::SUM_START, sum, scale)
    }

    /// A sum within ±2²², times a scale of at most 22 significant bits. Its `start` is 0, or with `FUSES` `UNIT_STEPS`.
    #[inline(always)]
    fn scale_sum_from(self, start: u32, sum: Self::Ints, scale: Self::Floats) -> Self::Floats {
        if start == 0 {
            return self.mul(self.convert(sum), scale);
        }
        // As a float it is the start and the sum, which spares a conversion. Many sums share the start's product.
        self.fma(bytemuck::must_cast(sum), scale, self.mul(scale, self.splat(-f32::from_bits(start))))
    }

    /// Has the value worked out here and now. Otherwise the compiler regroups long integer sums, and runs out of registers.
    #[inline(always)]
    fn settle(self, a: Self::Ints) -> Self::Ints {
        a
    }

    #[inline(always)]
    fn zero(self) -> Self::Floats {
        self.splat(0.0)
    }

    #[inline(always)]
    fn splat_byte(self, value: u8) -> Self::Ints {
        self.splat_int(u32::from_ne_bytes([value; 4]))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Floats {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[..Self::LANES]))
    }

    #[inline(always)]
    fn store(self, a: Self::Floats, values: &mut [f32]) {
        bytemuck::cast_slice_mut(&mut values[..Self::LANES]).copy_from_slice(bytemuck::bytes_of(&a));
    }

    #[inline(always)]
    fn load_ints(self, bytes: &[u8]) -> Self::Ints {
        bytemuck::pod_read_unaligned(&bytes[..4 * Self::LANES])
    }

    #[inline(always)]
    fn store_ints(self, a: Self::Ints, bytes: &mut [u8]) {
        bytes[..4 * Self::LANES].copy_from_slice(bytemuck::bytes_of(&a));
    }

    /// The same bits.
    #[inline(always)]
    fn reinterpret(self, bits: Self::Ints) -> Self::Floats {
        bytemuck::must_cast(bits)
    }

    #[inline(always)]
    fn abs(self, a: Self::Floats) -> Self::Floats {
        self.reinterpret(self.and(bytemuck::must_cast(a), self.splat_int(u32::MAX >> 1)))
    }

    #[inline(always)]
    fn sum(self, a: Self::Floats) -> f32 {
        self.sums([a; 4])[0]
    }

    /// Within 3 parts in 10⁷, and exactly 0 from −88 down.
    #[inline(always)]
    fn exp(self, a: Self::Floats) -> Self::Floats {
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let a = self.min(self.splat(88.0), self.max(self.splat(-88.0), a));
        let power = self.round(self.mul(a, self.splat(std::f32::consts::LOG2_E)));
        let whole = self.convert(power);
        let rest = self.fma(whole, self.splat(-LN_2_LOW), self.fma(whole, self.splat(-LN_2_HIGH), a));
        let mut series = self.splat(1.0 / 720.0);
        unroll!(TERM in [0, 1, 2, 3, 4, 5] {
            series = self.fma(series, rest, self.splat(1.0 / [120.0, 24.0, 6.0, 2.0, 1.0, 1.0][TERM]));
        });
        let exponent = self.shift_left(self.add_ints(power, self.splat_int(127)), self.splat_int(23));
        self.mul(series, self.reinterpret(exponent))
    }

    /// `numerator σ(a)`.
    #[inline(always)]
    fn times_sigmoid(self, numerator: Self::Floats, a: Self::Floats) -> Self::Floats {
        self.div(numerator, self.add(self.splat(1.0), self.exp(self.sub(self.zero(), a))))
    }
}

/// Eight floats.
pub type Octet<S> = <<S as Simd>::Octet as Simd>::Floats;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Level {
    Portable(Portable<8>),
    /// Has the shape of AVX-512, so that any machine tests what the kernels do with 16 lanes.
    #[cfg(test)]
    WidePortable(Portable<16>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Level {
    pub fn detect(isa: Isa) -> Option<Level> {
        match isa {
            Isa::Portable => Some(Level::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Avx2::detect().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => Avx2::detect().map(Level::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Avx512::detect().map(gathers::with_faster_look_ups).map(Level::Avx512),
            #[cfg(not(target_arch = "x86_64"))]
            _ => None,
        }
    }

    /// If there is one, code books are read as `Nibbles`, and Q4_K and Q5_K in pairs.
    #[cfg(target_arch = "x86_64")]
    pub fn vbmi(self) -> Option<Vbmi> {
        if let Level::Avx512(s) = self { s.vbmi() } else { None }
    }

    #[cfg(test)]
    pub fn all() -> Vec<Level> {
        Isa::ALL.into_iter().filter_map(Level::detect).chain([Level::WidePortable(Portable)]).collect()
    }

    /// `all`, with every way of looking up code books that this processor has.
    #[cfg(test)]
    pub fn all_for_books() -> Vec<Level> {
        let ways = |level| match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(s) => s.ways().map(Level::Avx512).to_vec(),
            other => vec![other],
        };
        Level::all().into_iter().flat_map(ways).collect()
    }
}

/// Evaluates `$body` with `$s` as the level's `Simd`, compiled for that level.
///
/// Each use declares its own entry function. A shared one would put every kernel into one unit of compilation, which
/// is built on one core and again after any change.
macro_rules! dispatch {
    ($level:expr, $s:ident => $body:expr) => {
        match $level {
            $crate::simd::Level::Portable($s) => $crate::simd::dispatch!(@enter $s, $body),
            #[cfg(test)]
            $crate::simd::Level::WidePortable($s) => $crate::simd::dispatch!(@enter $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2($s) => $crate::simd::dispatch!(@enter $s, $body, "avx2,fma,f16c,bmi1,bmi2"),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::AvxVnni($s) => {
                $crate::simd::dispatch!(@enter $s, $body, "avx2,fma,f16c,bmi1,bmi2,avxvnni")
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512($s) => $crate::simd::dispatch!(
                @enter $s, $body, "avx2,fma,f16c,bmi1,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
            ),
        }
    };
    (@enter $s:ident, $body:expr $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        #[inline(never)]
        unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        let work = $crate::simd::inlined(#[inline(always)] || $body);
        #[allow(unused_unsafe, reason = "the caller may be in an unsafe block")]
        // SAFETY: a level exists only where `detect` has found its features.
        let result = unsafe { enter(work) };
        result
    }};
}
pub(crate) use dispatch;

/// A closure can carry an attribute only as an argument.
#[inline(always)]
pub fn inlined<R>(work: impl FnOnce() -> R) -> impl FnOnce() -> R {
    work
}

/// Repeats a block with `$index` as a constant, where a loop might be left rolled up.
macro_rules! unroll {
    ($index:ident in [$($value:literal),*] $body:block) => {
        $({
            const $index: usize = $value;
            $body
        })*
    };
}
pub(crate) use unroll;

/// A plain load, which the compiler would otherwise turn into a slower extraction from a vector.
#[inline(always)]
pub fn fetch<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { std::ptr::read_volatile(value) }
}

/// The same address, of which the compiler then knows nothing.
#[inline(always)]
pub fn hidden(mut address: *const u8) -> *const u8 {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) address, options(nostack, preserves_flags, readonly));
    }
    address
}

pub const CACHE_LINE: usize = 64;

/// Starts to bring a line into the second-level cache, which can wait for more misses at once than the first.
/// The address need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[inline(always)]
pub fn prefetch_bytes<T>(start: *const T, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch(start.wrapping_byte_add(line * CACHE_LINE));
    }
}

/// Starts to take lines that are about to be written from whichever cache has them.
#[inline(always)]
pub fn prefetch_for_writing<T>(start: *const T, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..bytes).step_by(CACHE_LINE) {
        // SAFETY: it never faults, and processors that lack it skip it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) start.wrapping_byte_add(line), options(nostack, preserves_flags, readonly))
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, bytes);
}

/// `prefetch_bytes` into the first-level cache.
#[inline(always)]
pub fn prefetch_near(start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..bytes).step_by(CACHE_LINE) {
        // SAFETY: as in `prefetch`.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(start.wrapping_add(line).cast())
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, bytes);
}
