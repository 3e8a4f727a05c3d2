//! Sharing the keys that sparse attention has chosen from pages in RAM between the link and the cores.

use crate::share::{MissCosts, Slowness};

/// Seconds that one token's K and V cost a row in one layer.
#[derive(Clone, Copy, Debug)]
pub struct KeyCosts {
    pub link: f64,
    /// Once a row, to hand any work to the cores and take it back.
    pub core_start: f64,
    pub core_each: f64,
    /// The link's share, if the user has fixed it.
    pub link_fraction: Option<f64>,
}

/// The link brings the first `link_keys` while the cores start, and those take a share of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KeyShare {
    pub link_keys: f64,
    pub cores: f64,
}

impl KeyShare {
    pub fn core_keys(self, keys: f64) -> f64 {
        self.cores * (keys - self.link_keys).max(0.0)
    }
}

impl KeyCosts {
    /// Byte for byte those of an expert, of which a key has this `size`.
    pub fn like(expert: MissCosts, size: f64) -> Self {
        let MissCosts { link_read, core_start, core_first_use, link_fraction, .. } = expert;
        Self { link: size * link_read, core_start, core_each: size * core_first_use, link_fraction }
    }

    pub fn with(self, Slowness { factor, .. }: Slowness) -> Self {
        Self { core_start: factor * self.core_start, core_each: factor * self.core_each, ..self }
    }

    /// Where the card finds all but this share of its keys in its block cache.
    pub fn missing(self, share: f64) -> Self {
        Self { link: share * self.link, ..self }
    }

    /// Where the link cannot work beside the cores, one of them takes all keys, by the same rule as in `share`.
    pub fn in_turn(self) -> Self {
        let for_link = if self.link - self.core_each > self.core_each { 0.0 } else { 1.0 };
        Self { link_fraction: self.link_fraction.or(Some(for_link)), ..self }
    }

    pub fn core_seconds(&self, keys: f64) -> f64 {
        if keys > 0.0 { self.core_start + keys * self.core_each } else { 0.0 }
    }

    /// For a row that will probably want so many keys: that with which both finish together.
    ///
    /// The cores would else prepare guessed experts, which can save as much time as it takes. So they get no share unless
    /// it shortens the wait by more than it keeps them busy.
    pub fn share(&self, keys: f64) -> KeyShare {
        if let Some(fraction) = self.link_fraction {
            return KeyShare { link_keys: 0.0, cores: 1.0 - fraction };
        }
        let even = KeyShare { link_keys: self.core_start / self.link, cores: self.link / (self.link + self.core_each) };
        if even.core_keys(keys) * self.link > self.core_seconds(even.core_keys(keys)) {
            even
        } else {
            KeyShare::default()
        }
    }

    /// That a row waits for so many keys.
    pub fn seconds(&self, keys: f64) -> f64 {
        let on_cores = self.share(keys).core_keys(keys);
        self.core_seconds(on_cores).max((keys - on_cores) * self.link)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: KeyCosts = KeyCosts { link: 3.0, core_start: 300.0, core_each: 1.0, link_fraction: None };

    #[test]
    fn few_keys_cross_the_link_and_of_many_the_cores_take_as_long_as_it_does() {
        let on_cores = [0.0, 300.0, 304.0, 2100.0].map(|keys| COSTS.share(keys).core_keys(keys));
        assert_eq!(on_cores, [0.0, 0.0, 153.0, 1500.0]);
        assert_eq!([COSTS.core_seconds(1500.0), COSTS.seconds(2100.0)], [600.0 * COSTS.link; 2]);
        assert_eq!(KeyCosts { link: 1.0, ..COSTS }.share(1e6), KeyShare::default());
        assert_eq!([0.3, 0.0].map(|share| COSTS.missing(share).share(1e6)), [KeyShare::default(); 2]);
    }

    #[test]
    fn in_turn_the_cores_take_all_keys_or_none() {
        assert_eq!(
            [3.0, 1.5].map(|link| KeyCosts { link, ..COSTS }.in_turn().share(900.0).core_keys(900.0)),
            [900.0, 0.0]
        );
    }

    #[test]
    fn a_fixed_fraction_overrides_the_costs() {
        let on_cores = |fraction| KeyCosts { link_fraction: Some(fraction), ..COSTS }.share(40.0).core_keys(40.0);
        assert_eq!([0.0, 0.25, 1.0].map(on_cores), [40.0, 30.0, 0.0]);
    }
}
