//! An attention block whose output nobody wants.

use esker_device::Result;

use super::MixerBlock;
use crate::catalog::Queue;
use crate::mixer::{AttentionCore, MixerIo};
use crate::rows::CardRow;
use crate::scratch::{Pass, Rows};
use crate::sequences::Sequences;

impl MixerBlock {
    /// Leaves in the pages what `run` would. `is_last` says that the pass ends its step.
    pub fn store_keys(
        &self,
        queue: &Queue,
        core: &AttentionCore,
        pass: &Pass,
        row_table: u64,
        is_last: bool,
        sequences: &Sequences,
    ) -> Result<()> {
        let projected = Rows::new(pass.scratch.first, self.input.outputs());
        self.reader.read(queue, pass)?;
        self.input.run(queue, pass, self.reader.input(pass), projected)?;
        if pass.first == 0 {
            sequences.fetch_staged(&queue.stream, self.body_part())?;
        }
        let io = MixerIo {
            rows: CardRow::address(row_table, pass.first),
            count: pass.rows,
            projected: projected.address,
            stride: projected.stride,
            out: 0,
            chosen: 0,
            ram: Default::default(),
            scratch: if pass.decoding { pass.scratch.attention } else { self.after_projected(pass) },
        };
        core.store_only(&queue.stream, &io, pass.decoding)?;
        if is_last { sequences.return_staged(&queue.stream, self.body_part()) } else { Ok(()) }
    }
}
