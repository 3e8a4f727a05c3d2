//! A decode step: one graph, beside which the cores run misses and the link brings the cache's next experts.

use esker_device::{Error, Input, NgramTable, Op, Result, Step};

use super::{Gpu, draws_every_row, expert_block, misplaced};
use crate::driver::Graph;
use crate::entry::Entry;
use crate::exchange::{Exchange, Handshake};
use crate::experts::Tier;
use crate::scratch::Pass;
use crate::screening::{NO_EXPERT, Screen};

/// Graphs take memory on the card, so only those of 28 kinds of step are kept. An n-gram layer cuts each in two.
pub fn most_recordings(has_ngram: bool) -> usize {
    28 << usize::from(has_ngram)
}

/// Where the experts of decode steps have been found.
#[derive(Default)]
pub struct Uses {
    pub hits: u64,
    pub link_misses: u64,
    pub core_misses: u64,
    pub guessed: u64,
    /// The card's own counts of `link_misses`, of `guessed`, and of overdue copies. They wrap within weeks.
    on_card: [u32; 3],
}

/// A graph, and all that its launches depend on.
pub struct Recording {
    shape: (usize, usize, [bool; 3]),
    ops: Vec<Op>,
    graph: Graph,
}

impl Gpu {
    pub(super) fn decode(&mut self, step: &Step, input: Input, ops: &[Op]) -> Result<()> {
        let pass = Pass { scratch: self.decode_scratch, first: 0, rows: step.rows.len(), decoding: true };
        // Making room would wait for the experts that are on their way.
        if !self.cache.is_confined_to(self.room_for_slots(self.pool_end())) {
            self.make_room(self.pool_end())?;
        }
        self.sequences.block_cache.prepare(&self.queue.stream)?;
        let lacks_experts = self.cache.cached() < self.cache.experts();
        if lacks_experts {
            self.cores.wake();
        }
        // A step that drafts is too short for the cache's work to hide behind.
        let moves_experts = !ops.contains(&Op::Guess);
        if let Some(tier) = &mut self.tier {
            tier.look_for_arrivals(&mut self.cache, &self.link)?;
            tier.offer_slots(&self.cache);
        }
        let can_guess = lacks_experts && self.can_guess();
        if lacks_experts && self.tier.as_ref().is_some_and(|tier| tier.has_other_guesses(can_guess)) {
            self.revise_link_shares()?;
        }
        self.guesses = can_guess && moves_experts && !self.queue.stream.is_profiling();
        let page_bytes = if lacks_experts { self.page_bytes_over_link(step) } else { 0 };
        if let Some(tier) = &mut self.tier {
            tier.expect_page_reads(page_bytes);
            if self.guesses {
                tier.guesses.open(pass.rows);
            }
        }
        let screen = self.screen(step, ops);
        self.exchange.set_screen(&screen);
        self.describe(step)?;
        self.exchange.enter(&Entry { model: &self.model, step, input });
        self.last = pass;
        let (early, late) = ops.split_at(ops.iter().position(|op| matches!(op, Op::Ngram(_))).unwrap_or(ops.len()));
        if let Some(&op) = late.first() {
            let mut table = self.table.take().ok_or_else(|| misplaced(op))?;
            let ran = self.run_beside_table(&mut table, step, early, &pass);
            self.table = Some(table);
            ran.and_then(|()| self.launch(step, late, &pass))?;
        } else {
            self.launch(step, ops, &pass)?;
        }
        self.serve(Exchange::is_routed)?;
        // The card is now at the output head or done, and waits for nothing that the host does.
        let Handshake { rows, dropped_rows, .. } = self.exchange.handshake();
        self.screening = screen.outcome(&rows, dropped_rows);
        let uses = self.note_routing(ops, pass.rows)?;
        if let Some(tier) = &mut self.tier {
            if std::mem::take(&mut self.guesses) {
                tier.guesses.close()?;
            }
            tier.note_kept(&mut self.cache);
            if moves_experts {
                tier.admit(&mut self.cache, &mut self.link, &self.queue.stream)?;
                tier.offer_slots(&self.cache);
            } else if let Some(lending) = &mut tier.lending {
                lending.count_round();
            }
        }
        self.finish()?;
        self.count_uses(uses, moves_experts);
        self.sequences.block_cache.observe(self.exchange.handshake().blocks);
        self.cutting.count_step();
        Ok(())
    }

