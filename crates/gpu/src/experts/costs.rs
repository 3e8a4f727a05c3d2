//! Measures what a missed expert costs on this machine.

use std::ops::Range;
use std::time::Instant;

use esker_device::{Cores, Result};
use esker_model::Layer;
use esker_plan::pool::LayerExperts;
use esker_plan::share::MissCosts;

use super::Store;
use super::mailbox::{MOST_ROWS, Mailbox};
use crate::link::Link;

/// A flag's way to the host and back, with the rows that follow it. On an H200 with PCIe 5, posting
/// adds 2 µs to `choose`, the flag's trip takes about as long, and `combine` takes 1 µs more.
const HANDSHAKE_SECONDS: f64 = 5e-6;

/// For an expert, as it has in a decode step with drafts and in a span, whose kernels differ.
const BUSY_USES: [u32; 2] = [9, MOST_ROWS as u32];

/// Times the largest layer's experts, and scales the result to each layer: in decode steps, and in spans. `spare` is room
/// for one or more on the card.
#[allow(clippy::too_many_arguments)]
pub fn measure(
    layers: &[Layer],
    shapes: &[LayerExperts],
    store: &Store,
    mailbox: &mut Mailbox,
    link: &mut Link,
    cores: &dyn Cores,
    spare: Range<u64>,
    link_fraction: Option<f64>,
) -> Result<[Vec<MissCosts>; 2]> {
    let bytes = shapes.iter().map(|shape| shape.bytes_each).max().unwrap_or(0);
    // A new expert each time, as a miss is never in the processor's cache.
    let alike = shapes.iter().enumerate().filter(|(_, shape)| shape.bytes_each == bytes);
    let places = |layer| store.holders(layer).len() as u32;
    let holder = |layer: usize, place: u32| store.holders(layer)[(place % places(layer)) as usize];
    let mut fresh = alike.flat_map(|(layer, _)| (0..places(layer)).map(move |place| (layer, place))).cycle();
    let mut median = |work: &mut dyn FnMut(usize, u32) -> Result<()>, stride: usize| -> Result<f64> {
        let mut seconds = [0.0; 7];
        for (time, (layer, place)) in seconds.iter_mut().zip(fresh.by_ref().step_by(stride)) {
            let start = Instant::now();
            work(layer, place)?;
            *time = start.elapsed().as_secs_f64();
        }
        fresh.nth(stride);
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[seconds.len() / 2])
    };
    let mut run = |experts: u32, uses: u32| {
        let mut work = |layer: usize, first: u32| {
            mailbox.clear();
            for place in 0..experts * uses {
                mailbox.add(store.offset(layer, holder(layer, first + place / uses)), place % uses);
            }
            mailbox.run(layers, layer, store, cores);
            Ok(())
        };
        median(&mut work, experts as usize)
    };
    let (one, five, busy) = (run(1, 1)?, run(5, 1)?, [run(5, BUSY_USES[0])?, run(5, BUSY_USES[1])?]);
    let (pinned, unread) = (link.measure(spare.clone(), bytes)?, Vec::from_iter(fresh.take(128)));
    let read = |number: usize, offset, out: &mut [u8]| {
        let (layer, place) = unread[number % unread.len()];
        store.read(layer, holder(layer, place), offset, out)
    };
    let staging = link.measure_staging(cores, (spare.start, bytes), pinned, read)?;

    let first_use = ((five - one) / 4.0).clamp(five / 10.0, five / 5.0);
    let costs = |shape: &LayerExperts, kind: usize| {
        let size = shape.bytes_each as f64 / bytes as f64;
        MissCosts {
            link: size * pinned,
            link_read: size * pinned,
            core_start: HANDSHAKE_SECONDS + (one - first_use).max(0.0),
            core_first_use: size * first_use,
            core_further_use: size * (busy[kind] - five).max(0.0) / f64::from(5 * (BUSY_USES[kind] - 1)),
            staging: size * staging,
            link_fraction,
        }
    };
    Ok([0, 1].map(|kind| shapes.iter().map(|shape| costs(shape, kind)).collect()))
}
