//! The two formats of most dense matrices, with their bits moved to where kernels load them in fewer instructions.
//! Nothing is lost, and a row keeps its size. `formats.cuh` has the decoders.

use esker_quant::Format;

/// Puts the codes on whole words, and those of four blocks in a row on different banks of shared memory.
const Q6_TURN: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regrouping {
    /// Four blocks of Q8_0: their scales, and then their codes, which so lie on eight bytes.
    Q8,
    /// A block of Q6_K with 16 bytes for each 32 values, and 16 more for each 64. A group's first half is the top six
    /// bits of its own bytes. Its second half is those of two shifted words, its own and its pair's, joined by xor.
    /// A block that does not start on four bytes is turned by `Q6_TURN`.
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
    let values = |group: usize, half: usize| {
        let low = stored[4 * (group / 4) + 2 * (group % 2) + half] >> (4 * (group / 2 % 2)) & (15 * EACH_BYTE);
        let high = stored[8 + 2 * (group / 4) + half] >> (2 * (group % 4)) & (3 * EACH_BYTE);
        // Flipping the top bit of six takes the 32 off.
        ((high << 4 | low) ^ (32 * EACH_BYTE)) << 2
    };
    let mut moved = [0u128; 12];
    for (even, odd) in [(0, 1), (2, 3), (4, 5), (6, 7)] {
        // What the pair's word must bring to each group's second half, but for the two bits that the group has to spare.
        let [for_even, for_odd] = [even, odd].map(|group| values(group, 1) ^ (values(group, 0) << 2));
        let pair = (for_even & (0xf0 * EACH_BYTE)) >> 4 | for_odd & (0xf0 * EACH_BYTE);
        let raised = pair << 4 & !(15 * (u128::MAX / u128::from(u32::MAX)));
        moved[even] = values(even, 0) | (for_even ^ raised) >> 2 & (3 * EACH_BYTE);
        moved[odd] = values(odd, 0) | (for_odd ^ pair) >> 2 & (3 * EACH_BYTE);
        moved[8 + even / 2] = pair;
    }
    block[..192].copy_from_slice(bytemuck::cast_slice(&moved));
}