    /// Screens no row unless the step runs all of the trunk's experts that are this card's, and those can miss.
    fn screen(&self, step: &Step, ops: &[Op]) -> Screen {
        let Some(seconds) = self.tier.as_ref().filter(|_| step.rows.len() > 1).and_then(Tier::miss_seconds) else {
            return Screen::default();
        };
        let trunk = self.cache.shapes.iter().take(self.blocks.trunk_layers());
        let layers = trunk.filter(|shape| shape.count > 0).count();
        let own = |op: &&Op| matches!(op, Op::Experts(layer) if *layer < self.model.trunk_layers());
        if ops.iter().filter(own).count() == layers { Screen::new(step, layers, seconds) } else { Screen::default() }
    }

    /// Runs the ops before the n-gram layer while the disk fetches its rows. No kernel may wait for a disk.
    fn run_beside_table(&mut self, table: &mut NgramTable, step: &Step, ops: &[Op], pass: &Pass) -> Result<()> {
        let mut ran = Ok(());
        self.health.pause();
        let rows = table.rows_beside(step, &mut || {
            self.expect_progress(step);
            ran = self.launch(step, ops, pass).and_then(|()| self.finish());
            self.health.pause();
        });
        ran?;
        self.exchange.resume(&rows?, pass.rows);
        self.expect_progress(step);
        Ok(())
    }

    pub(super) fn runs_graphs(&self) -> bool {
        !self.cutting.is_on() && !self.queue.stream.is_profiling()
    }

    pub(super) fn launch(&mut self, step: &Step, ops: &[Op], pass: &Pass) -> Result<()> {
        if self.runs_graphs() && self.record(step, ops, pass)? {
            self.recordings[0].graph.launch(&self.queue.stream)
        } else {
            self.launch_stepwise(step, ops, pass)
        }
    }

    /// Queues the step's ops. Any `pause` is called where the card is about to need the cores' results, and with one
    /// attention needs none.
    fn enqueue_all(
        &self,
        step: &Step,
        ops: &[Op],
        pass: &Pass,
        mut pause: Option<&mut dyn FnMut() -> Result<()>>,
    ) -> Result<()> {
        let entering = if matches!(ops, [Op::Ngram(_), ..]) { [0, pass.rows] } else { [pass.rows, 0] };
        self.exchange.receive(&self.queue, self.cache.table_address(0), &pass.scratch, entering)?;
        let mut unsent_rows = pass.rows;
        for (number, &op) in (1..).zip(ops) {
            match op {
                // The host has its tokens, and prepares the next step while the draft layer's keys are made.
                Op::Follow if number == ops.len() => {
                    return self.follow_step(step, pass, || self.exchange.send(&self.queue, unsent_rows));
                }
                Op::Experts(layer) => {
                    let layer = layer - self.blocks.range.start;
                    let (block, wiring) = (expert_block(&self.blocks, layer)?, self.wiring(layer, pass.rows));
                    block.decode(&self.queue, pass, &wiring)?;
                    pause.iter_mut().try_for_each(|pause| pause())?;
                    block.combine(&self.queue, pass, &wiring)?;
                }
                Op::Attention(layer) => self.mix(step, layer, pass, self.ram_wiring(layer, pause.is_none()))?,
                Op::Sample => {
                    if self.mailbox[0] != 0 {
                        self.exchange.send_routing(&self.queue, std::mem::take(&mut unsent_rows))?;
                    }
                    self.sample(step, pass)?;
                }
                _ => self.enqueue(step, op, pass)?,
            }
        }
        self.exchange.send(&self.queue, unsent_rows)
    }

