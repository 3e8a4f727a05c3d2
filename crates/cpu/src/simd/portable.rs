//! The vector operations in plain Rust, for any processor. They also define what the others must do.

use bytemuck::{Pod, bytes_of, bytes_of_mut};
use half::f16;

use super::Simd;

#[derive(Clone, Copy, Debug)]
pub struct Portable<const LANES: usize>;

/// Like `std::array::from_fn`, whose many layers would take most of the time of compiling the kernels.
#[inline(always)]
fn from_fn<T: Pod, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut vector = [T::zeroed(); N];
    let mut index = 0;
    while index < N {
        vector[index] = lane(index);
        index += 1;
    }
    vector
}

#[inline(always)]
fn zip<T: Copy, const N: usize>(mut a: [T; N], b: [T; N], combine: impl Fn(T, T) -> T) -> [T; N] {
    for lane in 0..N {
        a[lane] = combine(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn from_bytes<T: Pod>(byte: impl Fn(usize) -> u8) -> T {
    let mut vector = T::zeroed();
    for (index, out) in bytes_of_mut(&mut vector).iter_mut().enumerate() {
        *out = byte(index);
    }
    vector
}

/// Operations that combine two vectors lane by lane.
macro_rules! lanewise {
    ($($name:ident: $lane:ty = $combine:expr;)*) => {
        $(#[inline]
        fn $name(self, a: [$lane; N], b: [$lane; N]) -> [$lane; N] {
            zip(a, b, $combine)
        })*
    };
}

impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    const SHORT_SUMS: bool = false;
    const FUSES: bool = false;
    const HAS_REGISTERS: bool = false;
    type Ints = [u32; N];
    type Floats = [f32; N];
    type Octet = Portable<8>;

    lanewise! {
        and: u32 = |a, b| a & b;
        or: u32 = |a, b| a | b;
        xor: u32 = |a, b| a ^ b;
        shift_left: u32 = u32::wrapping_shl;
        shift_right: u32 = u32::wrapping_shr;
        add_ints: u32 = u32::wrapping_add;
        mul_shorts: u32 = |a: u32, b: u32| a.wrapping_mul(b) & 0xffff | (a >> 16).wrapping_mul(b & 0xffff_0000);
        add: f32 = |a, b| a + b;
        sub: f32 = |a, b| a - b;
        mul: f32 = |a, b| a * b;
        div: f32 = |a, b| a / b;
        min: f32 = |a, b| if a < b { a } else { b };
        max: f32 = |a, b| if a > b { a } else { b };
    }

    fn prefers_gathers(self) -> bool {
        const { N == 16 }
    }

    fn octet(self) -> Portable<8> {
        Portable
    }

    #[inline]
    fn extend(self, octet: [f32; 8]) -> [f32; N] {
        from_fn(|lane| octet.get(lane).copied().unwrap_or(0.0))
    }

    #[inline]
    fn spread(self, octet: [f32; 8], first: usize) -> [f32; N] {
        from_fn(|lane| octet[first + lane / 4])
    }

    #[inline]
    fn splat_int(self, value: u32) -> [u32; N] {
        [value; N]
    }

    #[inline]
    fn ints(self, lane: impl Fn(usize) -> u32) -> [u32; N] {
        from_fn(lane)
    }

    #[inline]
    fn pick(self, lane: impl Fn(usize) -> u32 + Copy) -> [u32; N] {
        from_fn(lane)
    }

    #[inline]
    fn pick_pairs(self, two_lanes: impl Fn(usize) -> u64 + Copy) -> [u32; N] {
        from_fn(|lane| (two_lanes(lane / 2) >> (32 * (lane % 2))) as u32)
    }

    #[inline]
    fn quads<'a>(self, quad: impl Fn(usize) -> &'a [u8; 16]) -> [u32; N] {
        let mut vector = [0; N];
        for index in 0..Self::QUADS {
            bytes_of_mut(&mut vector)[16 * index..][..16].copy_from_slice(quad(index));
        }
        vector
    }

    #[inline]
    fn widen_bytes(self, bytes: &[u8]) -> [u32; N] {
        from_fn(|lane| bytes[lane].into())
    }

    #[inline]
    fn widen_shorts(self, bytes: &[u8]) -> [u32; N] {
        let shorts = &bytes.as_chunks().0[..N];
        from_fn(|lane| u16::from_le_bytes(shorts[lane]).into())
    }

    fn pack_bytes(self, vectors: [[u32; N]; 4]) -> [u32; N] {
        from_bytes(|index| vectors[index / N][index % N] as u8)
    }

    #[inline]
    fn transpose_quads(self, vectors: [[u32; N]; 4]) -> [[u32; N]; 4] {
        from_fn(|vector| from_fn(|lane| vectors[lane % 4][lane / 4 * 4 + vector]))
    }

    #[inline]
    fn add_bytes(self, a: [u32; N], b: [u32; N]) -> [u32; N] {
        from_bytes(|index| bytes_of(&a)[index].wrapping_add(bytes_of(&b)[index]))
    }

    #[inline(never)]
    fn lookup(self, table: [u32; N], indices: [u32; N]) -> [u32; N] {
        from_bytes(|index| match bytes_of(&indices)[index] {
            128.. => 0,
            pick => bytes_of(&table)[index / 16 * 16 + usize::from(pick % 16)],
        })
    }

    #[inline(never)]
    fn signed(self, centre: u8, magnitudes: [u32; N], signs: &[u64], first: usize) -> [u32; N] {
        from_bytes(|index| {
            let magnitude = bytes_of(&magnitudes)[index];
            centre.wrapping_add(if signs[first / 64] >> (first % 64 + index) & 1 == 0 {
                magnitude
            } else {
                magnitude.wrapping_neg()
            })
        })
    }

    #[inline(never)]
    fn byte_where(self, value: u8, flags: [u32; N], bits: [u32; N]) -> [u32; N] {
        let set = self.and(flags, bits);
        from_bytes(|index| if bytes_of(&set)[index] == 0 { 0 } else { value })
    }

    // Bytes are taken from their lanes by shifts, which any vector unit has.
    #[inline]
    fn accumulate(self, mut partial: [u32; N], codes: [u32; N], x: [u32; N]) -> [u32; N] {
        for lane in 0..N {
            for bit in [0, 8, 16, 24] {
                let (code, x) = ((codes[lane] >> bit & 0xff) as i32, (x[lane] << (24 - bit)) as i32 >> 24);
                partial[lane] = partial[lane].wrapping_add_signed(code * x);
            }
        }
        partial
    }

    #[inline]
    fn total(self, partial: [u32; N]) -> [u32; N] {
        partial
    }

    #[inline]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline]
    fn convert(self, ints: [u32; N]) -> [f32; N] {
        from_fn(|lane| ints[lane] as i32 as f32)
    }

    #[inline]
    fn round(self, a: [f32; N]) -> [u32; N] {
        // Adding this leaves the nearest integer in the low bits.
        const SHIFT: f32 = (3 << 22) as f32;
        from_fn(|lane| (a[lane] + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()))
    }

    #[inline]
    fn halves(self, lane: impl Fn(usize) -> u16) -> [f32; N] {
        self.load_halves(bytes_of::<[u16; N]>(&from_fn(lane)))
    }

    #[inline(never)]
    fn load_halves(self, bytes: &[u8]) -> [f32; N] {
        let bits = self.widen_shorts(bytes);
        from_fn(|lane| {
            // The exponent's bias goes from 15 to 127. Subnormal halves are common scales, and subnormal floats are slow.
            let unsigned = bits[lane] & 0x7fff;
            let (normal, subnormal) =
                (f32::from_bits((unsigned << 13) + (112 << 23)), unsigned as i32 as f32 / (1 << 24) as f32);
            let magnitude = if unsigned < 0x400 { subnormal } else { normal };
            let not_finite = if magnitude >= 65536.0 { 0xff << 23 } else { 0 };
            f32::from_bits(magnitude.to_bits() | not_finite | (bits[lane] & 0x8000) << 16)
        })
    }

    fn store_halves(self, a: [f32; N], bytes: &mut [u8]) {
        bytes[..2 * N].copy_from_slice(bytes_of(&a.map(|value| f16::from_f32(value).to_bits())));
    }

    #[inline]
    fn fma(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        self.add(self.mul(a, b), c)
    }

    #[inline]
    fn swap_pairs(self, a: [f32; N]) -> [f32; N] {
        from_fn(|lane| a[lane ^ 1])
    }

    fn sums(self, vectors: [[f32; N]; 4]) -> [f32; 4] {
        vectors.map(|vector| vector.iter().sum())
    }

    fn largest(self, a: [f32; N]) -> f32 {
        a.into_iter().fold(a[0], f32::max)
    }
}
