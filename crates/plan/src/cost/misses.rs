//! What the experts that are not on the card cost, when the link and the cores share them as the engine does.

use super::{CardRates, HostRates, PeerRates};
use crate::guesses::{USUAL_CHANCE, crowded};
use crate::shape::Work;
use crate::share::{MOST_USED, MissCosts};

/// A flag's way to the host and back, and the cores' start and end, less what they gain by preparing guessed experts.
/// Fitted to 8 Xeon threads.
pub(super) const CORE_START_SECONDS: f64 = 15e-6;

/// The host's calls that start a peer, which hold the cores up too, and the latency of its two copies. Not measured.
const PEER_CALL_SECONDS: f64 = 15e-6;
const PEER_COPY_SECONDS: f64 = 15e-6;

/// Against the probe's times: a further use in a span, and decoding a code book there, whose weights are also turned
/// into tiles. Fitted to reads behind a slow link.
const FURTHER_USE_IN_PROMPT: f64 = 0.73;
const LOOKUP_IN_PROMPT: f64 = 1.2;

/// The link's time for a row on the cores, against that of its sum alone. Its rounded input crosses too.
const ROW_TRAFFIC: f64 = 1.5;

/// In a span the link and the cores use RAM at once. A trip there then takes longer than it did in the probe, by this
/// share of its time at the RAM's whole bandwidth.
const QUEUEING: f64 = 0.15;

/// Of a prompt's misses, for the load that their uses put on RAM. The true share would make faster cores look worse.
const USUAL_CORE_SHARE: f64 = 0.34;

/// For the host to share a layer's misses out and to queue its work, while the link or the cores wait. Fitted to short reads.
const SHARING_SECONDS: f64 = 180e-6;

/// What the cores' [late part](crate::parts) gains, as a share of the card's time for a layer without its experts.
const LATE_SHARE: f64 = 0.09;

/// The share of a guessed expert's copy that the card waits for all the same. Fitted to reads of 8,192 tokens.
const UNHIDDEN_SHARE: f64 = 0.12;

/// Pinned experts cross while others are staged. Both draw on the same RAM, which leaves this share of the gain.
const STAGING_OVERLAP: f64 = 0.25;

/// What guessing adds to a layer, and the part of a copy's time for which the link idles because only whole experts are
/// copied. Fitted to both stand-ins.
const GUESS_SECONDS: f64 = 2.5e-6;
const IDLE_COPY: f64 = 0.4;

/// The `odds` of `hit_rate`: while decoding, when the cache follows the conversation, and in a prompt, when it knows
/// only the long run. Fitted to the stand-ins.
const DECODE_ODDS: f64 = 9.1;
const PROMPT_ODDS: f64 = 3.9;

/// On a link of so many bytes a second, the cache gets half of what following the conversation can gain.
const HALF_GAIN_LINK: f64 = 37e9;
/// The share of that gain which is left where each admission must be staged.
const UNPINNED_GAIN: f64 = 0.66;
/// For each unpinned miss: the admissions that the cores stage while the card waits.
const STAGED_ADMISSIONS: f64 = 0.25;

/// The experts that the link brings most are pinned first, so its traffic is unpinned less often than they are: by this power.
const PINNING_POWER: f64 = 1.9;
/// A span of so many rows gains half as much by that choice, since it uses fewer of the pinned experts.
const HALF_PINNING_ROWS: f64 = 240.0;

/// The share of the misses that is not pinned, given a profile from an earlier run and so much of what that can gain.
fn unpinned_misses(host: &HostRates, gain: f64) -> f64 {
    (1.0 - host.pinned).powf(1.0 + (PINNING_POWER - 1.0) * gain)
}

/// A cached expert is used `odds` times as often as another if nearly all are cached. A smaller cache holds hotter ones.
fn hit_rate(cached: f64, odds: f64) -> f64 {
    let hits = odds * (cached * cached.sqrt()).sqrt();
    hits / (hits + 1.0 - cached)
}

/// Each number of successes in so many trials, with its chance.
fn binomial(trials: usize, chance: f64) -> impl Iterator<Item = (usize, f64)> {
    (0..=trials).scan(1.0, move |ways, count| {
        let own = *ways * (1.0 - chance).powi((trials - count) as i32);
        *ways *= chance * (trials - count) as f64 / (count + 1) as f64;
        Some((count, own))
    })
}

