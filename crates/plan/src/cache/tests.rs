use std::collections::BTreeSet;

use super::*;

type Cache = BTreeSet<(usize, u32)>;

fn swaps_for(popularity: &mut Popularity, cache: &Cache, free_slots: &[usize], budget: usize, cost: f32) -> Vec<Swap> {
    priced_swaps(popularity, cache, free_slots, budget, &vec![cost; free_slots.len()])
}

fn priced_swaps(
    popularity: &mut Popularity,
    cache: &Cache,
    free_slots: &[usize],
    budget: usize,
    costs: &[f32],
) -> Vec<Swap> {
    let expert_bytes = &vec![10; free_slots.len()];
    let room = Room { free_slots, expert_bytes, budget_bytes: budget.saturating_mul(10), admission_costs: costs };
    let mut swaps = Vec::new();
    popularity.best_swaps(|layer, expert| cache.contains(&(layer, expert)), &room, &mut swaps);
    swaps
}

fn repeat(popularity: &mut Popularity, layer: usize, experts: &[u32], tokens: usize) {
    (0..tokens).for_each(|_| popularity.observe_token(layer, experts));
}

#[test]
fn chance_follows_the_frequency_through_many_rescalings() {
    let mut popularity = Popularity::new(&[4]);
    for token in 0..200_000 {
        popularity.observe_token(0, &[0, 1 + token % 2]);
    }
    assert!((popularity.chance(0, 0) - 1.0).abs() < 1e-3);
    assert!((popularity.chance(0, 1) + popularity.chance(0, 2) - 1.0).abs() < 1e-3);
    assert!(popularity.chance(0, 2) > popularity.chance(0, 1), "the later use counts more");
    assert_eq!(popularity.chance(0, 3), 0.0);
}

#[test]
fn the_best_swaps_come_first_and_stop_at_the_budget() {
    let observed = || {
        let mut popularity = Popularity::new(&[8, 0, 8]);
        for token in 0..400 {
            popularity.observe_token(0, if token % 2 == 0 { &[1, 4] } else { &[1, 5] });
            popularity.observe_token(2, if token % 4 == 0 { &[0, 7] } else { &[0, 6] });
        }
        popularity
    };
    let cache = Cache::from([(0, 2), (0, 4), (2, 0), (2, 3)]);
    let all = [Swap { layer: 0, admit: 1, evict: Some(2) }, Swap { layer: 2, admit: 6, evict: Some(3) }];
    assert_eq!(swaps_for(&mut observed(), &cache, &[0; 3], 9, 2.0), all);
    assert_eq!(swaps_for(&mut observed(), &cache, &[0; 3], 1, 2.0), all[..1]);
    assert_eq!(swaps_for(&mut observed(), &cache, &[0; 3], 9, 1e6), []);
    assert_eq!(priced_swaps(&mut observed(), &cache, &[0; 3], 9, &[1e6, 1e6, 2.0]), all[1..]);
}

#[test]
fn free_slots_are_filled_even_with_nothing_known() {
    let swaps = swaps_for(&mut Popularity::new(&[4, 4]), &Cache::from([(0, 0)]), &[3, 1], usize::MAX, 5.0);
    let filled: Vec<_> = swaps.iter().map(|swap| (swap.layer, swap.admit, swap.evict)).collect();
    assert_eq!(filled, [(0, 1, None), (0, 2, None), (0, 3, None), (1, 0, None)]);
}

#[test]
fn a_long_read_prepares_for_its_end_and_spares_the_favourites() {
    let mut popularity = Popularity::new(&[8]);
    repeat(&mut popularity, 0, &[0], 2000);
    popularity.observe_prompt(0, &[0, 3000, 3000, 3000, 3000, 3000, 3000, 32], 18_032, &[7; LAST_ROWS]);
    let swaps = swaps_for(&mut popularity, &Cache::from([(0, 0), (0, 1)]), &[0], 9, 0.5);
    assert_eq!(swaps, [Swap { layer: 0, admit: 7, evict: Some(1) }]);
    assert!(((0..8).map(|expert| popularity.chance(0, expert)).sum::<f32>() - 1.0).abs() < 0.01);
}

