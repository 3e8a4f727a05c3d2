//! The card's part of a mixture-of-experts block. Where each expert is, it learns from a table of addresses.

use esker_device::{DECODE_ROWS, Error, Result};
use esker_model::{Experts, FeedForward, Layer, MatrixStack, Model, Read};
use esker_plan::pool::ALIGN;
use esker_quant::Format;

use super::core_rows::{CoreShare, RowKernels};
use super::routing::*;
use super::{Landing, Reader};
use crate::catalog::{Catalog, Constant, Place, Queue, Start, Weights};
use crate::driver::Stream;
use crate::products::{Batches, DecodeProduct, Job, Jobs, LoneRow, MOST_PARTS, Operands, Source, Tiles};
use crate::scratch::{Extent, Pass, Rows, Scratch};
use crate::screening::ScreenRole;
use crate::slow_reads::SlowReads;

/// The addresses through which a layer's kernels reach its experts and the cores.
#[derive(Clone, Copy, Default)]
pub struct Wiring {
    pub layer: usize,
    pub table: u64,
    /// Null if all experts stay on the card, and in the draft layer.
    pub vacancies: u64,
    pub link_share: u64,
    /// Where a decode step leaves its routing.
    pub chosen: u64,
    pub handshake: u64,
    /// Null if all experts stay on the card.
    pub mailbox: u64,
    pub core_inputs: u64,
    pub core_outputs: u64,
    /// This layer's, if an earlier one guesses at it, and that of the one at which this one guesses. Else null.
    pub boards: [u64; 2],
    /// Of that later layer.
    pub next_table: u64,
    pub landing: Landing,
    pub screen: u64,
    pub screen_role: ScreenRole,
    pub slow_reads: Option<SlowReads>,
}

/// Enough to tell a long span's cold experts from the others. Each costs the card a row of the router.
const FORESEEN_ROWS: usize = 2048;

struct SharedTiles {
    gate_up: Tiles,
    down: Tiles,
}

pub struct ExpertBlock {
    reader: Reader,
    width: usize,
    count: usize,
    pub used: usize,
    job_tokens: usize,
    kernels: RoutingKernels,
    /// If it can guess at a later layer's experts, the room that one of them takes.
    pub guessed_bytes: Option<usize>,
    /// The router, the shared expert's first half, and the later layer's router if it can guess.
    decode_route: DecodeProduct,
    decode_gate_up: DecodeProduct,
    /// The shared expert's second half too.
    decode_down: DecodeProduct,
    router: Tiles,
    gate_up: Tiles,
    down: Tiles,
    shared: Option<SharedTiles>,
    for_cores: RowKernels,
    /// Constants lie in the order of their use, so those from here on are read next.
    ahead: Constant,
}

/// The matrices within each expert: those of its first product, and of its second.
pub fn expert_stacks(catalog: &mut Catalog, Experts { gate, up, down, .. }: &Experts) -> (Vec<Weights>, [Weights; 1]) {
    let mut part = |stack: &MatrixStack, rows, at| catalog.weights(stack.format, rows, stack.cols, Place::InExpert(at));
    let gate_up = if gate.format == up.format {
        vec![part(gate, gate.rows + up.rows, 0)]
    } else {
        vec![part(gate, gate.rows, 0), part(up, up.rows, gate.matrix_bytes())]
    };
    (gate_up, [part(down, down.rows, gate.matrix_bytes() + up.matrix_bytes())])
}

/// A later layer's experts, if they are chosen as these are and copies can reach a running step.
fn guessable<'a>(catalog: &Catalog, own: &Experts, next: &'a Layer) -> Option<(&'a Experts, &'a Read)> {
    let FeedForward::Experts(experts) = &next.ffn else { return None };
    let is_alike = (experts.count(), experts.used) == (own.count(), own.used);
    (is_alike && catalog.hardware.arch.sees_copies_while_running()).then_some((experts, &next.ffn_read))
}