/// One layer's seconds in a decode step for experts that neither the card nor RAM holds. RAM keeps the hottest of those
/// that the card lacks.
pub fn token_disk_seconds(cached: f64, uses: f64, expert_bytes: f64, host: &HostRates) -> f64 {
    uses * (1.0 - hit_rate((cached + host.in_ram).min(1.0), DECODE_ODDS)) * expert_bytes / host.disk
}

/// The costs of the mean expert of `work`. Decoding a code book takes `lookup_cost` times as long as in the probe.
fn miss_costs(work: &Work, link: f64, lookup_cost: f64, host: &HostRates) -> MissCosts {
    let experts = work.experts.max(1.0);
    let bytes = work.expert_bytes / experts;
    MissCosts {
        link: bytes / link,
        link_read: bytes / link,
        core_start: CORE_START_SECONDS,
        core_first_use: host.first_use(bytes, lookup_cost * work.lookup_weights / experts),
        core_further_use: work.expert_weights / experts / host.products,
        staging: host.copy(bytes),
        link_fraction: host.link_fraction,
    }
}

/// One layer's misses in a decode step.
#[derive(Clone, Copy, Debug)]
pub struct DecodeMisses {
    used: usize,
    odds: f64,
    /// By number of misses: the seconds for each byte of an expert, and how many of them cross the link.
    seconds_per_byte: [f64; MOST_USED + 1],
    over_link: [f64; MOST_USED + 1],
    guessing: Option<Guessing>,
}

/// Where steps copy experts ahead.
#[derive(Clone, Copy, Debug)]
struct Guessing {
    link: f64,
    ram: f64,
    /// The share of the misses that can be copied, which a peer's cannot.
    copyable: f64,
}

impl DecodeMisses {
    /// `work` is the whole model's.
    pub fn new(work: &Work, used: usize, card: &CardRates, host: &HostRates) -> Self {
        let (costs, bytes) =
            (miss_costs(work, card.link_read, 1.0, host), (work.expert_bytes / work.experts.max(1.0)).max(1.0));
        let pinned = 1.0 - unpinned_misses(host, 1.0);
        let copyable = pinned * (1.0 - host.peer.map_or(0.0, |peer| peer.share));
        let is_free = costs.may_copy_ahead() && host.in_ram >= 1.0;
        let guessing = (card.guesses && is_free).then_some(Guessing { link: card.link, ram: host.ram, copyable });
        let turns = if guessing.is_some() { crowded(costs, USUAL_CHANCE) } else { costs };
        let shares: [usize; MOST_USED + 1] = std::array::from_fn(|misses| turns.decode_link_share(misses));
        let seconds_per_byte = std::array::from_fn(|misses| {
            // Only pinned experts can cross the link, and both ways draw on the same RAM.
            let [shared, on_cores] = [shares[misses], 0].map(|over_link| turns.decode_seconds(misses, over_link));
            let misses = misses as f64;
            let waiting = ((pinned * shared + (1.0 - pinned) * on_cores) / bytes).max(misses / host.ram);
            waiting + STAGED_ADMISSIONS * (1.0 - pinned) * misses / host.staging
        });
        let following = (UNPINNED_GAIN + (1.0 - UNPINNED_GAIN) * pinned) * card.link / (card.link + HALF_GAIN_LINK);
        let odds = PROMPT_ODDS + following * (DECODE_ODDS - PROMPT_ODDS);
        let over_link = shares.map(|it| pinned * it as f64);
        let alone = Self { odds, used: used.min(MOST_USED), seconds_per_byte, over_link, guessing };
        host.peer.map_or(alone, |peer| alone.with_peer(&peer, bytes, work.expert_weights / work.experts.max(1.0)))
    }

    /// The peer runs the misses that it holds, while the link and the cores share the others.
    fn with_peer(self, &PeerRates { card, share, row_bytes }: &PeerRates, bytes: f64, weights: f64) -> Self {
        let start = CORE_START_SECONDS + PEER_COPY_SECONDS + 2.0 * card.kernel_seconds + row_bytes / card.link;
        let each = (bytes / card.stream).max(weights / card.decode_products) + row_bytes / card.link;
        let mean = |misses: usize, of: &dyn Fn(usize, usize) -> f64| {
            binomial(misses, share).map(|(on_peer, chance)| chance * of(on_peer, misses - on_peer)).sum()
        };
        let seconds_per_byte = |on_peer: usize, others: usize| match on_peer {
            0 => self.seconds_per_byte[others],
            _ => PEER_CALL_SECONDS / bytes + self.seconds_per_byte[others].max((start + on_peer as f64 * each) / bytes),
        };
        Self {
            seconds_per_byte: std::array::from_fn(|misses| mean(misses, &seconds_per_byte)),
            over_link: std::array::from_fn(|misses| mean(misses, &|_, others| self.over_link[others])),
            ..self
        }
    }

