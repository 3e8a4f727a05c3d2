//! The product kernels against the reference, in every format and at every level.

use esker_device::reference::math::product_of_bytes;
use esker_quant::{Format, Random, random_rows};

use super::{Operand, Product, Regime, Span, UNPACKED_BYTES, Weights, spans_in};
use crate::memory::{Buffer, Grid};
use crate::simd::Level;

/// The values that spans stand for.
fn rounded(spans: &[Span], cols: usize) -> Vec<f32> {
    let value = |row: &[Span], col: usize| {
        let (span, block) = (&row[col / 256], col % 256 / 32);
        span.scales[block] * f32::from(span.codes[col % 32 / 16][16 * block + col % 16] as i8)
    };
    spans.chunks(spans_in(cols)).flat_map(|row| (0..cols).map(move |col| value(row, col))).collect()
}

/// The products of all rows but the first with `x`, and `x` as the kernel saw it.
fn multiply(level: Level, weights: Weights<'_>, x: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let (cols, count) = (weights.cols, x.len() / weights.cols);
    // Stale blocks past the end of a row must not count.
    let mut spans = vec![bytemuck::must_cast([f32::NAN; size_of::<Span>() / 4]); count * spans_in(cols)];
    let operand = Operand { floats: Grid::read_only(x, cols), spans: Grid::new(&mut spans, spans_in(cols)) };
    let mut out = vec![f32::NAN; count * (weights.rows - 1)];
    let product = Product { weights, first_row: 1, inputs: operand.all(), out: Grid::new(&mut out, weights.rows - 1) };
    // SAFETY: this thread owns everything.
    unsafe {
        (0..count).for_each(|row| operand.quantize(level, row, 0..cols));
        product.run(level, Regime::of(count), &mut Buffer::new(UNPACKED_BYTES).unwrap());
    }
    (out, if weights.format.is_float() { x.to_vec() } else { rounded(&spans, cols) })
}

/// With the rounding of the inputs taken out, only the order of float sums is left to differ.
fn check(level: Level, weights: Weights<'_>, x: &[f32]) {
    let (found, seen) = multiply(level, weights, x);
    let expected = product_of_bytes(weights.format, weights.cols, weights.bytes_of(1..weights.rows), &seen);
    let rms = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    for (found, expected) in found.iter().zip(&expected) {
        let case = (level, weights.format, weights.cols, x.len() / weights.cols);
        assert!((found - expected).abs() <= 1e-4 * rms, "{case:?}: {found} for {expected}");
    }
}

#[test]
fn products_match_the_reference_at_real_shapes() {
    for &format in Format::ALL {
        for cols in [160, 320, 512, 640, 2560].into_iter().filter(|cols| cols % format.block_values() == 0) {
            let rows = 38;
            let data = random_rows(format, rows, cols, 0.05, cols as u64);
            for count in [1, 5, 19] {
                let x = Random::new(count as u64).values(count * cols, 1.0);
                Level::all_for_books()
                    .into_iter()
                    .for_each(|level| check(level, Weights { format, rows, cols, data: &data }, &x));
            }
        }
    }
}

/// Inputs of one sign and size, on rows that repeat one byte, make the largest sums that 16 bits must hold.
#[test]
fn sums_do_not_saturate() {
    let (rows, cols) = (257, 256);
    for &format in Format::ALL.iter().filter(|format| !format.is_float()) {
        let mut data: Vec<u8> = (0..rows).flat_map(|row| vec![row as u8; format.row_bytes(cols)]).collect();
        let mut decoded = vec![0.0; cols];
        for row in data.chunks_mut(format.row_bytes(cols)) {
            // Overwrite bytes from the ends of each block until its scales are tame.
            for edge in 0..format.block_bytes() {
                esker_quant::decode(format, row, &mut decoded);
                if decoded.iter().all(|value| value.abs() < 1e4) {
                    break;
                }
                for block in row.chunks_mut(format.block_bytes()) {
                    block[if edge % 2 == 0 { edge / 2 } else { block.len() - 1 - edge / 2 }] = 0x2b;
                }
            }
        }
        for (count, value) in [1, 2, 17].into_iter().flat_map(|count| [(count, 1.0), (count, -1.0)]) {
            let weights = Weights { format, rows, cols, data: &data };
            Level::all().into_iter().for_each(|level| check(level, weights, &vec![value; count * cols]));
        }
    }
}

#[test]
fn products_take_any_number_of_inputs() {
    let (rows, cols) = (150, 512);
    for format in [Format::Q4_K, Format::Q5_K, Format::Q6_K, Format::Q5_0] {
        let data = random_rows(format, rows, cols, 0.05, 3);
        for count in 1..=24 {
            let x = Random::new(count as u64).values(count * cols, 1.0);
            Level::all().into_iter().for_each(|level| check(level, Weights { format, rows, cols, data: &data }, &x));
        }
    }
}

#[test]
fn rows_that_were_rounded_elsewhere_become_the_same_spans() {
    for (level, cols) in Level::all().into_iter().flat_map(|level| [288, 320, 512].map(|cols| (level, cols))) {
        let x = Random::new(4).values(cols, 1.0);
        let [mut own, mut adopted] =
            [(); 2].map(|()| [bytemuck::must_cast::<_, Span>([f32::NAN; size_of::<Span>() / 4]); 2]);
        let operand = |spans| Operand { floats: Grid::read_only(&x, cols), spans: Grid::new(spans, 2) };
        // SAFETY: this thread owns everything.
        unsafe { operand(&mut own).quantize(level, 0, 0..cols) };
        let scales = Vec::from_iter(own.iter().flat_map(|span| span.scales));
        let code = |col: usize| own[col / 256].codes[col % 32 / 16][col % 256 / 32 * 16 + col % 16] as i8;
        // SAFETY: as above.
        unsafe {
            Operand { floats: Grid::read_only(&x, cols), spans: Grid::new(&mut adopted, 2) }.adopt(
                level,
                0,
                &Vec::from_iter((0..cols).map(code)),
                &scales,
            )
        };
        assert!(bytemuck::bytes_of(&own) == bytemuck::bytes_of(&adopted), "{level:?} {cols}");
    }
}

#[test]
fn an_input_gets_the_same_bits_alone_and_among_sixteen() {
    let (rows, cols) = (10, 512);
    let x = Random::new(1).values(16 * cols, 1.0);
    for &format in Format::ALL {
        let data = random_rows(format, rows, cols, 0.05, 2);
        let weights = Weights { format, rows, cols, data: &data };
        for level in Level::all() {
            let alone: Vec<f32> = x.chunks(cols).flat_map(|x| multiply(level, weights, x).0).collect();
            assert_eq!(multiply(level, weights, &x).0, alone, "{level:?} {format}");
        }
    }
}

#[test]
fn rounding_keeps_more_than_seven_bits() {
    let cols = 4096;
    let data = random_rows(Format::Q8_0, 2, cols, 1.0, 0);
    let mut x = Random::new(3).values(cols, 1.0);
    x[..32].fill(0.0);
    x[32..64].iter_mut().for_each(|value| *value *= 1e-38);
    for level in Level::all() {
        let seen = multiply(level, Weights { format: Format::Q8_0, rows: 2, cols, data: &data }, &x).1;
        let error = (x.iter().zip(seen).map(|(x, seen)| (x - seen).powi(2)).sum::<f32>() / cols as f32).sqrt();
        assert!(error < 0.0072, "{level:?}: {error}");
    }
}
