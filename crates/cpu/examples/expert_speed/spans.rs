//! The experts that a card leaves to the cores in a span, against their ceilings.
//!
//! A shared machine's cores change their speed by half within a second. So the ceilings and the kernels take turns, and each
//! share is the median of the rounds' own.

use esker_cpu::Workers;
use esker_model::Experts;

use crate::ceilings::{decode_speed, median, product_speed, read_speed};
use crate::experts::expert_time;

const ROUNDS: usize = 11;
const USES: [usize; 5] = [1, 3, 6, 12, 24];

/// Of each expert in a call. The last case is about what the cores get in a read of 1,024 tokens behind a slow link.
fn cases() -> Vec<Vec<usize>> {
    let mix = Vec::from_iter((1..=19).flat_map(|uses| vec![uses; (22 - uses) / 3]));
    USES.iter().map(|&uses| vec![uses; (512 / uses).min(48)]).chain([mix]).collect()
}

/// In seconds.
struct Round {
    /// For an expert.
    read: f64,
    one_use: f64,
    /// By a plain loop, and by the kernels, which may beat plain gathers.
    decodings: [f64; 2],
    /// By case.
    calls: Vec<f64>,
}

impl Round {
    fn ceiling(&self, uses: &[usize], decodes: bool) -> f64 {
        let decoding = if decodes { self.decodings[0].min(self.decodings[1]) } else { 0.0 };
        uses.iter().map(|&uses| self.read.max(decoding + uses as f64 * self.one_use)).sum()
    }
}

pub fn heading() -> String {
    let uses = USES.map(|uses| uses.to_string()).join(" | ");
    format!(
        "| In a span: µs for an expert, and the share of the ceiling without and with decoding | A plain read \
         | A use's plain products | Decoding: plain, and our own | {uses} | A read's mix |\n{}|",
        "|---".repeat(5 + USES.len())
    )
}

/// The cells after a row's name, if this processor has plain loops. The pool is full of the layer's experts, and is read best
/// in so many `streams`.
pub fn cells(workers: &Workers, layer: &Experts, pool: &[u8], streams: usize) -> Option<String> {
    let (weights, bytes, cases) = ((layer.gate.rows * layer.gate.cols) as f64, layer.expert_bytes(), cases());
    let (mut next, mut next_part, mut rounds) = (0, 0, Vec::new());
    for _ in 0..ROUNDS {
        let read = bytes as f64 / read_speed(workers, pool, &mut next_part, streams);
        let [gate, down] = [&layer.gate, &layer.down].map(|it| decode_speed(workers, it.format));
        // One expert again and again stays in the caches, so this is arithmetic alone.
        let cached = expert_time(workers, layer, &pool[..bytes], &mut 0, &[1; 48], true) / 48.0;
        let one_use = 3.0 * weights / product_speed(workers)?;
        let decodings = [2.0 * weights / gate? + weights / down?, cached - one_use];
        let calls = cases.iter().map(|uses| expert_time(workers, layer, pool, &mut next, uses, true)).collect();
        rounds.push(Round { read, one_use, decodings, calls });
    }
    let typical = |figure: &dyn Fn(&Round) -> f64| median(rounds.iter().map(figure).collect());
    let [plain, own] = [0, 1].map(|kind| typical(&|it| 1e6 * it.decodings[kind]));
    let (read, one_use) = (typical(&|it| 1e6 * it.read), typical(&|it| 1e6 * it.one_use));
    let mut cells = vec![format!("{read:.0} | {one_use:.2} | {plain:.1}, {own:.1}")];
    for (case, uses) in cases.iter().enumerate() {
        let [plain, decoded] =
            [false, true].map(|decodes| typical(&|it| 100.0 * it.ceiling(uses, decodes) / it.calls[case]));
        let each = typical(&|it| 1e6 * it.calls[case]) / uses.len() as f64;
        cells.push(format!("{each:.0} ({plain:.0}%, {decoded:.0}%)"));
    }
    Some(cells.join(" | "))
}
