//! Each instruction set's operations against the portable ones of the same width.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use esker_quant::Random;

use super::{Level, Portable, Simd, dispatch};

/// What every operation makes of the same random operands, by name.
#[inline(always)]
fn results<S: Simd>(s: S, seed: u64) -> Vec<(&'static str, Vec<u8>)> {
    fn vector<T: Pod>(bytes: &[u8]) -> T {
        pod_read_unaligned(&bytes[..size_of::<T>()])
    }
    let mut random = Random::new(seed);
    let mut bytes = [0; 256];
    random.fill(&mut bytes);
    // Quarters: their sums and products are exact, in any order and with or without fusing.
    let floats: Vec<f32> = bytes.iter().map(|&byte| f32::from(byte as i8) / 4.0).collect();
    let i: [S::Ints; 4] = [0, 1, 2, 3].map(|index| vector(&bytes[64 * index..]));
    let f = [0, 1, 2, 3].map(|index| s.load(&floats[16 * index..]));
    let signed = [0, 1, 2, 3].map(|index| s.ints(|lane| bytes[16 * index + lane] as i8 as u32));
    let (counts, octet) = (s.and(i[1], s.splat_int(31)), s.octet().load(&floats));
    let bits = s.ints(|lane| u32::from_le_bytes([0, 1, 2, 3].map(|at| 1 << (bytes[4 * lane + at] % 8))));
    let small_x = s.add_bytes(s.and(i[2], s.splat_byte(127)), s.splat_byte(192));
    let finite = bytes.map(|byte| byte & 0xfb);
    let mut halves = [0; 32];
    s.store_halves(s.div(f[0], s.splat(3.0)), &mut halves);

    let mut results = vec![("store_halves", halves.to_vec())];
    macro_rules! record {
        ($($value:expr),* $(,)?) => { $(results.push((stringify!($value), bytes_of(&$value).to_vec()));)* };
    }
    record!(
        s.extend(octet),
        s.spread(octet, 4),
        s.pick(|lane| vector(&bytes[5 * lane..])),
        s.pick_pairs(|index| vector(&bytes[9 * index..])),
        s.quads(|index| &bytes[19 * index..].as_chunks().0[0]),
        s.widen_bytes(&bytes),
        s.widen_shorts(&bytes),
        s.pack_bytes(signed),
        s.turn_four(|lane| &bytes[13 * lane..].as_chunks().0[0]),
        s.turn_eight(|lane| &bytes[13 * lane..].as_chunks().0[0]),
        s.or(i[0], i[1]),
        s.xor(i[0], i[1]),
        s.shift_left(i[0], counts),
        s.shift_right(i[0], counts),
        s.add_ints(i[0], i[1]),
        s.mul_shorts(i[0], i[1]),
        s.lookup(i[0], i[1]),
        s.signed(bytes[0], i[0], &[random.bits(), seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)], 4 * S::LANES),
        s.byte_where(bytes[0], i[1], bits),
        s.total(s.accumulate(s.splat_int(0), i[0], small_x)),
        s.convert(i[0]),
        s.round(f[0]),
        s.halves(|lane| vector(&finite[3 * lane..])),
        s.load_halves(&finite),
        s.low_halves(s.load_ints(&finite)),
        s.add(f[0], f[1]),
        s.sub(f[0], f[1]),
        s.mul(f[0], f[1]),
        s.add(s.fma(f[0], f[1], f[2]), s.zero()),
        s.min(f[0], f[1]),
        s.max(s.splat(f32::NAN), f[1]),
        s.max(f[0], f[1]),
        s.swap_pairs(f[0]),
        s.sums(f),
        s.largest(f[0]),
    );
    results
}

#[test]
fn operations_match_the_portable_ones() {
    for level in Level::all() {
        for seed in 0..50 {
            let (found, lanes) = dispatch!(level, s => (results(s, seed), crate::kernels::vector::lanes(s)));
            let expected = if lanes == 8 { results(Portable::<8>, seed) } else { results(Portable::<16>, seed) };
            found.iter().zip(&expected).for_each(|(found, expected)| assert_eq!(found, expected, "{level:?}"));
        }
    }
}

#[test]
fn every_half_converts_exactly() {
    for bits in 0..=u16::MAX {
        let (found, expected) = (Portable::<8>.halves(|_| bits)[0], half::f16::from_bits(bits).to_f32());
        assert!(found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(), "{bits:#x}");
    }
}

#[test]
fn exp_is_close_and_reaches_zero() {
    for level in Level::all() {
        let exp = |x: f32| dispatch!(level, s => s.largest(s.exp(s.splat(x))));
        for x in (-8600..8700).map(|step| step as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{level:?} at {x}");
        }
        assert_eq!([exp(-88.0), exp(f32::NEG_INFINITY), exp(0.0)], [0.0, 0.0, 1.0]);
    }
}
