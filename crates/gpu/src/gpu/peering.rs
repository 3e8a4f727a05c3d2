//! Giving a card a peer: another that holds only experts.

use esker_device::{Error, Result};

use super::Gpu;
use crate::compiler::Compiler;
use crate::driver::Context;
use crate::experts::{Peer, first_holders};

impl Gpu {
    /// Puts that `share` of each layer's experts on the peer, the most popular after this card's own, and gives their
    /// number. It is 0 if this card keeps all of its own. No step has run yet.
    pub fn add_peer(&mut self, context: &Context, compiler: &Compiler, share: f64) -> Result<usize> {
        let Some(tier) = &mut self.tier else { return Ok(0) };
        if tier.store.lacking_bytes() > 0 {
            return Err(Error::Unsupported("a peer needs RAM for all of the experts; drop --peer-device".into()));
        }
        let choose = |(layer, shape): (usize, &esker_plan::pool::LayerExperts)| {
            let on_card = shape.count - self.cache.missing(layer).count();
            first_holders(
                &tier.popularity,
                layer,
                [shape.count, on_card, (share.min(1.0) * shape.count as f64) as usize],
            )
        };
        let held: Vec<_> = self.cache.shapes.iter().enumerate().map(choose).collect();
        let layers = &self.model.layers[self.blocks.range.clone()];
        tier.peer = Some(Peer::open(context, compiler, layers, &held, &tier.store, &*self.cores)?);
        for (layer, experts) in held.iter().enumerate() {
            tier.store.keep_off_link(layer, experts);
            self.cache.refresh_layer(&tier.store, layer);
        }
        // The thread that a kernel waits for must never wait for that kernel's card.
        if context.card().index == self.queue.stream.context().card().index {
            self.cutting.for_good();
        }
        self.send_link_shares()?;
        Ok(held.iter().map(Vec::len).sum())
    }
}