impl ExpertBlock {
    /// `next` is the layer of the trunk at which it would guess.
    pub fn new(
        catalog: &mut Catalog,
        model: &Model,
        reader: Reader,
        experts: &Experts,
        next: Option<&Layer>,
    ) -> Result<Self> {
        let (width, count, used, source) = (model.width, experts.count(), experts.used, reader.source);
        if used * DECODE_ROWS > 256 || count > 2048 {
            return Err(Error::Unsupported(format!(
                "this model uses {used} of {count} experts, and cards take at most 16 of 2,048; pass --gpus none"
            )));
        }
        let ((gate_up, down), shared) = (expert_stacks(catalog, experts), &experts.shared);
        let router: Vec<_> = [&experts.router].into_iter().chain(shared.iter().map(|shared| &shared.weight)).collect();
        let router = catalog.matrices(&router);
        let (shared_gate_up, shared_down) = shared.as_ref().map_or_else(Default::default, |shared| {
            (catalog.matrices(&[&shared.glu.gate, &shared.glu.up]), catalog.matrices(&[&shared.glu.down]))
        });
        let has_room = router.len() + shared_gate_up.len() < MOST_PARTS;
        let next = next.filter(|_| has_room).and_then(|next| guessable(catalog, experts, next));
        let next_router = next.map(|(next, read)| {
            let source = match read {
                Read::Norm(gains) => Source::Norm { gains: catalog.values(gains), epsilon: model.epsilon },
                Read::HyperConnection(_) => source,
            };
            (source, [catalog.rounded(&next.router, Format::Q8_0)])
        });
        let mut routers = vec![(source, &router[..]), (source, &shared_gate_up)];
        routers.extend(next_router.as_ref().map(|(source, weights)| (*source, &weights[..])));
        Ok(Self {
            guessed_bytes: next.map(|(next, _)| next.expert_bytes().next_multiple_of(ALIGN)),
            job_tokens: DecodeProduct::job_tokens(catalog.hardware),
            kernels: RoutingKernels::new(catalog, [width, model.streams], count, used),
            decode_route: DecodeProduct::new(catalog, &routers, 0)?,
            decode_gate_up: DecodeProduct::picking(catalog, &[(source, &gate_up)], used, Some(count))?,
            decode_down: DecodeProduct::new(catalog, &[(Source::Glu, &down), (Source::Glu, &shared_down)], used)?,
            router: Tiles::new(catalog, source, &router),
            gate_up: Tiles::new(catalog, source, &gate_up),
            down: Tiles::new(catalog, Source::Glu, &down),
            shared: shared.as_ref().map(|_| SharedTiles {
                gate_up: Tiles::new(catalog, source, &shared_gate_up),
                down: Tiles::new(catalog, Source::Glu, &shared_down),
            }),
            for_cores: RowKernels::new(catalog),
            ahead: catalog.end(),
            reader,
            width,
            count,
            used,
        })
    }

    fn batch_places(&self, uses: usize) -> usize {
        uses.min(self.count + uses / Batches::TOKENS)
    }

    fn shared_width(&self) -> usize {
        self.shared.as_ref().map_or(0, |shared| shared.gate_up.outputs())
    }

    pub fn scratch(&self, extent: Extent, decoding: bool) -> Scratch<usize> {
        let (Extent { span, chunk }, uses) = (extent, extent.chunk * self.used);
        let guessed_bytes = self.guessed_bytes.filter(|_| decoding);
        let sample_bytes = Rows::bytes(chunk, self.router.outputs()) + 8 * uses;
        let [first, second, shared_hidden, shared_output] =
            if decoding { self.buffer_bytes(chunk) } else { [self.prompt_layout(chunk)[4].max(sample_bytes), 0, 0, 0] };
        let own = Scratch {
            next_logits: guessed_bytes.map_or(0, |_| Rows::bytes(span, self.router.outputs())),
            landing: guessed_bytes.map_or(0, Landing::bytes),
            router: Rows::bytes(span, self.router.outputs()),
            chosen: 4 * span * self.used,
            weights: 4 * span * self.used,
            on_cores: if decoding { 4 * span * self.used } else { 0 },
            first,
            second,
            shared_hidden,
            shared_output,
            sorted: 4 * uses,
            work: (BATCH_BYTES * self.batch_places(uses)).max(size_of::<Job>() * DECODE_ROWS * self.used),
            ..Scratch::default()
        };
        let shared = self.shared.iter().flat_map(|shared| [shared.gate_up.scratch(chunk), shared.down.scratch(chunk)]);
        let routed = [self.router.scratch(chunk), self.gate_up.scratch(chunk), self.down.scratch(uses)];
        shared.chain(routed).fold(own.or(self.reader.scratch(extent)), Scratch::or)
    }

