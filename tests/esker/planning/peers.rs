//! When a card holds only experts.

use esker_plan::Rig;

use super::hollow::stand_in;
use super::{plan, planning, rig};

/// An RTX 5070 in a slot of PCIe 3, too slow to bring its misses ahead, and a P100 on one lane.
fn unequal() -> Rig {
    let mut both = rig("5070");
    both.gpus[0].link_gbs = 12.0;
    both.gpus.push(esker_plan::rig::Gpu { link_gbs: 0.8, ..rig("3xp100").gpus.remove(0) });
    both
}

#[test]
fn a_slow_card_on_a_slow_link_holds_only_experts_and_a_like_one_holds_layers() {
    let model = stand_in("flash-next");
    let plan_with = |flags: &str| plan(&model, &unequal(), &format!("--context 32768 {flags}"));
    let chosen = plan_with("");
    let peer = chosen.peer.unwrap();
    assert_eq!((chosen.gpus(), peer.gpu), (vec![0], 1));
    assert!((15 << 30..=peer.memory.limit_bytes).contains(&peer.memory.bytes()), "{peer:?}");
    for flags in ["--gpus 0", "--gpus 0,1 --layer-split auto", "--gpus 1,0 --layer-split auto", "--peer-device 0"] {
        assert!(chosen.predicted.conversation_s < plan_with(flags).predicted.conversation_s, "{flags}");
    }
    assert_eq!(plan_with(&chosen.flags()).predicted.conversation_s, chosen.predicted.conversation_s);

    let alike = |flags| plan(&model, &rig("2x3090"), flags);
    assert!(alike("").peer.is_none() && alike("--peer-device 1").peer.is_some());
}

#[test]
fn a_peer_that_cannot_work_is_refused_with_the_numbers() {
    let model = stand_in("flash-next");
    for (flags, words) in [
        ("--peer-device 2", "there is no card 2; give --peer-device one of 0"),
        ("--peer-device 1 --vram-mib 12000,100", "card 1 offers 100 MiB, and a peer needs 372"),
        ("--peer-device 1 --ram-mib 20000", "18976 MiB are spare; raise --ram-mib, or leave --peer-device out"),
    ] {
        let refusal = planning(&model, &unequal(), flags).cheapest().unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}