    /// The hit rate, the mean seconds that a layer waits, and the link's share. The layer takes `busy` seconds besides.
    /// The `anchored` part of the `cached` share counts as picked by chance, which it is at a model's first start.
    pub fn expect(&self, [cached, anchored]: [f64; 2], expert_bytes: f64, busy: f64) -> [f64; 3] {
        let hits = anchored + (1.0 - anchored) * hit_rate(((cached - anchored) / (1.0 - anchored)).max(0.0), self.odds);
        let misses = (1.0 - hits) * self.used as f64;
        if misses <= 0.0 {
            return [hits, 0.0, 0.0];
        }
        let [wait, over_link] = self.unforeseen(1.0 - hits, expert_bytes);
        let Some(Guessing { link, ram, copyable }) = self.guessing else { return [hits, wait, over_link / misses] };

        // With a share x of the guesses copied, the wait falls by x `gain`, and the link works for x `copies`.
        let foreseen = USUAL_CHANCE * copyable;
        let [least_wait, least_over_link] = self.unforeseen((1.0 - hits) * (1.0 - foreseen), expert_bytes);
        let (gain, copy) = (wait - least_wait, expert_bytes / link);
        let free = (busy + wait - IDLE_COPY * copy).max(0.0);
        // Layers differ, so some leave the link idle before all have their copies.
        let x = (1.0 + ((copyable * misses * copy + gain) / free.max(f64::MIN_POSITIVE)).powi(3)).cbrt().recip();
        let wait =
            (wait - x * gain).max(misses * expert_bytes / ram - busy) + GUESS_SECONDS * (copyable * misses).min(1.0);
        [hits, wait, x * foreseen + (over_link + x * (least_over_link - over_link)) / misses]
    }

    /// The mean wait for misses that the routing reveals, and the mean number of them that cross the link.
    fn unforeseen(&self, miss_rate: f64, expert_bytes: f64) -> [f64; 2] {
        binomial(self.used, miss_rate).fold([0.0; 2], |[wait, over_link], (misses, chance)| {
            [wait + chance * self.seconds_per_byte[misses] * expert_bytes, over_link + chance * self.over_link[misses]]
        })
    }
}

/// One layer of a span.
pub struct PromptMisses {
    /// The experts that only RAM holds, the share of them that is used, and the mean of those ones' further uses.
    missing: f64,
    used: f64,
    further_uses: f64,
    costs: MissCosts,
    unpinned: f64,
    ram_seconds: f64,
    /// What a use on the cores adds to the link's time, since its row comes back.
    return_seconds: f64,
    /// For the used experts that only the disk holds. The card waits for all of them.
    pub disk_seconds: f64,
}

impl PromptMisses {
    pub fn new(work: &Work, rows: f64, used: f64, cached: f64, link: f64, host: &HostRates) -> Self {
        let missing = (1.0 - cached) * work.experts / work.expert_layers;
        let uses_each = rows * used * (1.0 - hit_rate(cached, PROMPT_ODDS)) / missing;
        let used = used_share(uses_each, rows);
        let further_uses = uses_each / used - 1.0;
        let on_disk = (missing - host.in_ram * work.experts / work.expert_layers).max(0.0);
        // The input and the output of a use on the cores are both written to RAM and read there.
        let use_bytes = 2.0 * work.use_bytes / work.expert_layers;
        let core_uses = USUAL_CORE_SHARE * (1.0 + USUAL_CORE_SHARE * further_uses);
        // The share of those uses whose row no other has.
        let each_row = (core_uses * missing / rows).max(f64::EPSILON);
        let own_rows = -(-each_row).exp_m1() / each_row;
        let mut costs = miss_costs(work, link.min(host.ram), LOOKUP_IN_PROMPT, host);
        let queueing = QUEUEING * work.expert_bytes / work.experts / host.ram;
        costs.link += queueing;
        costs.core_first_use += queueing;
        // A staged expert is read, written and read again.
        costs.staging += 3.0 * queueing;
        Self {
            missing: missing - on_disk,
            disk_seconds: on_disk * used * work.expert_bytes / work.experts / host.disk.min(link),
            used,
            further_uses,
            costs,
            unpinned: unpinned_misses(host, rows / (rows + HALF_PINNING_ROWS)),
            return_seconds: ROW_TRAFFIC * own_rows * work.use_bytes / 2.0 / work.expert_layers / link,
            ram_seconds: (work.expert_bytes / work.experts + core_uses * use_bytes) / host.ram,
        }
    }