    fn logits(&self, pass: &Pass) -> Rows {
        pass.own(pass.scratch.router, self.router.outputs())
    }

    /// The bytes of each of the `buffers`.
    fn buffer_bytes(&self, rows: usize) -> [usize; 4] {
        let [hidden, outputs] =
            [self.gate_up.outputs(), self.width].map(|values| Rows::bytes(rows * self.used, values));
        [hidden, outputs, Rows::bytes(rows, self.shared_width()), Rows::bytes(rows, self.width)]
    }

    /// Where a prompt's buffers start in `first`, and where they end. Its second product reads a copy of the hidden values,
    /// so the outputs take their place.
    fn prompt_layout(&self, rows: usize) -> [usize; 5] {
        let [hidden, outputs, shared_hidden, shared_output] =
            self.buffer_bytes(rows).map(|bytes| bytes.next_multiple_of(ALIGN));
        let routed = hidden.max(outputs);
        [0, 0, routed, routed + shared_hidden, routed + shared_hidden + shared_output]
    }

    /// The experts' hidden values and outputs, then the shared expert's.
    fn buffers(&self, &Pass { scratch, rows, decoding, .. }: &Pass) -> [Rows; 4] {
        let (own, layout) =
            ([scratch.first, scratch.second, scratch.shared_hidden, scratch.shared_output], self.prompt_layout(rows));
        let widths = [self.gate_up.outputs(), self.width, self.shared_width(), self.width];
        std::array::from_fn(|at| {
            Rows::new(if decoding { own[at] } else { scratch.first + layout[at] as u64 }, widths[at])
        })
    }

    /// This pass's part of a list with a word for each use of the span.
    fn own_uses(&self, pass: &Pass, list: u64) -> u64 {
        list + (4 * pass.first * self.used) as u64
    }

    /// All of a decode step up to `combine`. Misses go to the mailbox or are read over the link.
    pub fn decode(&self, queue: &Queue, pass: &Pass, wiring: &Wiring) -> Result<()> {
        let (input, logits, scratch) = (self.reader.input(pass), self.logits(pass), &pass.scratch);
        let [_, _, shared_hidden, _] = self.buffers(pass);
        self.reader.read(queue, pass)?;
        let (next_logits, [board, next_board]) = (Rows { address: scratch.next_logits, ..logits }, wiring.boards);
        let operands = [logits, shared_hidden, next_logits].map(|output| Operands::new(input, output));
        self.decode_route.run(queue, pass, &operands[..if next_board == 0 { 2 } else { 3 }], None)?;
        if pass.rows == 1 && wiring.mailbox == 0 {
            let (Wiring { table, chosen, .. }, Scratch { weights, on_cores, .. }) = (*wiring, *scratch);
            return self.run_jobs(
                queue,
                pass,
                wiring,
                Some(LoneRow { logits: logits.address, table, chosen, weights, on_cores }),
            );
        }
        let parameters = ChooseParameters {
            logits: logits.address,
            table: wiring.table,
            vacancies: wiring.vacancies,
            link_share: wiring.link_share,
            chosen: wiring.chosen,
            weights: scratch.weights,
            on_cores: scratch.on_cores,
            jobs: scratch.work,
            handshake: wiring.handshake,
            mailbox: wiring.mailbox,
            mailbox_x: wiring.core_inputs,
            input: input.address,
            gains: queue.address(self.reader.source.gains()),
            board,
            next_board,
            next_logits: next_logits.address,
            next_table: wiring.next_table,
            landed: wiring.landing.flag(wiring.layer),
            landing: wiring.landing.place(wiring.layer, 0),
            screen: wiring.screen,
            logits_stride: logits.stride as u32,
            rows: pass.rows as u32,
            layer: wiring.layer as u32,
            job_tokens: if pass.rows == 1 { 1 } else { self.job_tokens as u32 },
            epsilon: self.reader.source.epsilon(),
            place_bytes: wiring.landing.place_bytes as u32,
            screen_role: wiring.screen_role as u32,
            padding: 0,
        };
        queue.launch(self.kernels.choose, [1, 1], 256, Start::Early, &parameters)?;
        self.run_jobs(queue, pass, wiring, None)
    }

