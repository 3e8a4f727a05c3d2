//! The cost model against measurements, so that a change cannot drift from them unseen. It was fitted to the first 70, and
//! to 15 from an unsteady machine that are not here because it misses some: docs/benchmarks.md has those errors.
//!
//! The first 33 rigs were probed with other kernels. Their `prompt_gmacs` is scaled by 2.57, the ratio of both probes on one
//! such machine.

use esker_plan::Rig;

use super::hollow::stand_in;
use super::plan;
use crate::fixture;

/// The middle of the replies of `bench/plans.py`.
const DEPTH: usize = 128;

#[test]
fn predictions_are_near_what_a_card_did() {
    let text = std::fs::read_to_string(fixture("rigs/h200-measured.json")).unwrap();
    let mut faults = Vec::new();
    for run in serde_json::from_str::<Vec<serde_json::Value>>(&text).unwrap() {
        let [model, flags] = ["standin", "flags"].map(|key| run[key].as_str().unwrap());
        let rig = Rig::from_json(&run["rig"].to_string()).unwrap();
        let forecast = plan(&stand_in(model), &rig, &format!("--context 32768 {flags}")).forecast;
        let title = format!("{model} {flags}, {} threads, {} GB/s", rig.cpu.cores, rig.gpus[0].link_gbs);
        for (key, measured) in run["measured"].as_object().unwrap() {
            let predicted = match key.split('_').collect::<Vec<_>>()[..] {
                ["read", tokens, "tps"] => {
                    tokens.parse().map(|it: usize| it as f64 / forecast.read_seconds(it, 0)).unwrap()
                }
                ["decode", "tps"] => forecast.decode_tps(DEPTH),
                _ => forecast.hit_rate(DEPTH),
            };
            let error = predicted / measured.as_f64().unwrap() - 1.0;
            println!("{title}: {key} {error:+.2}");
            faults.extend((error.abs() > 0.15).then(|| format!("{title}: {key} is {predicted}, not {measured}")));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
