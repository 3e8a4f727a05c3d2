//! Experts that a card will probably leave to the cores, which idle helpers make ready.
//!
//! The cores and RAM rest while the card works. So each helper decodes the rows that it will multiply, into its own
//! cache: another core's would often be as slow as RAM. Rows that it cannot decode, it only fetches.

use std::ops::Range;
use std::ptr::with_exposed_provenance;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use esker_device::Result;
use esker_model::{Experts, MatrixStack};
use esker_quant::Format;

use crate::kernels::prepared::{self, Line};
use crate::kernels::{Product, Weights};
use crate::memory::Buffer;
use crate::pool::{Apart, lock};
use crate::simd::{Level, prefetch_bytes};

/// The newest lists, which are followed. The layer of any older one is running or over.
const LIVE_LISTS: usize = 2;

/// A list ends at about so many bytes of experts, so that two fit the caches of a PC.
const LIST_BYTES: usize = 8 << 20;
const LIST_PLACES: usize = 8;

/// Room for what all helpers prepare of one list. That takes up to 3.4 times the experts' bytes.
const LIST_LINES: usize = (12 << 20) / size_of::<Line>();

/// Helpers look for real work after about so much of a matrix.
const PIECE_BYTES: usize = 2 << 10;

/// A helper's part of a matrix.
pub fn own_rows(rows: usize, helper: usize, helpers: usize) -> Range<usize> {
    rows * helper / helpers..rows * (helper + 1) / helpers
}

#[derive(Clone, Copy)]
struct MatrixShape {
    format: Format,
    rows: usize,
    cols: usize,
    row_bytes: usize,
}

#[derive(Clone, Copy)]
struct List {
    /// Of the gate, up and down matrices.
    shapes: [MatrixShape; 3],
    /// Addresses, and then zeros.
    experts: [usize; LIST_PLACES],
}

impl List {
    const EMPTY: List =
        List { shapes: [MatrixShape { format: Format::F32, rows: 0, cols: 0, row_bytes: 0 }; _], experts: [0; _] };
}

/// A helper's rows of one matrix.
struct Part {
    /// The matrix's address.
    matrix: usize,
    shape: MatrixShape,
    rows: Range<usize>,
    rows_done: usize,
    /// If they are prepared: where they start in `Warmer::lines`, and the lines in each.
    lines: Option<[usize; 2]>,
}

struct Warmer {
    /// How many lists it has heard of.
    lists: usize,
    parts: [Vec<Part>; LIVE_LISTS],
    lines: Buffer<Line>,
}

pub struct Warming {
    level: Level,
    /// How many lists there have been. It changes only under their lock.
    count: Apart<AtomicUsize>,
    lists: Mutex<[List; LIVE_LISTS]>,
    /// A helper holds its own while it reads an expert.
    warmers: Vec<Apart<Mutex<Warmer>>>,
}

impl Warming {
    pub fn new(level: Level, helpers: usize) -> Result<Self> {
        let warmer = |_| {
            let parts = std::array::from_fn(|_| Vec::with_capacity(3 * LIST_PLACES));
            Ok(Apart(Mutex::new(Warmer { lists: 0, parts, lines: Buffer::new(LIVE_LISTS * (LIST_LINES / helpers))? })))
        };
        let warmers = (0..helpers).map(warmer).collect::<Result<_>>()?;
        Ok(Self { level, count: Apart::default(), lists: Mutex::new([List::EMPTY; _]), warmers })
    }

    /// Takes the place of the oldest list.
    ///
    /// # Safety
    /// As for `Cores::expect`.
    pub unsafe fn add_list(&self, layer: &Experts, experts: &mut dyn Iterator<Item = &[u8]>) {
        let shapes = [&layer.gate, &layer.up, &layer.down].map(|&MatrixStack { format, rows, cols, .. }| MatrixShape {
            format,
            rows,
            cols,
            row_bytes: format.row_bytes(cols),
        });
        let (mut list, most) = (List { shapes, ..List::EMPTY }, LIST_BYTES.div_ceil(layer.expert_bytes()));
        for (address, expert) in list.experts.iter_mut().zip(experts.take(most)) {
            *address = expert[..layer.expert_bytes()].as_ptr().expose_provenance();
        }
        let mut lists = lock(&self.lists);
        lists[self.count.0.fetch_add(1, Relaxed) % LIVE_LISTS] = list;
    }