    /// The products of a decode step, for the jobs in its scratch, or for a lone row's own picks.
    pub fn run_jobs(&self, queue: &Queue, pass: &Pass, wiring: &Wiring, lone_row: Option<LoneRow>) -> Result<()> {
        let (input, scratch) = (self.reader.input(pass), &pass.scratch);
        let [hidden, outputs, shared_hidden, shared_output] = self.buffers(pass);
        let jobs = Jobs { address: scratch.work, are_new: true, lone_row };
        let operands = [Operands { uses_per_input: self.used, ..Operands::new(input, hidden) }];
        self.decode_gate_up.run(queue, pass, &operands, Some(jobs))?;
        let operands = [Operands::new(hidden, outputs), Operands::new(shared_hidden, shared_output)];
        self.decode_down.run(queue, pass, &operands, Some(Jobs { are_new: false, lone_row: None, ..jobs }))?;
        wiring.slow_reads.map_or(Ok(()), |reads| reads.follow(queue, scratch.work, pass.rows * self.used))
    }

    /// Routes a chunk of a prompt.
    pub fn route(&self, queue: &Queue, pass: &Pass) -> Result<()> {
        let Scratch { chosen, weights, .. } = pass.scratch;
        self.reader.read(queue, pass)?;
        let lists = [chosen, weights].map(|list| self.own_uses(pass, list));
        self.pick(queue, pass, self.reader.input(pass), self.logits(pass), lists)
    }

    /// Routes an even sample of the input of an `earlier` layer, which is much like what this one's will be. Returns where
    /// the picks lie until that layer's `begin`, and the sample's rows. The span goes in chunks of so many.
    pub fn foresee(&self, queue: &Queue, earlier: &Self, span: &Pass, chunk: usize) -> Result<(u64, usize)> {
        let (input, apart) = (earlier.reader.input(span), span.rows.div_ceil(chunk.min(FORESEEN_ROWS)));
        let sample = Pass { rows: span.rows.div_ceil(apart), ..*span };
        let (logits, uses) = (Rows::new(span.scratch.first, self.router.outputs()), sample.rows * self.used);
        let lists = [0, 1].map(|list| logits.skip_rows(sample.rows).skip_values(list * uses).address);
        self.pick(queue, &sample, Rows { stride: apart * input.stride, ..input }, logits, lists)?;
        Ok((lists[0], sample.rows))
    }

    fn pick(&self, queue: &Queue, pass: &Pass, input: Rows, logits: Rows, lists: [u64; 2]) -> Result<()> {
        self.router.prepare(queue, &pass.scratch, input, pass.rows)?;
        self.router.run(queue, &pass.scratch, input, pass.rows, None, logits.into())?;
        let ([chosen, weights], logits_stride) = (lists, logits.stride as u32);
        let parameters =
            RouteParameters { logits: logits.address, chosen, weights, logits_stride, rows: pass.rows as u32 };
        queue.launch(self.kernels.route, [pass.rows.div_ceil(4), 1], 128, Start::AfterEarlier, &parameters)
    }

    /// Sends the cores their share of a routed span, which `combine` then leaves out.
    pub fn hand_over(&self, queue: (&Queue, &Stream), span: &Pass, share: &CoreShare) -> Result<()> {
        self.for_cores.send(queue, &self.reader, span, share)
    }

