//! Every format's decoder through both kinds of product, against plain decoding.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use esker_fake_driver::{FakeCard, FakeRig};
use esker_model::Matrix;
use esker_quant::{Format, Random, decode, random_rows};

use super::{Projection, Source};
use crate::catalog::{Catalog, Hardware};
use crate::driver::{DeviceBuffer, Stream};
use crate::scratch::{Pass, Rows};
use crate::stand_in;

/// Whole numbers with 127 in every group, which rounding to 8 bits leaves as they are.
fn exact_inputs(count: usize) -> Vec<f32> {
    let mut random = Random::new(2);
    (0..count).map(|i| if i % 32 == i / 32 % 32 { 127.0 } else { random.below(255) as f32 - 127.0 }).collect()
}

fn check(arch: u32, format: Format, [rows, cols]: [usize; 2]) {
    check_matrix(arch, &Matrix { format, rows, cols, data: random_rows(format, rows, cols, 1.0, 1).into() });
}

/// Returns the bytes that it takes on the card.
fn check_matrix(arch: u32, matrix: &Matrix) -> usize {
    let &Matrix { format, rows, cols, .. } = matrix;
    let rig = FakeRig::new(&[FakeCard::new(arch)]);
    let (context, compiler) = stand_in::open(&rig);
    let arch = context.card().arch;
    // In two parts, so that the second may start at any alignment.
    let (first, rest) = matrix.data.split_at(matrix.row_bytes());
    let parts =
        [(1, first), (rows - 1, rest)].map(|(rows, data)| Matrix { format, rows, cols, data: data.to_vec().into() });
    let mut catalog = Catalog::narrowing(Hardware { arch, sms: 2 });
    let projection = Projection::new(&mut catalog, Source::Plain, &parts.each_ref()).unwrap();

    let (stream, most_tokens) = (Stream::new(&context).unwrap(), 70);
    let upload = |bytes: &[u8]| {
        let buffer = DeviceBuffer::new(&context, bytes.len()).unwrap();
        stream.upload(buffer.address(), bytes).unwrap();
        buffer
    };
    let (mut constants, x) = (vec![0xff; catalog.constant_bytes()], exact_inputs(most_tokens * cols));
    catalog.read(0, &mut constants).unwrap();
    let (constants, input) = (upload(&constants), upload(bytemuck::cast_slice(&x)));
    let sizes = projection.scratch(most_tokens);
    let [scratch, output] =
        [sizes.bytes(), 4 * most_tokens * rows].map(|bytes| DeviceBuffer::new(&context, bytes).unwrap());
    let kernels = compiler.build(&context, &catalog.specs(), |_, _| {}).unwrap();
    let queue = catalog.into_queue(stream, &kernels, constants.address()).unwrap();

    let mut weights = vec![0.0; rows * cols];
    decode(format, &matrix.data, &mut weights);
    let run = |tokens: usize, decoding| {
        queue.stream.memset(output.address(), 0xff, output.bytes()).unwrap();
        let pass = Pass { scratch: sizes.at(scratch.address()), first: 0, rows: tokens, decoding };
        projection
            .run(&queue, &pass, Rows::new(input.address(), cols), Rows { address: output.address(), stride: rows })
            .unwrap();
        let mut results = vec![0f32; most_tokens * rows];
        queue.stream.download(&mut results, output.address()).unwrap();
        assert!(results.drain(tokens * rows..).all(f32::is_nan), "{format} writes past its rows");
        for (index, &result) in results.iter().enumerate() {
            let terms = weights[index % rows * cols..][..cols]
                .iter()
                .zip(&x[index / rows * cols..])
                .map(|(&w, &x)| f64::from(w * x));
            let (expected, size) = terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
            let error = (f64::from(result) - expected).abs() / size.sqrt();
            assert!(error < 1e-4, "{arch} {format} × {tokens}: result {index} is {result}, not {expected}");
        }
        results
    };
    let (alone, together) = (run(1, true), run(6, true));
    assert_eq!(alone, together[..rows], "{format}: a row's bits depend on its company");
    run(most_tokens, false);
    constants.bytes()
}

#[test]
fn f32_takes_half_the_room_only_if_every_value_is_a_bf16_one() {
    let (rows, cols) = (40, 512);
    let mut words = Vec::from_iter(Random::new(1).values(rows * cols, 1.0).iter().map(|it| it.to_bits() & !0xffff));
    for bytes_each in [2, 4] {
        let data = bytemuck::cast_slice::<u32, u8>(&words).to_vec().into();
        assert_eq!(check_matrix(86, &Matrix { format: Format::F32, rows, cols, data }), bytes_each * rows * cols);
        words[rows * cols - 1] |= 1;
    }
}

#[test]
fn every_format_multiplies_as_it_decodes() {
    std::thread::scope(|scope| {
        for formats in Format::ALL.chunks(8) {
            // An odd number of blocks, so that rows start at every alignment.
            scope.spawn(|| {
                formats.iter().for_each(|&format| check(86, format, [37, 3 * format.block_values().max(32)]))
            });
        }
    });
}

#[test]
fn regrouped_rows_multiply_at_any_length() {
    for (arch, cols) in [(86, 128), (86, 640), (86, 4224), (60, 384), (1100, 384)] {
        check(arch, Format::Q8_0, [37, cols]);
    }
}

#[test]
fn pairs_of_groups_multiply_in_tiles_of_any_height() {
    for (format, shape) in [(Format::Q4_K, [36, 2048]), (Format::Q4_K, [5, 2560]), (Format::Q5_K, [48, 256])] {
        check(86, format, shape);
    }
}

#[test]
fn cards_with_more_shared_memory_multiply_in_longer_tiles_and_with_copies_of_a_book() {
    use Format::*;
    for (format, shape) in [(Q8_0, [37, 2048]), (Q6_K, [36, 2560]), (Q6_K, [5, 6144]), (IQ3_XXS, [37, 2560])] {
        check(90, format, shape);
    }
}

#[test]
fn a_prompts_blocks_take_several_stretches_of_a_tall_matrix() {
    for (arch, rows) in [(90, 8320), (86, 8200)] {
        check(arch, Format::Q8_0, [rows, 256]);
    }
}

#[test]
fn older_cards_multiply_too() {
    use Format::*;
    for (arch, format) in [(60, Q4_K), (60, Q6_K), (60, IQ2_S), (60, IQ3_XXS), (75, Q5_K), (75, Q2_K), (75, IQ4_NL)] {
        check(arch, format, [37, 768]);
    }
}

#[test]
fn amds_cards_multiply_too() {
    for (arch, format) in [(1030, Format::IQ4_NL), (1100, Format::Q2_K)] {
        check(arch, format, [37, 768]);
    }
}

#[test]
#[ignore = "takes minutes; `.ci/amd --all` runs it"]
fn every_format_multiplies_on_each_generation_of_amd() {
    for arch in [1030, 1100, 1201] {
        Format::ALL.iter().for_each(|&format| check(arch, format, [37, 3 * format.block_values().max(32)]));
    }
}

#[test]
fn long_rows_go_in_segments() {
    for (format, shape) in [(Format::Q8_0, [133, 4128]), (Format::Q6_K, [5, 8448]), (Format::F16, [7, 3104])] {
        check(86, format, shape);
    }
}
