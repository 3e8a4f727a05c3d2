//! A stretch of a card's constants, as it is read from the model's files.

use std::io;

use esker_model::{Bytes, Matrix};
use esker_quant::Format;

use crate::regrouping::Regrouping;

pub enum Piece {
    Whole(Bytes),
    /// So many zeros, for a kernel to fill in.
    Blank(usize),
    /// With the bytes that precede it in its stack of matrices.
    Regrouped(Box<Piece>, Regrouping, usize),
    /// A matrix in another format.
    Rounded(Matrix, Format),
    /// `data` is `rows` rows of units of `unit` bytes. They come column by column, each column filled up with zeros to
    /// `padded` units.
    Transposed {
        data: Bytes,
        unit: usize,
        rows: usize,
        padded: usize,
    },
}

impl Piece {
    pub fn len(&self) -> usize {
        match self {
            Piece::Whole(data) => data.len(),
            Piece::Blank(bytes) => *bytes,
            Piece::Regrouped(piece, ..) => piece.len(),
            Piece::Rounded(matrix, format) => matrix.rows * format.row_bytes(matrix.cols),
            Piece::Transposed { data, rows, padded, .. } => data.len() / rows * padded,
        }
    }

    pub fn read_into(&self, mut offset: usize, mut out: &mut [u8]) -> io::Result<()> {
        let (data, unit, rows, padded) = match *self {
            Piece::Whole(ref data) => return data.read_into(offset, out),
            Piece::Blank(_) => {
                out.fill(0);
                return Ok(());
            }
            Piece::Regrouped(ref piece, how, start) => return piece.read_regrouped(how, start, offset, out),
            Piece::Rounded(ref matrix, format) => return read_rounded(matrix, format, offset, out),
            Piece::Transposed { ref data, unit, rows, padded } => (data, unit, rows, padded),
        };
        while !out.is_empty() {
            let (column, row, within) = (offset / unit / padded, offset / unit % padded, offset % unit);
            let (part, rest) = out.split_at_mut((unit - within).min(out.len()));
            if row < rows {
                data.read_into(row * (data.len() / rows) + column * unit + within, part)?;
            } else {
                part.fill(0);
            }
            (offset, out) = (offset + part.len(), rest);
        }
        Ok(())
    }

    fn read_regrouped(
        &self,
        regrouping: Regrouping,
        start: usize,
        mut offset: usize,
        mut out: &mut [u8],
    ) -> io::Result<()> {
        let size = regrouping.block_bytes();
        while !out.is_empty() {
            let within = offset % size;
            let are_whole = within == 0 && out.len() >= size;
            let (part, rest) =
                out.split_at_mut(if are_whole { out.len() / size * size } else { (size - within).min(out.len()) });
            if are_whole {
                self.read_into(offset, part)?;
                regrouping.apply(part, start + offset);
            } else {
                let block = &mut [0; Regrouping::MOST_BYTES][..size];
                self.read_regrouped(regrouping, start, offset - within, block)?;
                part.copy_from_slice(&block[within..][..part.len()]);
            }
            (offset, out) = (offset + part.len(), rest);
        }
        Ok(())
    }
}

/// Whether a matrix is F32 and all its values are BF16 ones, as a converter leaves a checkpoint's routers and gates. A
/// file that cannot be read fails when it is loaded.
pub fn is_widened(Matrix { format, cols, data, .. }: &Matrix) -> bool {
    const WORDS: usize = 1 << 14;
    let mut words = [0u32; WORDS];
    let mut is_narrow = |start: usize| {
        let own = &mut words[..WORDS.min((data.len() - start) / 4)];
        data.read_into(start, bytemuck::cast_slice_mut(own)).is_ok()
            && own.iter().fold(0, |all, it| all | it) << 16 == 0
    };
    // Kernels load 16 bytes at a time.
    *format == Format::F32 && cols.is_multiple_of(8) && (0..data.len()).step_by(4 * WORDS).all(&mut is_narrow)
}

fn read_rounded(matrix: &Matrix, format: Format, mut offset: usize, mut out: &mut [u8]) -> io::Result<()> {
    let (mut stored, mut values) = (vec![0; matrix.row_bytes()], vec![0.0; matrix.cols]);
    let mut rounded = vec![0; format.row_bytes(matrix.cols)];
    while !out.is_empty() {
        let (row, within) = (offset / rounded.len(), offset % rounded.len());
        matrix.data.read_into(row * stored.len(), &mut stored)?;
        esker_quant::decode(matrix.format, &stored, &mut values);
        esker_quant::encode(format, &values, &mut rounded);
        let (part, rest) = out.split_at_mut((rounded.len() - within).min(out.len()));
        part.copy_from_slice(&rounded[within..][..part.len()]);
        (offset, out) = (offset + part.len(), rest);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transposed_piece_reads_alike_from_any_offset() {
        let piece = Piece::Transposed { data: (1..=12).collect::<Vec<u8>>().into(), unit: 2, rows: 3, padded: 4 };
        reads_as(&piece, &[1, 2, 5, 6, 9, 10, 0, 0, 3, 4, 7, 8, 11, 12, 0, 0]);
    }

    #[test]
    fn a_rounded_piece_reads_alike_from_any_offset() {
        let (values, mut whole) = (esker_quant::Random::new(1).values(3 * 64, 1.0), [0; 6 * 34]);
        esker_quant::encode(Format::Q8_0, &values, &mut whole);
        let data = bytemuck::cast_slice::<f32, u8>(&values).to_vec().into();
        reads_as(&Piece::Rounded(Matrix { format: Format::F32, rows: 3, cols: 64, data }, Format::Q8_0), &whole);
    }

    #[test]
    fn a_regrouped_piece_reads_alike_from_any_offset() {
        for regrouping in [Regrouping::Q8, Regrouping::Q6] {
            let mut bytes = vec![0; 3 * regrouping.block_bytes()];
            esker_quant::Random::new(1).fill(&mut bytes);
            let piece = Piece::Regrouped(Piece::Whole(bytes.clone().into()).into(), regrouping, 210);
            regrouping.apply(&mut bytes, 210);
            reads_as(&piece, &bytes);
        }
    }

    fn reads_as(piece: &Piece, whole: &[u8]) {
        assert_eq!(piece.len(), whole.len());
        for start in 0..piece.len() {
            for most in [7, usize::MAX] {
                let mut out = vec![99; (piece.len() - start).min(most)];
                piece.read_into(start, &mut out).unwrap();
                assert_eq!(out, whole[start..][..out.len()]);
            }
        }
    }
}
