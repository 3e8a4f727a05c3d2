//! Replays traces from `bench/traces.py` through the cache policy and three classic ones, and prints a table. Its last
//! column replays them with drafts.
//!
//! `cargo run --release -p esker-plan --example cache_sim -- ADMISSION_COST TRACE...`
//!
//! A share of each layer's misses crosses the link and is kept at once. Any other admission empties its slot at once and
//! fills it a step later. Reading a prompt admits nothing.

use std::error::Error;
use std::ops::Range;
use std::time::{Duration, Instant};

use esker_plan::cache::{LAST_ROWS, Popularity, Room, Swap};
use esker_quant::Random;

const CACHED_SHARES: [f64; 3] = [0.125, 0.25, 0.42];
/// A slow link and a fast one: the share of misses that it takes, and the most other admissions for a token.
const LINKS: [(f64, usize); 2] = [(0.3, 10), (0.7, 40)];

/// The shares of steps whose draft stands, and that check a wrong one, as with the stand-ins. The others check none.
const DRAFTS: [f32; 2] = [0.7, 0.15];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Prompt,
    /// The first row of a decode step.
    Token,
    RightDraft,
    WrongDraft,
}

struct Trace {
    layers: usize,
    experts: usize,
    used: usize,
    /// Each with its experts, as `[layers, used]`.
    rows: Vec<(Kind, Vec<u32>)>,
}

impl Trace {
    /// Every token is followed by a wrong draft in its place.
    fn read(path: &str) -> Result<Self, Box<dyn Error>> {
        let text = std::fs::read_to_string(path)?;
        let (head, body) = text.split_once('\n').ok_or("no tokens")?;
        let (experts, used) = head.trim().split_once(' ').ok_or("no shape in the first line")?;
        let (experts, used): (usize, usize) = (experts.parse()?, used.parse()?);
        let mut rows = Vec::new();
        for line in body.lines() {
            let choices: Result<Vec<u32>, _> = line.split_whitespace().skip(1).map(str::parse).collect();
            let kind = match line.split_whitespace().next() {
                Some("p") => Kind::Prompt,
                Some("t") => Kind::Token,
                Some("w") => Kind::WrongDraft,
                _ => return Err("a line starts with none of p, t and w".into()),
            };
            rows.push((kind, choices?));
        }
        Ok(Self { layers: rows.first().ok_or("no tokens")?.1.len() / used, experts, used, rows })
    }

    /// The rows that a run with these `DRAFTS` would have.
    fn with_drafts(&self, [right, wrong]: [f32; 2]) -> Self {
        let (mut random, mut rows) = (Random::new(1), Vec::<(Kind, Vec<u32>)>::new());
        for place in self.rows.chunk_by(|_, next| next.0 == Kind::WrongDraft) {
            let ((kind, choices), luck) = (&place[0], random.uniform());
            let is_drafted = *kind == Kind::Token && rows.last().is_some_and(|last| last.0 == Kind::Token);
            if is_drafted && (right..right + wrong).contains(&luck) {
                rows.extend_from_slice(&place[1..]);
            }
            rows.push((if is_drafted && luck < right { Kind::RightDraft } else { *kind }, choices.clone()));
        }
        Self { rows, ..*self }
    }

    fn steps(&self) -> impl Iterator<Item = &[(Kind, Vec<u32>)]> {
        self.rows.chunk_by(|last, next| match next.0 {
            Kind::Prompt => last.0 == Kind::Prompt,
            Kind::Token => false,
            Kind::RightDraft | Kind::WrongDraft => true,
        })
    }

    fn choices(&self, row: usize, layer: usize) -> &[u32] {
        &self.rows[row].1[layer * self.used..][..self.used]
    }
}

trait Policy {
    /// Sees these rows: a decode step, or a whole prompt.
    fn observe(&mut self, trace: &Trace, rows: Range<usize>);
    /// Picks the swaps that follow `row`.
    fn pick(&mut self, trace: &Trace, row: usize, cached: &[Vec<bool>], room: &Room, swaps: &mut Vec<Swap>);
    /// The experts that may make way for the misses of `row`, the first to go first.
    fn victims(&self, row: usize, layer: usize, cached: &[bool]) -> Vec<u32>;
}

