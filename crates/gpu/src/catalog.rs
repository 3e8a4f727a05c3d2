//! The kernels and constants that a model needs on a card. They are listed first, with no card at hand, so that their
//! size is known before anything is allocated and all kernels compile at once.

use std::io;

use bytemuck::Pod;
use esker_device::Result;
use esker_model::Matrix;
use esker_plan::Arch;
use esker_quant::{Format, books};

use crate::compiler::{Compiler, KernelSpec, Kernels};
use crate::driver::{Context, Kernel, Launch, Stream};
use crate::piece::{Piece, is_widened};
use crate::regrouping::Regrouping;

/// What shapes the kernels.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The architecture whose path runs.
    pub arch: Arch,
    pub sms: usize,
}

impl Hardware {
    pub fn new(context: &Context, compiler: &Compiler) -> Result<Self> {
        Ok(Self { arch: compiler.target(context.card())?.arch, sms: context.sms() as usize })
    }

    /// Shared memory for one block. Data-centre cards have more, and are held to what GeForce cards offer.
    pub fn shared_bytes(self) -> usize {
        match self.arch {
            Arch::Sm(..70) => 48 << 10,
            Arch::Sm(70..80) | Arch::Gfx(_) => 64 << 10,
            Arch::Sm(_) => 99 << 10,
        }
    }