    /// Puts the step's graph first among the recordings. False if the card has no room for it.
    fn record(&mut self, step: &Step, ops: &[Op], pass: &Pass) -> Result<bool> {
        let shape = (pass.rows, step.draws.len(), [draws_every_row(step), self.guesses, self.sequences.fetches_blocks]);
        // The most recently used comes first.
        match self.recordings.iter().position(|recording| recording.shape == shape && recording.ops == ops) {
            Some(index) => self.recordings[..=index].rotate_right(1),
            None => {
                self.recordings.truncate(most_recordings(self.blocks.has_ngram()) - 1);
                match self.queue.stream.capture(|| self.enqueue_all(step, ops, pass, None)) {
                    Ok(graph) => self.recordings.insert(0, Recording { shape, ops: ops.to_vec(), graph }),
                    // The reserve for graphs is free memory, which another program can take.
                    Err(Error::Memory(cause)) => {
                        self.recordings.clear();
                        let steps = self.cutting.for_a_while();
                        tracing::warn!("The next {steps} steps run without a graph, which is slower, because {cause}");
                        return Ok(false);
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(true)
    }

    fn launch_stepwise(&mut self, step: &Step, ops: &[Op], pass: &Pass) -> Result<()> {
        let mut tier = self.tier.take();
        let mut pause = || {
            if let Some(tier) = &mut tier {
                self.queue.stream.synchronize()?;
                self.expect_progress(step);
                tier.serve_from_disk(&self.cache)?;
            }
            Ok(())
        };
        let launched = self.enqueue_all(step, ops, pass, Some(&mut pause));
        self.tier = tier;
        launched
    }

    /// Returns the step's uses of experts.
    fn note_routing(&mut self, ops: &[Op], rows: usize) -> Result<u64> {
        let (mut all, screening) = (0, self.screening);
        for &op in ops {
            let Op::Experts(layer) = op else { continue };
            let layer = layer - self.blocks.range.start;
            let (used, first) = (expert_block(&self.blocks, layer)?.used, rows * self.uses_before[layer]);
            let routing = &self.exchange.routing()[first..][..rows * used];
            let routed = routing.iter().step_by(used).filter(|&&expert| expert != NO_EXPERT).count();
            all += (used * routed) as u64;
            self.last_routing = self.exchange.routing_address() + 4 * first as u64;
            if let Some(tier) = &mut self.tier {
                let sound = routing.chunks_exact(used).enumerate().filter(|&(row, _)| !screening.has_dropped(row));
                sound.for_each(|(_, experts)| tier.popularity.observe_token(layer, experts));
                tier.guesses.judge(layer, (routed == rows).then_some(routing));
            }
        }
        Ok(all)
    }

    fn count_uses(&mut self, all: u64, moves_experts: bool) {
        let (uses, Handshake { link_uses, arrived, overdue, .. }) = (&mut self.uses, self.exchange.handshake());
        let before = std::mem::replace(&mut uses.on_card, [link_uses, arrived, overdue]);
        let [link, arrived, overdue] = std::array::from_fn(|index| uses.on_card[index].wrapping_sub(before[index]));
        let link = u64::from(link);
        let cores = self.tier.as_mut().map_or(0, |tier| std::mem::take(&mut tier.mailbox.served));
        uses.hits += all.saturating_sub(link + cores);
        uses.link_misses += link;
        uses.core_misses += cores;
        uses.guessed += u64::from(arrived);
        if let Some(tier) = self.tier.as_mut().filter(|_| moves_experts) {
            tier.traffic.count_misses(link, cores, tier.guesses.take_copies().saturating_sub(arrived.into()));
            tier.guesses.trust.observe_step(arrived, overdue);
        }
    }
}
