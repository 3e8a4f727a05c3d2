//! Rows of the KV cache: one head of one token, in each type.

use esker_device::{CardToken, KvType};

use super::vector::{lanes, store_clamped, to_halves};
use crate::formats::BLOCK_VALUES;
use crate::simd::{Level, Simd, dispatch};

pub fn pack(level: Level, kv: KvType, values: &[f32], row: &mut [u8]) {
    match kv {
        KvType::F16 => to_halves(level, values, row),
        KvType::Int8 | KvType::Q4_0 => esker_quant::encode(kv.format(), values, row),
    }
}

/// Turns a row into F16, which is what attention reads.
pub fn unpack(level: Level, kv: KvType, row: &[u8], halves: &mut [u8]) {
    let blocks = row.chunks_exact(kv.format().block_bytes()).zip(halves.as_chunks_mut::<{ 2 * BLOCK_VALUES }>().0);
    match kv {
        KvType::F16 => halves.copy_from_slice(row),
        KvType::Int8 => dispatch!(level, s => for (block, out) in blocks {
            let (block, scale) = (&block[..34], scale_of(s, block));
            for at in (0..BLOCK_VALUES).step_by(lanes(s)) {
                let codes = s.xor(s.widen_bytes(&block[2 + at..]), s.splat_int(128));
                store_centred(s, codes, 128.0, scale, &mut out[2 * at..]);
            }
        }),
        KvType::Q4_0 => dispatch!(level, s => for (block, out) in blocks {
            let (block, scale) = (&block[..18], scale_of(s, block));
            for at in (0..BLOCK_VALUES / 2).step_by(lanes(s)) {
                let both = s.widen_bytes(&block[2 + at..]);
                store_centred(s, s.and(both, s.splat_int(15)), 8.0, scale, &mut out[2 * at..]);
                store_centred(s, s.shift_right(both, s.splat_int(4)), 8.0, scale, &mut out[BLOCK_VALUES + 2 * at..]);
            }
        }),
    }
}

/// Turns a card's quantised token into the F16 values of K and then V.
pub fn unpack_from_card(level: Level, layout: CardToken, token: &[u8], halves: &mut [u8]) {
    dispatch!(level, s => for (block, out) in halves.as_chunks_mut::<{ 2 * BLOCK_VALUES }>().0.iter_mut().enumerate() {
        let (codes, zero, scale) = layout.block(token, block);
        for at in (0..BLOCK_VALUES).step_by(lanes(s)) {
            store_centred(s, s.widen_bytes(&codes[at..]), zero, scale_of(s, &scale), &mut out[2 * at..]);
        }
    })
}

#[inline(always)]
fn scale_of<S: Simd>(s: S, block: &[u8]) -> S::Floats {
    let bits = u16::from_le_bytes([block[0], block[1]]);
    s.halves(|_| bits)
}

#[inline(always)]
fn store_centred<S: Simd>(s: S, codes: S::Ints, centre: f32, scale: S::Floats, out: &mut [u8]) {
    store_clamped(s, s.mul(s.sub(s.convert(codes), s.splat(centre)), scale), out);
}

#[cfg(test)]
mod tests {
    use esker_quant::{Format, Random};

    use super::*;

    #[test]
    fn rows_unpack_to_their_values_rounded_to_halves() {
        let values = Random::new(1).values(96, 3.0);
        for (level, kv) in Level::all().into_iter().flat_map(|level| KvType::ALL.map(|kv| (level, kv))) {
            let (mut row, mut decoded) = (vec![0; kv.format().row_bytes(96)], [0.0; 96]);
            let (mut expected, mut found) = ([0; 192], [0; 192]);
            pack(level, kv, &values, &mut row);
            esker_quant::decode(kv.format(), &row, &mut decoded);
            esker_quant::encode(Format::F16, &decoded, &mut expected);
            unpack(level, kv, &row, &mut found);
            assert_eq!(found, expected, "{level:?} {kv}");
        }
    }
}
