//! The two formats of most dense matrices, with their bits moved to where kernels load them in fewer instructions.
//! Nothing is lost, and a row keeps its size. `formats.cuh` has the decoders.

use esker_quant::Format;

/// Puts the codes on whole words, and those of four blocks in a row on different banks of shared memory.
const Q6_TURN: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regrouping {
    /// Four blocks of Q8_0: their scales, and then their codes, which so lie on eight bytes.
    Q8,
    /// A block of Q6_K in which each 32 values have their upper four bits together, and each 64 their lower two. One
    /// that does not start on four bytes is turned by `Q6_TURN`.
    Q6,
}

impl Regrouping {
    pub const MOST_BYTES: usize = 210;

    /// For rows of `cols` values.
    pub fn of(format: Format, cols: usize) -> Option<Self> {
        match format {
            Format::Q8_0 if cols.is_multiple_of(128) => Some(Self::Q8),
            Format::Q6_K => Some(Self::Q6),
            _ => None,
        }
    }

    pub fn decoder(self) -> &'static str {
        match self {
            Self::Q8 => "RegroupedQ8_0",
            Self::Q6 => "RegroupedQ6_K",
        }
    }

    pub fn block_bytes(self) -> usize {
        match self {
            Self::Q8 => 136,
            Self::Q6 => 210,
        }
    }

    /// Changes whole blocks in place. The first lies `start` bytes into its stack of matrices.
    pub fn apply(self, blocks: &mut [u8], start: usize) {
        match self {
            Self::Q8 => blocks.as_chunks_mut().0.iter_mut().for_each(regroup_q8),
            Self::Q6 => {
                for (at, block) in (start..).step_by(self.block_bytes()).zip(blocks.as_chunks_mut().0) {
                    regroup_q6(block);
                    block.rotate_right(if at.is_multiple_of(4) { 0 } else { Q6_TURN });
                }
            }
        }
    }
}

fn regroup_q8(block: &mut [u8; 136]) {
    let stored = *block;
    for (group, stored) in stored.as_chunks::<34>().0.iter().enumerate() {
        block[2 * group..][..2].copy_from_slice(&stored[..2]);
        block[8 + 32 * group..][..32].copy_from_slice(&stored[2..]);
    }
}

/// Works on the 16 values of a half group at once, a byte each. The scales stay where they are.
fn regroup_q6(block: &mut [u8; 210]) {
    const EACH_BYTE: u128 = u128::MAX / 255;
    let stored: [u128; 12] = std::array::from_fn(|index| bytemuck::pod_read_unaligned(&block[16 * index..][..16]));
    let mut moved = [0u128; 12];
    for (group, half) in (0..8).flat_map(|group| [(group, 0), (group, 1)]) {
        let low = stored[4 * (group / 4) + 2 * (group % 2) + half] >> (4 * (group / 2 % 2)) & (15 * EACH_BYTE);
        let high = stored[8 + 2 * (group / 4) + half] >> (2 * (group % 4)) & (3 * EACH_BYTE);
        // Flipping the top bit of six takes the 32 off.
        let signed = (high << 4 | low) ^ (32 * EACH_BYTE);
        moved[group] |= (signed >> 2 & (15 * EACH_BYTE)) << (4 * half);
        moved[8 + group / 2] |= (signed & (3 * EACH_BYTE)) << (4 * (group % 2) + 2 * half);
    }
    block[..192].copy_from_slice(bytemuck::cast_slice(&moved));
}