    /// Once this returns, no helper reads the listed experts or uses what it has made of them.
    pub fn forget(&self) {
        *lock(&self.lists) = [List::EMPTY; _];
        self.warmers.iter().for_each(|warmer| lock(&warmer.0).parts.iter_mut().for_each(Vec::clear));
    }

    pub fn expects(&self, expert: &[u8]) -> bool {
        lock(&self.lists).iter().any(|list| list.experts.contains(&expert.as_ptr().addr()))
    }

    /// Makes a piece ready, and says whether there was one.
    pub fn advance(&self, helper: usize) -> bool {
        let warmer = &mut *lock(&self.warmers[helper].0);
        if warmer.lists != self.count.0.load(Relaxed) {
            self.catch_up(warmer, helper);
        }
        let (newer, older) = warmer.parts.split_at_mut(warmer.lists % LIVE_LISTS);
        let next = older.iter_mut().chain(newer).flatten().find(|part| part.rows_done < part.rows.len());
        let Some(part) = next else { return false };
        let (MatrixShape { format, rows, cols, row_bytes }, first_row) = (part.shape, part.rows.start + part.rows_done);
        let count = PIECE_BYTES.div_ceil(row_bytes).min(part.rows.end - first_row);
        // SAFETY: the matrix lies within a listed expert, which stays as it is until `forget` has had this lock.
        let data = unsafe { std::slice::from_raw_parts(with_exposed_provenance(part.matrix), rows * row_bytes) };
        if let Some([first, each]) = part.lines {
            let out = &mut warmer.lines[first + part.rows_done * each..][..count * each];
            prepared::prepare(self.level, Weights { format, rows, cols, data }, first_row, out);
        } else {
            prefetch_bytes(&raw const data[first_row * row_bytes], count * row_bytes);
        }
        part.rows_done += count;
        true
    }

    fn catch_up(&self, warmer: &mut Warmer, helper: usize) {
        let (lists, count) = {
            let lists = lock(&self.lists);
            (*lists, self.count.0.load(Relaxed))
        };
        for place in (warmer.lists..count).rev().take(LIVE_LISTS).map(|number| number % LIVE_LISTS) {
            let (List { shapes, experts }, room) = (lists[place], warmer.lines.len() / LIVE_LISTS);
            let mut free = place * room..(place + 1) * room;
            warmer.parts[place].clear();
            for mut matrix in experts.into_iter().take_while(|&address| address != 0) {
                for shape in shapes {
                    let rows = own_rows(shape.rows, helper, self.warmers.len());
                    let each = prepared::row_lines(shape.format, shape.cols).filter(|it| it * rows.len() <= free.len());
                    let lines = each.map(|each| [free.start, each]);
                    free.start += each.unwrap_or(0) * rows.len();
                    warmer.parts[place].push(Part { matrix, shape, rows, rows_done: 0, lines });
                    matrix += shape.rows * shape.row_bytes;
                }
            }
        }
        warmer.lists = count;
    }