    /// Adds what the cores have made of it, once the span's input has been read for the last time. Nothing else may add to those
    /// rows meanwhile.
    pub fn take_back(
        &self,
        (queue, stream): (&Queue, &Stream),
        span: &Pass,
        wiring: &Wiring,
        share: &CoreShare,
    ) -> Result<()> {
        self.for_cores.add((queue, stream), &self.reader, span, share)?;
        wiring
            .slow_reads
            .map_or(Ok(()), |reads| reads.follow_bytes(queue, stream, Rows::bytes(share.row_count, self.width)))
    }

    /// What a chunk's products can do without its routing.
    pub fn begin(&self, queue: &Queue, pass: &Pass) -> Result<()> {
        let (input, scratch, [_, _, shared_hidden, _]) = (self.reader.input(pass), &pass.scratch, self.buffers(pass));
        if let Some(shared) = &self.shared {
            shared.gate_up.prepare(queue, scratch, input, pass.rows)?;
            shared.gate_up.run(queue, scratch, input, pass.rows, None, shared_hidden.into())?;
        }
        match &self.shared {
            Some(shared) if shared.gate_up.prepares_for(&self.gate_up) => Ok(()),
            _ => self.gate_up.prepare(queue, scratch, input, pass.rows),
        }
    }

    /// Whether `multiply` reads the block's input, which otherwise `begin` is the last to do.
    pub fn multiplies_input(&self) -> bool {
        self.gate_up.reads_input()
    }

    /// Follows `begin`, and runs a routed chunk through the shared expert and through those that `table` has on the card.
    pub fn multiply(&self, queue: &Queue, pass: &Pass, table: u64) -> Result<()> {
        let (input, scratch, uses) = (self.reader.input(pass), &pass.scratch, pass.rows * self.used);
        let [hidden, outputs, shared_hidden, shared_output] = self.buffers(pass);
        let places = self.batch_places(uses);
        let parameters = GroupParameters {
            chosen: self.own_uses(pass, scratch.chosen),
            table,
            sorted: scratch.sorted,
            batches: scratch.work,
            uses: uses as u32,
            batch_tokens: Batches::TOKENS as u32,
            batch_places: places as u32,
            padding: 0,
        };
        queue.launch(self.kernels.group, [1, 1], 1024, Start::AfterEarlier, &parameters)?;
        self.gate_up.run(
            queue,
            scratch,
            input,
            uses,
            Some(Batches { places, uses_per_input: self.used }),
            hidden.into(),
        )?;
        if let Some(shared) = &self.shared {
            shared.down.prepare(queue, scratch, shared_hidden, pass.rows)?;
            shared.down.run(queue, scratch, shared_hidden, pass.rows, None, shared_output.into())?;
        }
        self.down.prepare(queue, scratch, hidden, uses)?;
        self.down.run(queue, scratch, hidden, uses, Some(Batches { places, uses_per_input: 1 }), outputs.into())
    }

    /// Sums the outputs into the residual. A decode step waits for the cores itself.
    pub fn combine(&self, queue: &Queue, pass: &Pass, wiring: &Wiring) -> Result<()> {
        let ([_, outputs, _, shared_output], logits, sink) =
            (self.buffers(pass), self.logits(pass), self.reader.sink(pass));
        let [ahead, ahead_bytes] = queue.cacheable_from(self.ahead);
        let parameters = CombineParameters {
            ahead,
            ahead_bytes,
            outputs: outputs.address,
            core_outputs: wiring.core_outputs,
            on_cores: if pass.decoding { self.own_uses(pass, pass.scratch.on_cores) } else { 0 },
            weights: self.own_uses(pass, pass.scratch.weights),
            shared_output: if self.shared.is_some() { shared_output.address } else { 0 },
            shared_logit: logits.skip_values(self.count).address,
            stream_weights: sink.stream_weights,
            residual: sink.rows.address,
            handshake: if pass.decoding { wiring.handshake } else { 0 },
            mailbox: wiring.mailbox,
            shared_logit_stride: logits.stride as u32,
            scale: sink.scale,
        };
        queue.launch(self.kernels.combine, [pass.rows, self.width.div_ceil(512)], 128, pass.start(), &parameters)
    }
}

#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests;
