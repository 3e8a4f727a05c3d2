//! A plan, as plain data.

use std::ops::Range;

use serde_json::{Value, json};

use crate::cost::weigh;
use crate::refusal::list;
use crate::{Aim, Conversation, Forecast, GIB, MIB, PlacedTower, Predicted};

#[derive(Clone, Debug)]
pub struct Plan {
    /// In the order that a token passes them.
    pub stages: Vec<Stage>,
    pub peer: Option<Peer>,
    pub context: usize,
    pub span: usize,
    pub predicted: Predicted,
    pub forecast: Forecast,
    pub tower: Option<PlacedTower>,
}

#[derive(Clone, Debug)]
pub struct Stage {
    /// Its card, in the rig.
    pub gpu: usize,
    pub layers: Range<usize>,
    /// The same without a draft layer, which is how users count them.
    pub trunk: Range<usize>,
    pub chunk: usize,
    /// Slots, before a conversation has taken any.
    pub experts_cached: usize,
    pub experts: usize,
    /// So many of each layer's never leave the card, though others do, and so spare RAM their copy.
    pub anchored: usize,
    pub memory: Memory,
    /// Its experts' copy in RAM; 0 if none of them ever leaves the card.
    pub ram_bytes: usize,
    /// `None` if RAM may hold all. Those that it lacks are read from the disk.
    pub most_ram_bytes: Option<usize>,
    /// Tokens whose pages stay on the card. Those of older ones go to RAM.
    pub resident_tokens: usize,
    /// Set when more would fit, but the card is better spent on experts.
    pub most_resident_tokens: Option<usize>,
    /// What those older pages take when the context is full.
    pub page_ram_bytes: usize,
    /// `None` if all may be pinned.
    pub most_pinned_bytes: Option<usize>,
    /// Its part of what may still be pinned beside all stages' experts and pages.
    pub spare_pinned_bytes: usize,
}

/// A card that holds only experts, and runs them when a decode step misses them on their own card.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub gpu: usize,
    /// Of the experts of each layer whose own card lacks some.
    pub share: f64,
    pub experts_cached: usize,
    pub memory: Memory,
}

/// A stage's part of its card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// The most that it may take.
    pub limit_bytes: usize,
    /// The driver's share and the decode steps' buffers.
    pub driver_bytes: usize,
    /// The part of that which the driver may never take.
    pub reserve_bytes: usize,
    pub weight_bytes: usize,
    pub pool_bytes: usize,
    /// These three share the pool, and the last two push slots out as they are used.
    pub slot_bytes: usize,
    pub sequence_bytes: usize,
    pub scratch_bytes: usize,
    /// The slots that they cannot push out, because RAM has no copy of their experts.
    pub anchored_bytes: usize,
}

impl Memory {
    pub fn bytes(&self) -> usize {
        self.driver_bytes + self.weight_bytes + self.pool_bytes
    }
}

impl Plan {
    pub fn gpus(&self) -> Vec<usize> {
        self.stages.iter().map(|stage| stage.gpu).collect()
    }

    /// The first layer of each later stage.
    pub fn split(&self) -> Vec<usize> {
        self.stages.iter().skip(1).map(|stage| stage.layers.start).collect()
    }

    /// The flags that ask for these cards, cuts and span.
    pub fn flags(&self) -> String {
        let split =
            if self.stages.len() > 1 { format!(" --layer-split {}", list(self.split())) } else { String::new() };
        let peer = self.peer.map_or_else(String::new, |peer| format!(" --peer-device {}", peer.gpu));
        let gpus = self.gpus().into_iter().chain(self.peer.map(|peer| peer.gpu));
        format!("--gpus {}{split}{peer} --prefill {}", list(gpus), self.span)
    }

    pub fn ram_bytes(&self) -> usize {
        self.stages.iter().map(|stage| stage.ram_bytes).sum()
    }

    pub fn uses_disk(&self) -> bool {
        self.stages.iter().any(|stage| stage.ram_bytes > 0 && stage.most_ram_bytes.is_some())
    }

    pub fn pinned_bytes(&self) -> usize {
        self.stages.iter().map(|stage| stage.ram_bytes.min(stage.most_pinned_bytes.unwrap_or(usize::MAX))).sum()
    }

    pub fn conversation(&self) -> Conversation {
        Conversation::within(self.context)
    }

    /// The seconds that `aim` makes least.
    pub fn cost(&self, aim: Aim) -> f64 {
        weigh(aim, self.forecast.phases(&self.conversation()))
    }

    pub fn to_json(&self) -> Value {
        let gib = |bytes: usize| (bytes as f64 / GIB * 100.0).round() / 100.0;
        let tokens = self.forecast.token_seconds(self.conversation().depth);
        let stages = self.stages.iter().zip(tokens).map(|(stage, token)| {
            json!({
                "gpu": stage.gpu,
                "layers": [stage.trunk.start, stage.trunk.end],
                "chunk": stage.chunk,
                "experts_cached": stage.experts_cached,
                "experts": stage.experts,
                "anchored_mib": stage.memory.anchored_bytes / MIB,
                "vram_mib": stage.memory.bytes() / MIB,
                "reserve_mib": stage.memory.reserve_bytes / MIB,
                "scratch_mib": stage.memory.scratch_bytes.div_ceil(MIB),
                "kv_resident": stage.resident_tokens,
                "hit_rate": token.hit_rate,
                "link_share": token.link_share,
            })
        });
        let mut plan = json!({
            "version": 1,
            "gpus": self.gpus(),
            "split": self.split(),
            "context": self.context,
            "span": self.span,
            "ram_gib": gib(self.ram_bytes()),
            "pinned_gib": gib(self.pinned_bytes()),
            "uses_disk": self.uses_disk(),
            "stages": stages.collect::<Vec<_>>(),
            "peer": self.peer.map(|peer| {
                json!({"gpu": peer.gpu, "experts_cached": peer.experts_cached, "vram_mib": peer.memory.bytes() / MIB})
            }),
            "predicted": self.predicted,
        });
        if let Some(PlacedTower { needs, stage }) = self.tower {
            let bytes = if stage.is_some() { needs.borrowed_bytes } else { needs.ram_bytes };
            plan["tower"] = json!({"gpu": stage.map(|stage| self.stages[stage].gpu), "mib": bytes.div_ceil(MIB)});
        }
        plan
    }
}