    /// Shared memory for each of so many blocks on one multiprocessor. NVIDIA's driver takes a KiB of each.
    pub fn shared_bytes_each(self, blocks: usize) -> usize {
        let kib: usize = match self.arch {
            Arch::Sm(60 | 75) => 65,
            Arch::Sm(61..75) => 97,
            Arch::Sm(80) => 164,
            Arch::Sm(90..110) => 228,
            Arch::Sm(_) => 100,
            Arch::Gfx(_) => 64,
        };
        ((kib << 10) / blocks - (1 << 10)).min(self.shared_bytes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelId(usize);

/// A place among the card's constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Constant(usize);

impl Constant {
    pub fn address(self, constants: u64) -> u64 {
        constants + self.0 as u64
    }
}

/// Rows of one format, back to back.
#[derive(Clone, Copy, Debug)]
pub struct Weights {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub place: Place,
    pub book: Option<Constant>,
    regrouping: Option<Regrouping>,
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Constant(Constant),
    /// This many bytes into each expert.
    InExpert(usize),
}

impl Weights {
    /// Its name in `formats.cuh`.
    pub fn decoder(&self) -> String {
        self.regrouping.map_or_else(|| self.format.to_string(), |regrouping| regrouping.decoder().into())
    }

    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.cols)
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    pub fn is_grouped(&self) -> bool {
        matches!(self.place, Place::InExpert(_))
    }
}

pub struct Catalog {
    pub hardware: Hardware,
    /// Whether matrices are read while they are listed, to find those that take less room without loss.
    narrows: bool,
    /// With each one's dynamic shared memory.
    kernels: Vec<(KernelSpec, usize)>,
    /// By rising offset.
    pieces: Vec<(usize, Piece)>,
    bytes: usize,
    books: Vec<(Format, Constant)>,
}

impl Catalog {
    pub fn new(hardware: Hardware) -> Self {
        Self { hardware, narrows: false, kernels: Vec::new(), pieces: Vec::new(), bytes: 0, books: Vec::new() }
    }

    /// For weights that will be loaded. Its constants take no more room than those of `new`.
    pub fn narrowing(hardware: Hardware) -> Self {
        Self { narrows: true, ..Self::new(hardware) }
    }

    pub fn kernel(&mut self, spec: KernelSpec, shared_bytes: usize) -> KernelId {
        KernelId(self.kernels.iter().position(|(known, _)| *known == spec).unwrap_or_else(|| {
            self.kernels.push((spec, shared_bytes));
            self.kernels.len() - 1
        }))
    }

    pub fn specs(&self) -> Vec<KernelSpec> {
        self.kernels.iter().map(|(spec, _)| spec.clone()).collect()
    }

    pub fn values<T: Pod>(&mut self, values: &[T]) -> Constant {
        self.values_and_zeros(values, 0)
    }

    /// The zeros take no RAM, which counts where a plan lays out a model for many cards.
    pub fn values_and_zeros<T: Pod>(&mut self, values: &[T], zero_bytes: usize) -> Constant {
        let values = Piece::Whole(bytemuck::cast_slice::<T, u8>(values).to_vec().into());
        self.store([values].into_iter().chain((zero_bytes > 0).then_some(Piece::Blank(zero_bytes))))
    }

    pub fn blank(&mut self, bytes: usize) -> Constant {
        self.store([Piece::Blank(bytes)])
    }

    /// Stacks matrices that share an input. Neighbours of one format become one.
    pub fn matrices(&mut self, matrices: &[&Matrix]) -> Vec<Weights> {
        let stack = |run: &[&Matrix]| {
            let (rows, cols) = (run.iter().map(|matrix| matrix.rows).sum(), run[0].cols);
            if self.narrows && run.iter().all(|matrix| is_widened(matrix)) {
                let pieces = run.iter().map(|&matrix| Piece::Rounded(matrix.clone(), Format::BF16));
                return self.dense(pieces, Format::BF16, rows, cols);
            }
            self.dense(run.iter().map(|matrix| Piece::Whole(matrix.data.clone())), run[0].format, rows, cols)
        };
        matrices.chunk_by(|a, b| a.format == b.format).map(stack).collect()
    }

    /// A matrix that is never regrouped.
    pub fn as_in_file(&mut self, matrix: &Matrix) -> Weights {
        let place = Place::Constant(self.store([Piece::Whole(matrix.data.clone())]));
        self.weights(matrix.format, matrix.rows, matrix.cols, place)
    }

    /// A copy of a matrix in a format that `esker_quant` can encode.
    pub fn rounded(&mut self, matrix: &Matrix, format: Format) -> Weights {
        self.dense([Piece::Rounded(matrix.clone(), format)], format, matrix.rows, matrix.cols)
    }

    /// Cuts a matrix's columns into `slices` matrices that each start on 16 bytes, and describes one of them.
    pub fn sliced(&mut self, matrix: &Matrix, slices: usize) -> Weights {
        let (&Matrix { format, rows, .. }, cols) = (matrix, matrix.cols / slices);
        let unit = format.row_bytes(cols);
        let padded = rows.next_multiple_of(16 >> (unit | 16).trailing_zeros());
        self.dense([Piece::Transposed { data: matrix.data.clone(), unit, rows, padded }], format, rows, cols)
    }

    /// Takes a row from each of `parts` equal parts of a matrix in turn, and pads each turn to a power of two.
    pub fn interleaved(&mut self, matrix: &Matrix, parts: usize) -> Weights {
        let padded = parts.next_power_of_two();
        let piece = Piece::Transposed { data: matrix.data.clone(), unit: matrix.row_bytes(), rows: parts, padded };
        self.dense([piece], matrix.format, matrix.rows / parts * padded, matrix.cols)
    }

    /// Stores rows of `cols` values.
    fn dense(&mut self, pieces: impl IntoIterator<Item = Piece>, format: Format, rows: usize, cols: usize) -> Weights {
        let (regrouping, mut end) = (Regrouping::of(format, cols), 0);
        let regrouped = |piece: Piece| {
            let (Some(regrouping), start) = (regrouping, end) else { return piece };
            end += piece.len();
            Piece::Regrouped(piece.into(), regrouping, start)
        };
        let place = Place::Constant(self.store(pieces.into_iter().map(regrouped)));
        Weights { regrouping, ..self.weights(format, rows, cols, place) }
    }

    pub fn weights(&mut self, format: Format, rows: usize, cols: usize, place: Place) -> Weights {
        let known = self.books.iter().find(|(other, _)| *other == format).map(|(_, book)| *book);
        let book = known.or_else(|| {
            let book = self.values(code_book(format)?);
            self.books.push((format, book));
            Some(book)
        });
        Weights { format, rows, cols, place, book, regrouping: None }
    }

    fn store(&mut self, pieces: impl IntoIterator<Item = Piece>) -> Constant {
        let start = self.bytes;
        for piece in pieces {
            let length = piece.len();
            self.pieces.push((self.bytes, piece));
            self.bytes += length;
        }
        self.bytes = self.bytes.next_multiple_of(256);
        Constant(start)
    }

    /// Where the next constant will be.
    pub fn end(&self) -> Constant {
        Constant(self.bytes)
    }

    pub fn constant_bytes(&self) -> usize {
        self.bytes
    }

    /// Fills `out` with the constants from `offset` on. Gaps between them are left as they are.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let first = self.pieces.partition_point(|(start, piece)| start + piece.len() <= offset);
        let limit = offset + out.len();
        for (start, piece) in self.pieces[first..].iter().take_while(|(start, _)| *start < limit) {
            let (from, to) = (offset.max(*start), limit.min(start + piece.len()));
            piece.read_into(from - start, &mut out[from - offset..to - offset])?;
        }
        Ok(())
    }

    /// `constants` is where the caller has put the constants.
    pub fn into_queue(self, stream: Stream, kernels: &Kernels, constants: u64) -> Result<Queue> {
        let load = |(spec, shared_bytes): &(KernelSpec, usize)| {
            let kernel = kernels.get(spec);
            kernel.allow_shared_bytes(*shared_bytes as u32)?;
            // Kernels can share a multiprocessor only if they agree on this.
            kernel.prefer_carve_out(100)?;
            Ok((kernel, *shared_bytes as u32))
        };
        let kernels = self.kernels.iter().map(load).collect::<Result<_>>()?;
        Ok(Queue { stream, kernels, constants, constant_bytes: self.bytes })
    }
}

pub fn code_book(format: Format) -> Option<&'static [i8]> {
    Some(match format {
        Format::IQ2_XXS => books::IQ2_XXS.as_flattened(),
        Format::IQ2_XS => books::IQ2_XS.as_flattened(),
        Format::IQ2_S => books::IQ2_S.as_flattened(),
        Format::IQ3_XXS => books::IQ3_XXS.as_flattened(),
        Format::IQ3_S => books::IQ3_S.as_flattened(),
        Format::IQ1_S | Format::IQ1_M => books::IQ1_S.as_flattened(),
        _ => return None,
    })
}

