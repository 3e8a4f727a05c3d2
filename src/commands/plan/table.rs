//! A plan as a small table, with a bar for each card's memory.

use esker_plan::{Memory, PlacedTower, Plan, Predicted, Rig};

use crate::commands::columns::columns;

const BAR_CELLS: usize = 24;
const GIB: f64 = (1 << 30) as f64;

pub fn table(rig: &Rig, plan: &Plan) -> String {
    let mut rows = vec![["Card", "Layers", "Chunk", "Experts cached", "VRAM", "MiB"].map(String::from)];
    rows.extend(plan.stages.iter().map(|stage| {
        [
            format!("{} {}", stage.gpu, rig.gpus[stage.gpu].name.escape_debug()),
            format!("{}-{}", stage.trunk.start, stage.trunk.end - 1),
            stage.chunk.to_string(),
            format!("{} of {}", stage.experts_cached, stage.experts),
            bar(&stage.memory),
            format!("{} of {}", stage.memory.bytes() >> 20, stage.memory.limit_bytes >> 20),
        ]
    }));
    rows.extend(plan.peer.map(|peer| {
        [
            format!("{} {}", peer.gpu, rig.gpus[peer.gpu].name.escape_debug()),
            "none".into(),
            String::new(),
            peer.experts_cached.to_string(),
            bar(&peer.memory),
            format!("{} of {}", peer.memory.bytes() >> 20, peer.memory.limit_bytes >> 20),
        ]
    }));
    let ram = match plan.ram_bytes() {
        0 => "Every expert stays in VRAM, and none needs a copy in RAM.".into(),
        bytes => {
            format!(
                "RAM holds {:.1} GiB of experts, {:.1} pinned.",
                bytes as f64 / GIB,
                plan.pinned_bytes() as f64 / GIB
            )
        }
    };
    let others = if plan.uses_disk() {
        " What neither it nor a card holds is read from the disk."
    } else if plan.stages.iter().any(|stage| stage.anchored > 0) {
        " The others never leave their cards."
    } else {
        ""
    };
    let pages = match plan.stages.iter().map(|stage| stage.resident_tokens).min() {
        Some(tokens) if tokens < plan.context => {
            format!("\nPast {tokens} tokens, the oldest pages of the KV cache go to RAM.")
        }
        _ => String::new(),
    };
    let tower = plan.tower.map_or_else(String::new, |PlacedTower { needs, stage }| {
        let [borrowed, ram] = [needs.borrowed_bytes, needs.ram_bytes].map(|bytes| bytes.div_ceil(1 << 20));
        match stage.map(|stage| plan.stages[stage].gpu) {
            Some(card) => format!("\nThe vision tower borrows up to {borrowed} MiB on card {card} while it works."),
            None => format!(
                "\nNo card can lend the vision tower {borrowed} MiB, so it runs on the processor, in {ram} MiB of RAM."
            ),
        }
    });
    format!(
        "{}\n\n# driver and dense weights, = experts, + kept for the context and for prompts, . unused\n\
         Context {} tokens, read {} at a time. {ram}{others}{pages}{tower}\n{}",
        columns(&rows),
        plan.context,
        plan.span,
        predictions(&plan.predicted)
    )
}

pub fn predictions(Predicted { prompt_tps, decode_tps, turn_read_s, conversation_s }: &Predicted) -> String {
    format!(
        "Predicted, with no speculation: reading {prompt_tps:.0} tok/s, a turn's read {turn_read_s:.2} s, decoding \
         {decode_tps:.1} tok/s, the conversation {conversation_s:.1} s."
    )
}

fn bar(memory: &Memory) -> String {
    let fixed = memory.driver_bytes + memory.weight_bytes;
    let ends = [(fixed, '#'), (fixed + memory.slot_bytes, '='), (memory.bytes(), '+')];
    let cell = |at: usize| {
        let middle = (2 * at + 1) * memory.limit_bytes / (2 * BAR_CELLS);
        ends.iter().find(|&&(end, _)| middle < end).map_or('.', |&(_, sign)| sign)
    };
    (0..BAR_CELLS).map(cell).collect()
}
