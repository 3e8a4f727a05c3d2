//! The vision tower on a card, which keeps nothing there between pictures.
//!
//! An op is the embedding, a block or the merger, for the whole picture. Its weights cross the link as one **parcel**,
//! as the file has them, while the op before it runs. Only the residual passes from one op to the next.

mod launches;

use std::fmt;
use std::sync::Arc;

use esker_device::Cells;
use esker_model::{CELL_PATCHES, LayerNorm, Linear, Matrix, Tower};
use esker_plan::Arch;
use esker_plan::pool::ALIGN;
pub(crate) use launches::Launches;
use launches::TowerKernels;

use crate::catalog::{Catalog, Constant, Hardware, KernelId, Weights};
use crate::compiler::KernelSpec;

/// A tower, and the largest picture that it will get.
#[derive(Clone)]
pub struct TowerLoad {
    pub tower: Arc<Tower>,
    pub most_cells: usize,
}

impl TowerLoad {
    /// What the largest picture borrows from a card's pool. It is the same on every card.
    pub fn borrowed_bytes(&self) -> usize {
        let mut catalog = Catalog::new(Hardware { arch: Arch::Sm(Arch::OLDEST_SM), sms: 1 });
        CardTower::new(&mut catalog, self).most_bytes()
    }

    /// Every kernel that it needs on a card of this architecture.
    pub fn kernel_specs(&self, arch: Arch) -> Vec<KernelSpec> {
        let mut catalog = Catalog::new(Hardware { arch, sms: 1 });
        CardTower::new(&mut catalog, self);
        catalog.specs()
    }
}

impl fmt::Debug for TowerLoad {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "a tower of width {} for {} cells", self.tower.width, self.most_cells)
    }
}

/// The length of a row on the card.
pub(crate) fn padded(values: usize) -> usize {
    values.next_multiple_of(32)
}

/// As in `tower.cuh`: the length of a query, a key or a value.
fn head_stride(head_size: usize) -> usize {
    8 * (head_size.div_ceil(8) | 1)
}

/// A matrix and its bias, within a parcel.
struct Product {
    weights: Weights,
    bias: Option<Constant>,
    /// 0 unless the rows are queries, keys and values.
    head_size: usize,
    /// The rows once they are padded.
    outputs: usize,
    decoder: KernelId,
}

struct Norm {
    gains: Constant,
    bias: Constant,
}

enum Work {
    Embed { places: Constant, frames: [Product; 2] },
    Block { norms: [Norm; 2], attention: [Product; 2], feed_forward: Box<[Product; 2]> },
    Merge { norm: Norm, layers: [Product; 2] },
}

pub(crate) struct TowerOp {
    pub parcel: Catalog,
    work: Work,
}

/// Lists a parcel's contents, and among a card's kernels those that decode them.
struct Packer<'a> {
    kernels: &'a mut Catalog,
    parcel: Catalog,
}

impl Packer<'_> {
    fn pack(kernels: &mut Catalog, work: impl FnOnce(&mut Packer) -> Work) -> TowerOp {
        let mut packer = Packer { parcel: Catalog::new(kernels.hardware), kernels };
        TowerOp { work: work(&mut packer), parcel: packer.parcel }
    }

    fn matrix(&mut self, matrix: &Matrix) -> Product {
        let (weights, decoder) = (self.parcel.as_in_file(matrix), TowerKernels::decoder(self.kernels, matrix));
        Product { weights, bias: None, head_size: 0, outputs: padded(matrix.rows), decoder }
    }

    fn linear(&mut self, layer: &Linear) -> Product {
        Product { bias: Some(self.parcel.values(&layer.bias)), ..self.matrix(&layer.weights) }
    }

    fn norm(&mut self, norm: &LayerNorm) -> Norm {
        Norm { gains: self.parcel.values(&norm.gains), bias: self.parcel.values(&norm.bias) }
    }
}