impl Policy for Popularity {
    fn observe(&mut self, trace: &Trace, rows: Range<usize>) {
        for layer in 0..trace.layers {
            if trace.rows[rows.start].0 == Kind::Prompt {
                let all: Vec<_> = rows.clone().flat_map(|row| trace.choices(row, layer)).copied().collect();
                let mut counts = vec![0; trace.experts];
                all.iter().for_each(|&expert| counts[expert as usize] += 1);
                self.observe_prompt(
                    layer,
                    &counts,
                    rows.len(),
                    &all[all.len().saturating_sub(LAST_ROWS * trace.used)..],
                );
            } else {
                rows.clone().for_each(|row| self.observe_token(layer, trace.choices(row, layer)));
            }
        }
    }

    fn pick(&mut self, _: &Trace, _: usize, cached: &[Vec<bool>], room: &Room, swaps: &mut Vec<Swap>) {
        self.best_swaps(|layer, expert| cached[layer][expert as usize], room, swaps);
    }

    fn victims(&self, _: usize, layer: usize, _: &[bool]) -> Vec<u32> {
        self.coldest(layer).collect()
    }
}

#[derive(Clone, Copy)]
enum Rule {
    Recency,
    Frequency,
    /// Knows when each expert is next used. No policy could, and with a budget this is no strict bound either.
    Belady,
}

/// Admits the latest misses in place of the cached experts that its rule ranks lowest, largest difference first.
struct Classic {
    rule: Rule,
    /// By layer and expert: the rows that use it, and how many of them are past.
    uses: Vec<Vec<(Vec<usize>, usize)>>,
}

impl Classic {
    fn new(rule: Rule, trace: &Trace) -> Self {
        let mut uses = vec![vec![(Vec::new(), 0); trace.experts]; trace.layers];
        for (row, (kind, choices)) in trace.rows.iter().enumerate() {
            if !(*kind == Kind::Prompt && matches!(rule, Rule::Belady)) {
                (0..).zip(choices).for_each(|(i, &expert)| uses[i / trace.used][expert as usize].0.push(row));
            }
        }
        Self { rule, uses }
    }

    /// `arriving` is true for an expert that would not be there for the next row.
    fn rank(&self, layer: usize, expert: u32, row: usize, arriving: bool) -> i64 {
        let (rows, past) = &self.uses[layer][expert as usize];
        match self.rule {
            Rule::Recency => rows[..*past].last().map_or(-1, |&last| last as i64),
            Rule::Frequency => *past as i64,
            Rule::Belady => {
                let next = rows[*past..].iter().find(|&&next| next > row + usize::from(arriving));
                -next.map_or(i64::from(i32::MAX), |&next| next as i64)
            }
        }
    }
}

impl Policy for Classic {
    fn observe(&mut self, trace: &Trace, rows: Range<usize>) {
        for row in rows {
            for (i, &expert) in trace.rows[row].1.iter().enumerate() {
                let (rows, past) = &mut self.uses[i / trace.used][expert as usize];
                *past += usize::from(rows.get(*past) == Some(&row));
            }
        }
    }

    fn pick(&mut self, trace: &Trace, row: usize, cached: &[Vec<bool>], room: &Room, swaps: &mut Vec<Swap>) {
        let mut gains = Vec::new();
        for (layer, cached) in cached.iter().enumerate() {
            let misses = trace.choices(row, layer).iter().copied().filter(|&expert| !cached[expert as usize]);
            let mut misses: Vec<_> = misses.map(|expert| (self.rank(layer, expert, row, true), expert)).collect();
            let held = (0..trace.experts as u32).filter(|&expert| cached[expert as usize]);
            let mut held: Vec<_> = held.map(|expert| (self.rank(layer, expert, row, false), expert)).collect();
            if misses.len() < held.len() {
                held.select_nth_unstable(misses.len());
                held.truncate(misses.len());
            }
            held.sort_unstable();
            misses.sort_unstable();
            let pairs = misses.iter().rev().zip(held).filter(|(miss, held)| miss.0 > held.0);
            gains.extend(
                pairs.map(|(miss, held)| (miss.0 - held.0, Swap { layer, admit: miss.1, evict: Some(held.1) })),
            );
        }
        gains.sort_by_key(|(gain, _)| -gain);
        *swaps = gains.into_iter().take(room.budget_bytes).map(|(_, swap)| swap).collect();
    }

    fn victims(&self, row: usize, layer: usize, cached: &[bool]) -> Vec<u32> {
        let mut held: Vec<_> = (0..cached.len() as u32).filter(|&expert| cached[expert as usize]).collect();
        held.sort_by_cached_key(|&expert| self.rank(layer, expert, row, false));
        held
    }
}

struct Outcome {
    misses_a_token: f64,
    admissions_a_token: f64,
    /// The median, to leave out tokens during which another process had the core.
    time_a_token: Duration,
}