    /// Runs as many of a decode step's first rows as this helper has prepared, and returns how many.
    ///
    /// # Safety
    /// As for `Product::run`.
    pub unsafe fn multiply(
        &self,
        helper: usize,
        Product { weights, first_row, inputs, out }: Product,
        unpacked: &mut [u8],
    ) -> usize {
        let warmer = lock(&self.warmers[helper].0);
        let own = warmer.parts.iter().flatten().filter(|part| part.matrix == weights.data.as_ptr().addr());
        let ready = own.filter_map(|part| Some((part.lines?, first_row.checked_sub(part.rows.start)?, part.rows_done)));
        let Some(([first, each], skipped, done)) = ready.max_by_key(|&(.., done)| done) else { return 0 };
        let rows = out.width().min(done.saturating_sub(skipped));
        if rows > 0 {
            let lines = &warmer.lines[first + skipped * each..][..rows * each];
            // SAFETY: passed on from the caller.
            unsafe { prepared::multiply(self.level, weights, lines, inputs, out.columns(0, rows), unpacked) };
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use esker_device::conformance::{Formats, Shape};
    use esker_model::FeedForward;
    use esker_quant::Random;

    use super::*;
    use crate::kernels::{Operand, Regime, UNPACKED_BYTES, spans_in};
    use crate::memory::Grid;

    #[test]
    fn a_helper_prepares_its_own_rows_of_the_last_two_lists_in_order_and_gets_the_same_bits() {
        let quantised = Format::ALL.iter().copied().filter(|format| !format.is_float());
        for (format, level) in
            quantised.flat_map(|format| Level::all_for_books().into_iter().map(move |it| (format, it)))
        {
            let model = Shape::SMALL_MOE.build(Formats { gate_up: format, ..Formats::PUBLISHED }, 1);
            let FeedForward::Experts(layer) = &model.layers[0].ffn else { panic!("the shape has experts") };
            let (rows, cols) = (layer.gate.rows, layer.gate.cols);
            let experts =
                [0, 1, 2].map(|it| [&layer.gate, &layer.up, &layer.down].map(|stack| stack.expert(it)).concat());
            let warming = Warming::new(level, 3).unwrap();
            // SAFETY: the experts outlive it.
            experts.iter().for_each(|expert| unsafe { warming.add_list(layer, &mut [&expert[..]].into_iter()) });
            assert_eq!(experts.each_ref().map(|expert| warming.expects(expert)), [false, true, true]);

            let (x, mut spans) = (Random::new(2).values(2 * cols, 1.0), Buffer::new(2 * spans_in(cols)).unwrap());
            let x = Operand { floats: Grid::read_only(&x, cols), spans: spans.grid(2, spans_in(cols)) };
            // SAFETY: this thread owns everything.
            (0..2).for_each(|row| unsafe { x.quantize(level, row, 0..cols) });
            let own = own_rows(rows, 1, 3);
            // For each expert, the rows of its gate that the helper runs from its own second on.
            let ready = || {
                experts.each_ref().map(|expert| {
                    let [mut found, mut expected] = [(); 2].map(|()| vec![0.0; 2 * own.len()]);
                    let (weights, first_row, inputs) = (Weights::like(&layer.gate, expert), own.start + 1, x.all());
                    let product = Product { weights, first_row, inputs, out: Grid::new(&mut found, own.len()) };
                    let unpacked = &mut Buffer::new(UNPACKED_BYTES).unwrap();
                    // SAFETY: as above.
                    let done = unsafe {
                        Product { out: Grid::new(&mut expected, own.len()), ..product }.run(
                            level,
                            Regime::Decode,
                            unpacked,
                        );
                        warming.multiply(1, product, unpacked)
                    };
                    expected.chunks_mut(own.len()).for_each(|row| row[done..].fill(0.0));
                    assert_eq!(found, expected, "{format} at {level:?}");
                    done
                })
            };
            assert!(warming.advance(1));
            assert_eq!(ready(), [0, PIECE_BYTES.div_ceil(format.row_bytes(cols)) - 1, 0]);
            while warming.advance(1) {}
            assert_eq!(ready(), [0, own.len() - 1, own.len() - 1]);
            warming.forget();
            assert!(ready() == [0; 3] && !warming.advance(0) && !warming.expects(&experts[2]));
        }
    }

    #[test]
    fn a_list_is_cut_where_it_would_outgrow_the_caches() {
        let formats = Formats { gate_up: Format::F32, ..Formats::PUBLISHED };
        let model = Shape { layers: 1, feed_forward: 1024, ..Shape::SMALL_MOE }.build(formats, 1);
        let FeedForward::Experts(layer) = &model.layers[0].ffn else { panic!("the shape has experts") };
        let each = layer.expert_bytes();
        assert!(3 * each < LIST_BYTES && LIST_BYTES <= 4 * each);
        let (memory, warming) = (vec![0; 6 * each], Warming::new(Level::all_for_books()[0], 1).unwrap());
        // SAFETY: no helper runs, so nothing reads the experts.
        unsafe { warming.add_list(layer, &mut memory.chunks(each)) };
        assert!(memory.chunks(each).map(|expert| warming.expects(expert)).eq([true, true, true, true, false, false]));
    }
}