    /// The seconds that the card waits once the routing is known, and the seconds for which the cores or RAM are busy.
    /// `busy` is the card's own time for the layer, in which the link brings the likeliest experts. The cores go
    /// on for `overlap` of that, and as far as experts are pinned for part of the rest.
    pub fn expect(&self, busy: f64, overlap: f64) -> [f64; 2] {
        let (MissCosts { staging, link_fraction, .. }, each) = (self.costs, self.crossing_seconds(self.unpinned));
        let guesses = if self.costs.may_copy_ahead() { (busy / each).min(self.missing) } else { 0.0 };
        // The guesses are the most used.
        let left = (self.missing * self.used - guesses).max(0.0);
        let [mut wait, mut cores] =
            self.share(left, self.unpinned, overlap + LATE_SHARE * (busy - overlap) * (1.0 - self.unpinned));
        if link_fraction.is_none() && self.unpinned > 0.0 {
            // Or the cores run the unpinned ones, whatever their uses, and the link has only the others.
            let unpinned = left * self.unpinned * self.core_seconds(left).iter().sum::<f64>();
            let [other_wait, other_cores] = self.share(left, 0.0, 0.0).map(|seconds| seconds.max(unpinned));
            (wait, cores) = (wait.min(other_wait), cores.min(other_cores));
        }
        let host = (cores + guesses * self.unpinned * staging).max((left + guesses) * self.ram_seconds);
        [wait + UNHIDDEN_SHARE * guesses * each + SHARING_SECONDS, host]
    }

    /// For the mean expert, if this share must be staged.
    fn crossing_seconds(&self, unpinned: f64) -> f64 {
        let MissCosts { link, staging, .. } = self.costs;
        let (in_turn, at_once) = (link + unpinned * (staging - link).max(0.0), link.max(unpinned * staging));
        in_turn - STAGING_OVERLAP * (in_turn - at_once)
    }

    /// Of the least used experts, so many of which are `left`: their mean's further uses. Most have none.
    fn further_uses(&self, left: f64) -> f64 {
        self.further_uses * (left / (self.missing * self.used).max(f64::EPSILON)).powi(2)
    }

    /// For the cores to run that mean: its first use, and all its further ones.
    fn core_seconds(&self, left: f64) -> [f64; 2] {
        // They wait for their rounded rows to come and for the last sums to go, about as long as all sums take.
        let sending = self.return_seconds;
        [
            self.costs.core_first_use + sending,
            self.further_uses(left) * (FURTHER_USE_IN_PROMPT * self.costs.core_further_use + sending),
        ]
    }

    /// The wait for so many experts that are `left`, of which this share must be staged, and the cores' time.
    fn share(&self, left: f64, unpinned: f64, overlap: f64) -> [f64; 2] {
        let ([first, further], staging) = (self.core_seconds(left), unpinned * self.costs.staging);
        let link = self.crossing_seconds(unpinned);
        // The cores take the least used share x of those, which has x + further_uses x² uses for each expert left.
        let (spared, returned) = (link - self.return_seconds, self.further_uses(left) * self.return_seconds);
        let root = |a: f64, b: f64, c: f64| 2.0 * c / (b + (b * b + 4.0 * a * c).max(0.0).sqrt());
        let lead = link - staging + overlap / left.max(f64::EPSILON);
        let balanced = if lead > 0.0 { root(further - returned, first + spared - staging, lead) } else { 0.0 };
        // Beyond this share an expert's sums take the link longer than its weights.
        let useful = spared / (2.0 * returned);
        let lightest = (staging - first) / (2.0 * further);
        let best = balanced.max(lightest).min(useful).max(0.0);
        let x = self.costs.link_fraction.map_or(best, |fraction| 1.0 - fraction).min(1.0);
        let cores = left * (x * first + x * x * further + (1.0 - x) * staging);
        let over_link = left * (link - x * spared + x * x * returned);
        [(cores.max(left * self.ram_seconds) - overlap).max(over_link), cores]
    }
}

/// Of experts with a mean of `uses_each` uses by `rows` rows: the share that is used at all. Popularity is uneven, so
/// uses are taken to be geometric, and neighbouring rows share experts, so they come in clumps. The clumps are fitted to
/// the stand-ins' reads of 128 tokens.
pub fn used_share(uses_each: f64, rows: f64) -> f64 {
    uses_each / (uses_each + 1.0 + 190.0 / (128.0 + rows))
}
