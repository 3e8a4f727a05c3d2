//! What a rig and the user's caps leave to plan with.

use crate::rig::{Gpu, Os, Rig};
use crate::{GIB, MIB, Refusal, Wishes};

/// Left to other programs on a card with no cap, and on one whose desktop may want more at any time.
const RESERVE_BYTES: usize = 256 * MIB;
const DISPLAY_RESERVE_BYTES: usize = 768 * MIB;

/// For a rig that was not probed: the share of RAM that is available, and what the driver takes on a card. An H100's
/// takes 530 MiB, and it grows with the multiprocessors.
const AVAILABLE_SHARE: f64 = 0.9;
const DRIVER_BYTES: usize = 200 * MIB;
const DRIVER_BYTES_PER_SM: usize = 5 * MIB / 2;

/// Of the RAM that is available, what the system and the driver need to look after the rest. It is not in the process's size, so
/// no cap counts it. With the program, a start took 460 MiB beside 18 GiB of experts, and 950 beside 47 GiB.
const SYSTEM_SHARE: f64 = 1.0 / 64.0;

/// Once the RAM that cards may reach is spent, small allocations fail too.
const PIN_RESERVE_BYTES: usize = 1024 * MIB;

/// A card, or a part of one, that can hold a stage.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub gpu: usize,
    /// With the driver's share.
    pub limit_bytes: usize,
    pub driver_bytes: usize,
    /// Whether what it takes is RAM.
    pub unified: bool,
}

pub(crate) fn ram_bytes(rig: &Rig, wishes: &Wishes) -> usize {
    let available = rig.ram.available_gib.map_or(AVAILABLE_SHARE * rig.ram.gib, |gib| (1.0 - SYSTEM_SHARE) * gib);
    ((available * GIB) as usize).min(wishes.ram_bytes.unwrap_or(usize::MAX))
}

/// What is left of that for experts and pages. The program takes the rest: with Flash-Next 400 MiB were measured,
/// and its embeddings may come to 650 more.
pub(crate) fn spare_ram_bytes(rig: &Rig, wishes: &Wishes) -> usize {
    let all = ram_bytes(rig, wishes);
    all - (all / 8).min(1024 * MIB)
}

/// The most that the system lets be pinned. Windows usually allows half of the RAM.
pub(crate) fn pinnable_bytes(rig: &Rig) -> usize {
    let limit = rig.ram.pinnable_gib.or((rig.os == Os::Windows).then_some(rig.ram.gib / 2.0));
    limit.map_or(usize::MAX, |gib| ((gib * GIB) as usize).saturating_sub(PIN_RESERVE_BYTES))
}

/// One for each card that may hold a stage, in the order given, and the peer that was asked for.
pub(crate) fn offers(rig: &Rig, wishes: &Wishes) -> Result<(Vec<Offer>, Option<Offer>), Refusal> {
    let mut gpus = wishes.gpus.clone().unwrap_or_else(|| (0..rig.gpus.len()).collect());
    gpus.extend(wishes.peer.filter(|peer| gpus.len() == 1 || !gpus.contains(peer)));
    if let Some(missing) = gpus.iter().find(|&&gpu| gpu >= rig.gpus.len()) {
        let cards = rig.gpus.iter().enumerate().map(|(index, gpu)| format!("{index} ({})", gpu.name.escape_debug()));
        let flag = if wishes.peer == Some(*missing) { "--peer-device" } else { "--gpus" };
        let cards = cards.chain((flag == "--gpus").then(|| "none".into())).collect::<Vec<_>>().join(", ");
        return Err(Refusal::Wish(format!("there is no card {missing}; give {flag} one of {cards}")));
    }
    let caps = &wishes.vram_bytes;
    if caps.len() > 1 && caps.len() != gpus.len() {
        return Err(Refusal::Wish(format!(
            "--vram-mib has {} numbers for {} cards; give one for all, or one for each card of --gpus",
            caps.len(),
            gpus.len()
        )));
    }
    let cap = |place: usize| caps.get(place).or(caps.first()).copied();
    let offer = |(place, &index): (usize, &usize)| {
        let gpu: &Gpu = &rig.gpus[index];
        let usual = if gpu.display { DISPLAY_RESERVE_BYTES } else { RESERVE_BYTES };
        let reserve = wishes.reserve_bytes.unwrap_or(if caps.is_empty() { usual } else { 0 });
        let free = gpu.free_mib.map_or((gpu.vram_gib * GIB) as usize, |mib| mib * MIB);
        let room =
            free.min(if gpu.unified { spare_ram_bytes(rig, wishes) } else { usize::MAX }).saturating_sub(reserve);
        // Stages on one card share it in proportion to their caps, or evenly.
        let wanted = |place| cap(place).unwrap_or(room) as u128;
        let all: u128 = (0..gpus.len()).filter(|&other| gpus[other] == index).map(wanted).sum();
        let driver_bytes = gpu.driver_mib.map_or(DRIVER_BYTES + gpu.sms * DRIVER_BYTES_PER_SM, |mib| mib * MIB);
        Offer {
            gpu: index,
            limit_bytes: wanted(place).min(wanted(place) * room as u128 / all.max(1)) as usize,
            driver_bytes: if gpus[..place].contains(&index) { 0 } else { driver_bytes },
            unified: gpu.unified,
        }
    };
    let mut offers: Vec<_> = gpus.iter().enumerate().map(offer).collect();
    let peer = gpus.iter().rposition(|&gpu| Some(gpu) == wishes.peer).map(|place| offers.remove(place));
    Ok((offers, peer))
}