#[test]
fn swaps_stay_valid_when_the_caller_skips_some_and_evicts_by_itself() {
    let (layers, experts, slots) = (12, 300, 20);
    let mut popularity = Popularity::new(&vec![experts as usize; layers]);
    let (mut cache, mut state, mut evictions) = (Cache::new(), 1u64, 0);
    let mut random = |below: u32| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as u32 % below
    };
    for step in 0..600 {
        for layer in 0..layers {
            let first = step / 8 + random(30);
            popularity.observe_token(layer, &[first, first + 40, first + 80]);
        }
        cache.retain(|_| random(500) != 0);
        let mut free: Vec<_> = (0..layers).map(|l| slots - cache.range((l, 0)..(l + 1, 0)).count()).collect();
        let (before, budget) = (cache.clone(), random(40) as usize);
        let swaps = swaps_for(&mut popularity, &cache, &free, budget, 0.1);
        assert!(swaps.len() <= budget);
        for Swap { layer, admit, evict } in swaps.into_iter().filter(|_| random(10) != 0) {
            assert!(!before.contains(&(layer, admit)) && cache.insert((layer, admit)));
            if let Some(evict) = evict {
                assert!(before.contains(&(layer, evict)) && cache.remove(&(layer, evict)));
                assert!(popularity.worth(layer, admit) > popularity.worth(layer, evict) + 0.099);
                evictions += 1;
            } else {
                free[layer] = free[layer].checked_sub(1).expect("a free slot");
            }
        }
    }
    assert!(evictions > 500, "{evictions}");
}

#[test]
fn a_saved_profile_fills_the_next_cache() {
    let mut popularity = Popularity::new(&[0, 6]);
    repeat(&mut popularity, 1, &[5, 2], 300);
    repeat(&mut popularity, 1, &[5, 3], 20);
    let mut restored = Popularity::from_bytes(&[0, 6], &popularity.to_bytes()).unwrap();
    let swaps = swaps_for(&mut restored, &Cache::new(), &[0, 3], 9, 1.0);
    assert_eq!(swaps.iter().map(|swap| swap.admit).collect::<Vec<_>>(), [5, 2, 3]);
}

#[test]
fn a_profile_that_is_damaged_or_foreign_is_refused() {
    let bytes = Popularity::new(&[2, 3]).to_bytes();
    let error = |shape: &[usize], bytes: &[u8]| Popularity::from_bytes(shape, bytes).err();
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 2;
        assert!(error(&[2, 3], &flipped).is_some() && error(&[2, 3], &bytes[..at]).is_some(), "byte {at}");
    }
    assert_eq!(error(&[2, 3], &[b"ESKP", &[9, 0, 0, 0], &bytes[8..]].concat()), Some(ProfileError::Version(9)));
    for shape in [&[3, 2][..], &[2], &[2, 3, 1]] {
        assert_eq!(error(shape, &bytes), Some(ProfileError::OtherShape));
    }
}

#[test]
fn a_miss_may_replace_a_cold_expert_but_not_a_steady_one() {
    let mut popularity = Popularity::new(&[8]);
    (0..300).for_each(|token| popularity.observe_token(0, &[token % 2]));
    popularity.observe_token(0, &[5]);
    assert_eq!(swaps_for(&mut popularity, &Cache::from([(0, 0), (0, 1), (0, 2)]), &[0], 0, 1.0), []);
    assert_eq!(popularity.coldest(0).collect::<Vec<_>>(), [2]);
}

#[test]
fn victims_that_are_used_or_gone_are_struck_and_their_list_never_runs_low() {
    let mut popularity = Popularity::new(&[64; 99]);
    let mut cache = Cache::from_iter((0..64).map(|expert| (98, expert)));
    for step in 0..16 {
        popularity.observe_token(98, &[2 * step]);
        cache.remove(&(98, 2 * step + 1));
        swaps_for(&mut popularity, &cache, &[0; 99], 0, 1.0);
        assert!(popularity.coldest(98).take(16).eq((2 * step + 2..).take(16)), "step {step}");
    }
}