/// The stream that computes, with the catalog's kernels and constants in place.
pub struct Queue {
    pub stream: Stream,
    kernels: Vec<(Kernel, u32)>,
    constants: u64,
    constant_bytes: usize,
}

/// When a kernel may start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    AfterEarlier,
    /// While the kernels ahead still run. It waits for them itself.
    Early,
}

impl Queue {
    pub fn launch<P: Pod>(
        &self,
        id: KernelId,
        grid: [usize; 2],
        block: u32,
        start: Start,
        parameters: &P,
    ) -> Result<()> {
        self.launch_in(&self.stream, id, grid, block, start, parameters)
    }

    /// `launch`, in any of the card's streams.
    pub fn launch_in<P: Pod>(
        &self,
        stream: &Stream,
        id: KernelId,
        grid: [usize; 2],
        block: u32,
        start: Start,
        parameters: &P,
    ) -> Result<()> {
        let (kernel, shared_bytes) = &self.kernels[id.0];
        let grid = [grid[0] as u32, grid[1] as u32, 1];
        let launch = Launch { grid, block, shared_bytes: *shared_bytes, dependent: start == Start::Early };
        stream.launch(kernel, launch, parameters)
    }

    /// A constant's address, or null.
    pub fn address(&self, constant: impl Into<Option<Constant>>) -> u64 {
        constant.into().map_or(0, |constant| constant.address(self.constants))
    }

    /// The address and size of as many constants as the card's cache keeps. Large cards hold a line in both its halves.
    pub fn cacheable_from(&self, first: Constant) -> [u64; 2] {
        let room = self.stream.context().card().l2_bytes as usize / 2;
        [self.address(first), room.min(self.constant_bytes - first.0) as u64]
    }

    pub fn place(&self, place: Place) -> u64 {
        match place {
            Place::Constant(constant) => self.address(constant),
            Place::InExpert(offset) => offset as u64,
        }
    }
}
