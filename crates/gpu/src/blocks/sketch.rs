//! A cheap output matrix for the draft layer, whose logits only propose tokens. See `sketch.cu`.

use bytemuck::{Pod, Zeroable};
use esker_device::Result;

use crate::catalog::{Catalog, Constant, KernelId, Queue, Start, Weights};
use crate::compiler::KernelSpec;
use crate::products::{Sink, Source};
use crate::scratch::Rows;

/// So many logits are exact. Their rows are a tenth of what a guess reads with Qwen's vocabulary.
const CLASSES: usize = 8192;

const WARPS: usize = 8;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    weights: u64,
    book: u64,
    classes: u64,
    input: u64,
    gains: u64,
    logits: u64,
    input_stride: u32,
    epsilon: f32,
    scale: f32,
    padding: u32,
}

pub struct Sketch {
    matrix: Weights,
    classes: usize,
    codes: Constant,
    draw: KernelId,
    guess: KernelId,
}

impl Sketch {
    /// None where the matrix is too small to gain by one, or its rows are not whole groups.
    pub fn new(catalog: &mut Catalog, matrix: Weights) -> Option<Self> {
        let classes = CLASSES.max(matrix.rows.div_ceil(32));
        let (members, groups) = (matrix.rows.div_ceil(classes), matrix.cols / 32);
        (members > 2 && matrix.cols.is_multiple_of(32)).then(|| {
            let (pairs, module) = (groups.div_ceil(2), KernelSpec::new("sketch.cu", ""));
            let shared_bytes = 2 * pairs * 40 + groups * 144 + 4 * WARPS;
            let module = module.define("FORMAT", matrix.decoder()).define("WIDTH", matrix.cols);
            let module = module.define("VOCABULARY", matrix.rows).define("CLASSES", classes);
            let module = module.define("MEMBERS", members).define("SHARED_BYTES", shared_bytes);
            Self {
                codes: catalog.blank(classes * (16 * pairs * members + 4 * members.next_multiple_of(4))),
                draw: catalog.kernel(module.with_entry("draw_sketch"), 0),
                guess: catalog.kernel(module.with_entry("guess_logits"), shared_bytes),
                matrix,
                classes,
            }
        })
    }

    fn parameters(&self, queue: &Queue) -> Parameters {
        Parameters {
            weights: queue.place(self.matrix.place),
            book: queue.address(self.matrix.book),
            classes: queue.address(self.codes),
            ..Parameters::default()
        }
    }

    /// Once, when the constants are on the card.
    pub fn draw(&self, queue: &Queue) -> Result<()> {
        let blocks = self.matrix.rows.div_ceil(WARPS);
        queue.launch(self.draw, [blocks, 1], 32 * WARPS as u32, Start::AfterEarlier, &self.parameters(queue))
    }

    /// Writes V values a row, with no gaps.
    pub fn guess(&self, queue: &Queue, source: Source, input: Rows, rows: usize, logits: Sink) -> Result<()> {
        let parameters = Parameters {
            input: input.address,
            gains: queue.address(source.gains()),
            logits: logits.rows.address,
            input_stride: input.stride as u32,
            epsilon: source.epsilon(),
            scale: logits.scale,
            ..self.parameters(queue)
        };
        queue.launch(self.guess, [rows, self.classes.div_ceil(WARPS)], 32 * WARPS as u32, Start::Early, &parameters)
    }
}
