//! The table against the reference's look-up, from a file.

use std::fs::File;
use std::io::Write;

use esker_model::Matrix;
use esker_os::MappedFile;
use esker_quant::{Format, Random, random_rows};
use tempfile::NamedTempFile;

use super::*;
use crate::{PageId, StateId, reference};

const HEADS: usize = 4;
const COLS: usize = 160;
const SPAN: usize = 40;

/// The table starts off a page's edge, and ends with the file.
fn layer_in_file() -> (Box<Ngram>, NamedTempFile) {
    let (format, rows) = (Format::IQ4_NL, HEADS * 211);
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(&[vec![0; 32], random_rows(format, rows, COLS, 1.0, 1)].concat()).unwrap();
    let bytes = esker_model::Bytes::from(MappedFile::open(file.path()).unwrap());
    let table = Matrix { format, rows, cols: COLS, data: bytes.slice(32..bytes.len()) };
    let layer = Ngram {
        order: 3,
        heads_per_order: HEADS / 2,
        multipliers: vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071],
        head_sizes: vec![197, 199, 209, 211],
        head_offsets: (0..HEADS as u64).map(|head| 211 * head).collect(),
        eos_token: 3,
        table_scale: 0.5,
        key: table.clone(),
        value: table.clone(),
        table,
        norm_key: Vec::new(),
        norm_query: Vec::new(),
        norm_conv: Vec::new(),
        taps: 1,
        conv: Vec::new(),
    };
    (Box::new(layer), file)
}

fn step_of(tokens: &[u32], range: std::ops::Range<usize>, upcoming: usize) -> Step {
    let mut step = Step::default();
    step.upcoming.extend(&tokens[range.end..][..upcoming]);
    step.push_run(tokens, range, &[PageId(0)], StateId(0));
    step
}

fn expected(layer: &Ngram, step: &Step) -> Vec<f32> {
    let mut values = vec![0.0; step.rows.len() * HEADS * COLS];
    let rows = step.rows.iter().flat_map(|row| reference::ngram::table_rows(layer, row));
    for (row, out) in rows.zip(values.chunks_mut(COLS)) {
        esker_quant::decode(layer.table.format, layer.table.row(row), out);
    }
    values.iter().map(|value| value * layer.table_scale).collect()
}

fn found(table: &mut NgramTable, step: &Step) -> Result<Vec<f32>> {
    let (mut calls, mut values) = (0, vec![0.0; step.rows.len() * HEADS * COLS]);
    let rows = if step.rows[0].token.is_multiple_of(2) {
        table.start(step, &[Op::Ngram(0)]);
        table.rows()?
    } else {
        let rows = table.rows_beside(step, &mut || calls += 1);
        assert_eq!(calls, 1);
        rows?
    };
    values.chunks_mut(3 * HEADS * COLS).enumerate().for_each(|(part, out)| rows.write(3 * part, out));
    Ok(values)
}

fn random_tokens(random: &mut Random) -> Vec<u32> {
    (0..256).map(|_| random.below(12) as u32).collect()
}

#[test]
fn rows_match_the_reference_while_the_smallest_cache_turns_over() {
    let ((layer, _file), mut random) = (layer_in_file(), Random::new(2));
    let mut table = NgramTable::new(layer.clone(), SPAN, 0).unwrap();
    for _ in 0..30 {
        let (tokens, mut start) = (random_tokens(&mut random), 0);
        for _ in 0..4 {
            let (end, upcoming) = (start + [1, 7, SPAN][random.below(3)], [0, 5, 2 * SPAN][random.below(3)]);
            let step = step_of(&tokens, start..end, upcoming);
            match random.below(5) {
                0 => table.start(&step, &[[Op::Ngram(0), Op::Guess][random.below(2)]]),
                _ => assert!(found(&mut table, &step).unwrap() == expected(&layer, &step)),
            }
            start = end;
        }
    }
}

#[test]
fn upcoming_rows_and_those_of_drafts_need_no_disk_later_and_a_failed_read_is_tried_again() {
    let ((layer, file), tokens) = (layer_in_file(), random_tokens(&mut Random::new(3)));
    let steps =
        [0, 1, 2].map(|index| step_of(&tokens, index * SPAN..(index + 1) * SPAN, if index == 0 { SPAN } else { 0 }));
    let (answers, contents) = (steps.each_ref().map(|step| expected(&layer, step)), std::fs::read(&file).unwrap());
    let mut table = NgramTable::new(layer, SPAN, 1000).unwrap();
    found(&mut table, &steps[0]).unwrap();
    let draft = step_of(&tokens, 200..201, 0);
    while table.shared.lock().cache.room_ahead() < HEADS {
        thread::yield_now();
    }
    table.start(&draft, &[Op::Guess]);
    while table.shared.lock().cache.room_ahead() < SPAN * HEADS {
        thread::yield_now();
    }
    // Windows does not let a mapped file shrink.
    if File::create(&file).is_ok() {
        assert!(found(&mut table, &steps[1]).unwrap() == answers[1]);
        assert!(found(&mut table, &draft).is_ok());
        assert!(found(&mut table, &steps[2]).unwrap_err().to_string().contains("check the model's file"));
        std::fs::write(&file, contents).unwrap();
    }
    assert!(found(&mut table, &steps[2]).unwrap() == answers[2]);
}
