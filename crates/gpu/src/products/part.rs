//! How the warps of `product.cu` walk one matrix, and the shared memory that this takes.

use esker_quant::Format;

use super::{MOST_STREAMS, Source};
use crate::catalog::{Hardware, Weights, code_book};

pub const WARPS: usize = 8;

const LINE_BYTES: usize = 128;

/// `Duty` of `jobs.cuh`.
const DUTY_BYTES: usize = 48;

/// A unit for each lane in the widest format.
const LEAST_TILE_BYTES: usize = 1088;

/// What keeps the link to memory busy.
const USUAL_TILE_BYTES: usize = 2900;

/// Quantised rows go whole or in twos up to this size, where the card has room: their lanes then hold the inputs. More
/// rows than two would make loops that outgrow the instruction cache.
const MOST_TILE_BYTES: usize = 5100;

/// Of IQ3_XXS's book. More are no faster.
const BOOK_COPIES: usize = 16;

pub struct Part {
    pub weights: Weights,
    pub source: Source,
    pub stack: usize,
    pub output_offset: usize,
    pub warps: usize,
    lanes: usize,
    segment_units: usize,
    tile_bytes: usize,
    stages: usize,
    book_copies: usize,
    /// The most shared memory that a block can have.
    limit: usize,
}

impl Part {
    pub fn new(hardware: Hardware, weights: Weights, source: Source, stack: usize, output_offset: usize) -> Self {
        let (format, row_bytes, room) = (weights.format, weights.row_bytes(), hardware.shared_bytes_each(2));
        let spreads_book = format == Format::IQ3_XXS && 4 * book_bytes(format, BOOK_COPIES) <= room;
        let book_copies = if spreads_book { BOOK_COPIES } else { 1 };
        let tiles = WARPS * if hardware.arch.copies_in_background() { 2 } else { 1 };
        let for_tiles = room.saturating_sub(bytes_beside_tiles(weights, book_copies, 1));
        let fitting = (for_tiles / tiles / LINE_BYTES).saturating_sub(1) * LINE_BYTES;
        let holds_inputs = hardware.arch.copies_in_background() && !format.is_float();
        let wanted = (if holds_inputs { 2 * row_bytes } else { 0 }).clamp(USUAL_TILE_BYTES, MOST_TILE_BYTES);
        let least_rows = if let Source::LowRank { streams, .. } = source { streams.next_power_of_two() } else { 0 };
        let most_bytes = fitting.clamp(LEAST_TILE_BYTES, wanted).max(least_rows * row_bytes);

        let unit = if format.is_float() { 16 / format.block_bytes() } else { 32 };
        let units = weights.cols / unit;
        let (lanes, segment_units) = if row_bytes <= most_bytes {
            (32 >> (most_bytes / row_bytes).ilog2().min(5), units)
        } else {
            let segments = units.div_ceil(32).div_ceil(most_bytes / format.row_bytes(32 * unit));
            (32, units.div_ceil(32 * segments) * 32)
        };
        let tile_bytes = 32 / lanes * format.row_bytes(segment_units * unit);
        // With few long rows, fewer warps that each look further ahead have more in flight.
        let deep = units > 2 * segment_units && weights.rows <= WARPS / 2 * hardware.sms && !weights.is_grouped();
        let (warps, stages) = match (hardware.arch.copies_in_background(), deep) {
            (false, _) => (WARPS, 1),
            (true, true) => (WARPS / 2, 4),
            (true, false) => (WARPS, 2),
        };
        let limit = hardware.shared_bytes();
        Self {
            weights,
            source,
            stack,
            output_offset,
            warps,
            lanes,
            segment_units,
            tile_bytes,
            stages,
            book_copies,
            limit,
        }
    }

    /// The most blocks whose warps each get a tile, and the most that fill their rings.
    pub fn useful_blocks(&self) -> [usize; 2] {
        let segments = self.weights.row_bytes().div_ceil(self.tile_bytes);
        let tiles = self.weights.rows.div_ceil(32 / self.lanes);
        [1, (self.stages / segments).max(1)].map(|each| tiles.div_ceil(self.warps * each))
    }

    pub fn shared_bytes(&self, tokens: usize) -> usize {
        self.shared_bytes_with(self.stages_for(tokens), tokens)
    }

    /// Those of `Product`.
    pub fn arguments(&self, tokens: usize) -> String {
        let Self { weights, lanes, segment_units, warps, book_copies, .. } = self;
        let (source, grouped) = (self.source.number_and_name().1, weights.is_grouped());
        let (decoder, cols, stages) = (weights.decoder(), weights.cols, self.stages_for(tokens));
        let whole_tiles = weights.rows.is_multiple_of(32 / lanes);
        format!(
            "{decoder},{cols},{source},{grouped},{lanes},{segment_units},{warps},{stages},{whole_tiles},{book_copies}"
        )
    }

    /// Several tokens' inputs may need half of the rings' room.
    fn stages_for(&self, tokens: usize) -> usize {
        if self.shared_bytes_with(self.stages, tokens) <= self.limit { self.stages } else { self.stages.div_ceil(2) }
    }

    fn shared_bytes_with(&self, stages: usize, tokens: usize) -> usize {
        self.warps * stages * self.stage_bytes() + bytes_beside_tiles(self.weights, self.book_copies, tokens)
    }

    /// `STAGE_BYTES` of `product.cu`.
    fn stage_bytes(&self) -> usize {
        let whole_lines = (self.tile_bytes | (32 / self.lanes * self.weights.row_bytes())).is_multiple_of(LINE_BYTES);
        (self.tile_bytes + if whole_lines { 4 } else { LINE_BYTES + 3 }).next_multiple_of(LINE_BYTES)
    }
}

fn book_bytes(format: Format, copies: usize) -> usize {
    copies * code_book(format).map_or(0, <[i8]>::len)
}

fn bytes_beside_tiles(Weights { format, cols, .. }: Weights, book_copies: usize, tokens: usize) -> usize {
    let input = if format.is_float() { 4 * cols } else { (cols / 32 * 40).next_multiple_of(16) };
    book_bytes(format, book_copies) + 16 + DUTY_BYTES + tokens * (input + 4 * WARPS + 4 * MOST_STREAMS)
}
