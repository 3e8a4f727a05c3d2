//! What the user has fixed. The planner makes every other choice.

use std::str::FromStr;

#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub aim: Aim,
    /// The cards that may be used. With a `split`, or with a card named twice, all are used, in this order.
    pub gpus: Option<Vec<usize>>,
    pub split: Option<Split>,
    /// A card that holds only experts. It takes its last place in `gpus`, or else one after them.
    pub peer: Option<usize>,
    /// Caps on all that is taken on a card: none, one for all, or one for each of `gpus`.
    pub vram_bytes: Vec<usize>,
    /// Left to other programs on each card.
    pub reserve_bytes: Option<usize>,
    pub ram_bytes: Option<usize>,
    pub pinned_bytes: Option<usize>,
    /// Experts are used from the model's mapped files, so anchoring any would spare no RAM.
    pub maps_experts: bool,
    /// The share of missed experts that crosses the link.
    pub link_fraction: Option<f64>,
    /// On each card.
    pub most_cached_experts: Option<usize>,
    pub threads: Option<usize>,
    pub context: Option<usize>,
    pub span: Option<usize>,
}

/// What a plan makes fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Aim {
    /// A whole conversation, which is mostly turns.
    #[default]
    Turn,
    Decode,
    /// The cold read.
    Prompt,
}

impl FromStr for Aim {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "turn" => Ok(Aim::Turn),
            "decode" => Ok(Aim::Decode),
            "prompt" => Ok(Aim::Prompt),
            _ => Err("choose turn, decode or prompt"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Split {
    Auto,
    /// The first layer of each later stage.
    At(Vec<usize>),
}

impl FromStr for Split {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Split::Auto);
        }
        let cuts = text.split(',').map(|cut| cut.trim().parse()).collect::<Result<_, _>>();
        cuts.map(Split::At).map_err(|_| "give auto, or the first layer of each later card, such as 16,32")
    }
}

impl Wishes {
    pub(crate) fn cuts(&self) -> Option<&[usize]> {
        if let Some(Split::At(cuts)) = &self.split { Some(cuts) } else { None }
    }

    /// Whether every card named is used, in the order given.
    pub(crate) fn fixes_cards(&self) -> bool {
        let repeats = |gpus: &[usize]| (1..gpus.len()).any(|at| gpus[..at].contains(&gpus[at]));
        self.gpus.as_deref().is_some_and(|gpus| self.split.is_some() || repeats(gpus))
    }
}