/// Where one picture's buffers lie.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub start: u64,
    /// For ops of even and of odd number.
    pub parcels: [u64; 2],
    pub pixels: u64,
    /// F32. The merger leaves the embeddings here.
    pub residual: u64,
    /// The matrix that is in use, in F16, and its bias.
    weights: u64,
    bias: u64,
    /// Products' inputs, two F16 a value: a norm's or attention's output, and a first product's.
    narrow: u64,
    wide: u64,
}

pub(crate) struct CardTower {
    pub load: TowerLoad,
    pub ops: Vec<TowerOp>,
    kernels: TowerKernels,
}

impl CardTower {
    /// Adds only kernels to `catalog`.
    pub fn new(catalog: &mut Catalog, load: &TowerLoad) -> Self {
        let (tower, head_size) = (&*load.tower, load.tower.head_size());
        let mut ops = vec![Packer::pack(catalog, |it| Work::Embed {
            places: it.parcel.values(&tower.places),
            frames: [it.linear(&tower.patch), it.matrix(&tower.next_frame)],
        })];
        let outputs = padded(3 * tower.heads * head_size.next_multiple_of(8));
        ops.extend(tower.blocks.iter().map(|block| {
            Packer::pack(catalog, |it| Work::Block {
                norms: [it.norm(&block.attention_norm), it.norm(&block.ffn_norm)],
                attention: [Product { head_size, outputs, ..it.linear(&block.qkv) }, it.linear(&block.output)],
                feed_forward: Box::new([it.linear(&block.up), it.linear(&block.down)]),
            })
        }));
        ops.push(Packer::pack(catalog, |it| Work::Merge {
            norm: it.norm(&tower.merger_norm),
            layers: [it.linear(&tower.merger_up), it.linear(&tower.merger_down)],
        }));
        Self { load: load.clone(), ops, kernels: TowerKernels::new(catalog, head_size) }
    }

    /// Each buffer's bytes, in the order of `Room`.
    fn sizes(&self, cells: usize) -> [usize; 8] {
        let (tower, patches) = (&*self.load.tower, CELL_PATCHES * cells);
        let (mut parcels, mut weights, mut outputs, mut wide) = ([0; 2], 0, 0, 0);
        for (index, op) in self.ops.iter().enumerate() {
            parcels[index % 2] = op.parcel.constant_bytes().max(parcels[index % 2]);
            let (products, values): (Vec<_>, _) = match &op.work {
                Work::Embed { frames, .. } => (frames.iter().collect(), 2 * patches * padded(frames[0].weights.cols)),
                Work::Block { attention, feed_forward, .. } => {
                    let widest = (2 * feed_forward[0].outputs).max(3 * tower.heads * head_stride(tower.head_size()));
                    (attention.iter().chain(&**feed_forward).collect(), patches * widest)
                }
                Work::Merge { layers, .. } => (layers.iter().collect(), 2 * cells * layers[0].outputs),
            };
            wide = values.max(wide);
            for product in products {
                weights = (product.outputs * padded(product.weights.cols)).max(weights);
                outputs = product.outputs.max(outputs);
            }
        }
        let (pixels, narrow) = (3 * cells * tower.cell_side().pow(2), patches * padded(tower.width));
        let residual = 4 * narrow.max(cells * padded(tower.output_width()));
        [parcels[0], parcels[1], pixels, residual, 2 * weights, 4 * outputs, 4 * narrow, 2 * wide]
            .map(|bytes| bytes.next_multiple_of(ALIGN))
    }

    pub fn most_bytes(&self) -> usize {
        self.sizes(self.load.most_cells).iter().sum()
    }

    /// The room that ends at `end`.
    pub fn room(&self, cells: Cells, end: u64) -> Room {
        let sizes = self.sizes(cells.count());
        let start = end - sizes.iter().sum::<usize>() as u64;
        let [even, odd, pixels, residual, weights, bias, narrow, wide] =
            std::array::from_fn(|index| start + sizes[..index].iter().sum::<usize>() as u64);
        Room { start, parcels: [even, odd], pixels, residual, weights, bias, narrow, wide }
    }
}