fn replay(trace: &Trace, policy: &mut dyn Policy, slots: usize, link: (f64, usize), admission_cost: f32) -> Outcome {
    let (link_share, budget) = link;
    let mut cached = vec![(0..trace.experts).map(|expert| expert < slots).collect::<Vec<_>>(); trace.layers];
    let (free_slots, expert_bytes) = (&vec![0; trace.layers], &vec![1; trace.layers]);
    let admission_costs = &vec![admission_cost; trace.layers];
    let room = Room { free_slots, expert_bytes, budget_bytes: budget, admission_costs };
    let (mut swaps, mut times, mut missed, mut admissions, mut row) = (Vec::<Swap>::new(), Vec::new(), 0, 0, 0);
    for step in trace.steps() {
        let is_decoded = step[0].0 == Kind::Token;
        if is_decoded {
            let is_arriving = |layer, expert| swaps.iter().any(|swap| (swap.layer, swap.admit) == (layer, expert));
            for (layer, cached) in cached.iter_mut().enumerate() {
                let mut chosen = trace.choices(row, layer).to_vec();
                for draft in row + 1..row + step.len() {
                    let others: Vec<_> = trace.choices(draft, layer).iter().filter(|e| !chosen.contains(e)).collect();
                    chosen.extend(others);
                }
                missed += chosen.iter().filter(|&&e| !cached[e as usize] || is_arriving(layer, e)).count();
                let mut misses: Vec<_> = chosen.iter().filter(|&&expert| !cached[expert as usize]).collect();
                misses.truncate((link_share * misses.len() as f64).round() as usize);
                let victims = if misses.is_empty() { Vec::new() } else { policy.victims(row, layer, cached) };
                let unused = victims.into_iter().filter(|e| !chosen.contains(e) && !is_arriving(layer, *e));
                for (&miss, victim) in misses.into_iter().zip(unused) {
                    (cached[miss as usize], cached[victim as usize]) = (true, false);
                }
            }
        }
        let start = Instant::now();
        policy.observe(trace, row..row + step.len());
        row += step.len();
        policy.pick(trace, row - 1, &cached, &room, &mut swaps);
        times.extend(is_decoded.then(|| start.elapsed()));
        for swap in &swaps {
            cached[swap.layer][swap.admit as usize] = true;
            cached[swap.layer][swap.evict.expect("no slot is free") as usize] = false;
        }
        admissions += swaps.len();
    }
    times.sort_unstable();
    let tokens = trace.rows.iter().filter(|row| matches!(row.0, Kind::Token | Kind::RightDraft)).count() as f64;
    Outcome {
        misses_a_token: missed as f64 / tokens,
        admissions_a_token: admissions as f64 / tokens,
        time_a_token: times[times.len() / 2],
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let cost = arguments.next().and_then(|cost| cost.parse().ok()).ok_or("usage: cache_sim ADMISSION_COST TRACE...")?;
    println!("Hit rate in percent, with separate admissions a token in brackets.\n");
    println!(
        "| Trace | Cached | Link's share | Esker | LRU | LFU | Belady | Esker, µs a token | Misses with drafts |\n{}|",
        "|---".repeat(9)
    );
    for path in arguments {
        let all = Trace::read(&path).map_err(|cause| format!("{path}: {cause}"))?;
        let (trace, drafted) = (all.with_drafts([0.0; 2]), all.with_drafts(DRAFTS));
        for (share, link) in CACHED_SHARES.into_iter().flat_map(|share| LINKS.map(|link| (share, link))) {
            let slots = (share * trace.experts as f64).round() as usize;
            let run = |policy: &mut dyn Policy| replay(&trace, policy, slots, link, cost);
            let fresh = || Popularity::new(&vec![trace.experts; trace.layers]);
            let (ours, drafting) = (run(&mut fresh()), replay(&drafted, &mut fresh(), slots, link, cost));
            let others =
                [Rule::Recency, Rule::Frequency, Rule::Belady].map(|rule| run(&mut Classic::new(rule, &trace)));
            print!("| {path} | {:.1}% | {:.0}% ", 100.0 * share, 100.0 * link.0);
            for outcome in [&ours].into_iter().chain(&others) {
                let hit_percent = 100.0 * (1.0 - outcome.misses_a_token / (trace.layers * trace.used) as f64);
                print!("| {hit_percent:.1} ({:.0}) ", outcome.admissions_a_token);
            }
            let more_percent = 100.0 * (drafting.misses_a_token / ours.misses_a_token - 1.0);
            println!("| {:.1} | {more_percent:+.0}% |", ours.time_a_token.as_secs_f64() * 1e6);
        }
    }
    Ok(())
}
