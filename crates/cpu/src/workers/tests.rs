//! The experts that a card leaves to the cores, against the reference.

use esker_device::conformance::{Formats, Shape, TOLERANCE};
use esker_device::reference::feed_forward;
use esker_device::{Cores, ExpertJob, Misses, ROUNDED_BLOCK, RowForm, Rows};
use esker_model::{Experts, FeedForward, Model};
use esker_quant::{Format, Random};

use crate::simd::Level;
use crate::tests::workers;

const ROWS: usize = 40;

/// The first layer's experts, and their weights as a card's store keeps them.
fn experts_of(model: &Model) -> (&Experts, Vec<u8>) {
    let FeedForward::Experts(layer) = &model.layers[0].ffn else { panic!("the shape has experts") };
    let stacks = [&layer.gate, &layer.up, &layer.down];
    (layer, (0..layer.count()).flat_map(|expert| stacks.map(|stack| stack.expert(expert)).concat()).collect())
}

/// Runs experts with so many random rows of `x` each, at every level.
fn judge(layer: &Experts, weights: &[u8], x: Rows, counts: &[usize]) {
    let (width, mut random) = (layer.gate.cols, Random::new(6));
    let (mut jobs, mut inputs, mut expected) = (Vec::new(), Vec::new(), Vec::new());
    for (index, count) in counts.iter().enumerate() {
        let expert = layer.count() - 1 - index;
        jobs.push(ExpertJob { offset: expert * layer.expert_bytes(), uses: inputs.len()..inputs.len() + count });
        for row in (0..*count).map(|_| random.below(ROWS)) {
            inputs.push(row as u32);
            expected.extend(feed_forward::expert(layer, expert, &x.to_floats(row, width)));
        }
    }
    for level in Level::all() {
        let mut out = vec![f32::NAN; expected.len()];
        workers(3, level).run_experts(&Misses { layer, weights, jobs: &jobs, inputs: &inputs, x }, &mut out);
        for (out, expected) in out.chunks(width).zip(expected.chunks(width)) {
            let error: f32 = out.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let share = (error / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
            assert!(f64::from(share) < TOLERANCE, "{} at {level:?}: {share}", layer.gate.format);
        }
    }
}

#[test]
fn missed_experts_match_the_reference() {
    let model = Shape::SMALL_HYBRID.build(Formats::PUBLISHED, 5);
    let ((layer, weights), x) = (experts_of(&model), Random::new(6).values(ROWS * model.width, 1.0));
    for counts in [&[1][..], &[3, 0, 300, 17]] {
        judge(layer, &weights, Rows::Floats(&x), counts);
    }
}

#[test]
fn every_format_takes_its_rows_in_each_form_that_a_card_sends() {
    let (values, mut random) = (ROWS * Shape::SMALL_MOE.width, Random::new(7));
    let floats = random.values(values, 1.0);
    // No pair of these passes the bound that some cores ask for.
    let codes = Vec::from_iter((0..values).map(|_| random.below(127) as i8 - 63));
    let scales = Vec::from_iter((0..values / ROUNDED_BLOCK).map(|_| (1 + random.below(4)) as f32 / 100.0));
    for &format in Format::ALL {
        let model = Shape::SMALL_MOE.build(Formats { gate_up: format, down: format, ..Formats::PUBLISHED }, 5);
        let (layer, weights) = experts_of(&model);
        assert_eq!(layer.gate.format, format);
        judge(layer, &weights, Rows::Floats(&floats), &[1, 3, 17]);
        if RowForm::of(layer, true) != RowForm::Floats {
            judge(layer, &weights, Rows::Rounded { codes: &codes, scales: &scales }, &[1, 3, 17]);
        }
    }
}

#[test]
fn experts_that_were_expected_get_the_same_bits() {
    // The down matrix's rows end within a span, if their format's blocks allow that.
    let published = Formats { gate_up: Format::IQ2_S, down: Format::IQ4_NL, ..Formats::PUBLISHED };
    let others = Format::ALL.iter().map(|&format| (Formats { gate_up: format, down: format, ..published }, &[2][..]));
    for (formats, thread_counts) in others.chain([(published, &[1, 2, 4, 8][..])]) {
        let feed_forward = 160usize.next_multiple_of(formats.down.block_values());
        let model = Shape { feed_forward, ..Shape::SMALL_HYBRID }.build(formats, 5);
        let (layer, weights) = experts_of(&model);
        let weights = &weights[..2 * layer.expert_bytes()];
        let jobs = [ExpertJob { offset: 0, uses: 0..1 }, ExpertJob { offset: layer.expert_bytes(), uses: 1..4 }];
        let x = &Random::new(6).values(3 * model.width, 1.0);
        let misses = Misses { layer, weights, jobs: &jobs, inputs: &[1, 0, 1, 2], x: Rows::Floats(x) };
        for (level, threads) in
            Level::all().into_iter().flat_map(|level| thread_counts.iter().map(move |&n| (level, n)))
        {
            let (workers, [mut cold, mut warm]) =
                (workers(threads, level), [(); 2].map(|()| vec![f32::NAN; 4 * model.width]));
            workers.run_experts(&misses, &mut cold);
            workers.run_experts(&Misses { inputs: &[2, 2, 0, 1], ..misses }, &mut warm);
            // SAFETY: the weights outlive the workers.
            unsafe { workers.expect(layer, &mut weights.chunks(layer.expert_bytes()).skip(1)) };
            (0..threads - 1).for_each(|helper| (0..4 * helper + 1).for_each(|_| _ = workers.warming.advance(helper)));
            workers.run_experts(&misses, &mut warm);
            assert!(cold == warm, "{} at {level:?} on {threads} threads", formats.gate_up);
        }
    }
}
