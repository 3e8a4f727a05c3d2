//! The host's mailbox and inbox, against a card that does what `choose`, `combine` and `send` do.

use std::ops::Range;

use loom::sync::atomic::fence;
use loom::thread::{spawn, yield_now};

use self::driver::{Context, read, word_at, write};
use self::esker_device::{Cores, Misses};
use self::inbox::Inbox;
use self::mailbox::Mailbox;
use crate::check;
use crate::modelled::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[allow(dead_code)]
mod mailbox {
    use super::{esker_device, esker_model};
    use crate::modelled as std;

    include!(concat!(env!("OUT_DIR"), "/mailbox.rs"));
}

mod inbox {
    use super::esker_device;
    use crate::modelled as std;

    include!(concat!(env!("OUT_DIR"), "/inbox.rs"));
}

/// Mapped memory. A word that the product takes as an atomic is one of loom's, and the rest is one cell for each buffer.
pub mod driver {
    use std::cell::RefCell;
    use std::collections::BTreeMap;
    use std::rc::Rc;

    use loom::cell::UnsafeCell;

    use super::esker_device::Result;
    use crate::modelled::sync::atomic::AtomicU32;

    pub struct Context;

    pub struct PinnedBuffer(Rc<Mapped>);

    struct Mapped {
        host: *mut f32,
        words: Vec<AtomicU32>,
        floats: UnsafeCell<Vec<f32>>,
    }

    thread_local! {
        /// By address. loom's threads share one real thread.
        static BUFFERS: RefCell<BTreeMap<u64, Rc<Mapped>>> = RefCell::default();
    }

    fn find(address: u64) -> (Rc<Mapped>, usize) {
        BUFFERS.with_borrow(|buffers| {
            let (start, mapped) = buffers.range(..=address).next_back().unwrap();
            (mapped.clone(), (address - start) as usize / 4)
        })
    }

    pub fn word_at<'a>(address: u64) -> &'a AtomicU32 {
        let (mapped, index) = find(address);
        // SAFETY: each model joins its card before it drops the buffers.
        unsafe { &*std::ptr::from_ref(&mapped.words[index]) }
    }

    pub fn read(address: u64) -> f32 {
        let (mapped, index) = find(address);
        PinnedBuffer::floats(&mapped)[index]
    }

    pub fn write(address: u64, value: f32) {
        let (mapped, index) = find(address);
        PinnedBuffer::floats_mut(&mapped)[index] = value;
    }

    impl PinnedBuffer {
        pub fn new(_: &Context, bytes: usize) -> Result<Self> {
            let (mut floats, words) = (vec![0.0; bytes / 4], (0..bytes / 4).map(|_| AtomicU32::new(0)).collect());
            let buffer = Self(Rc::new(Mapped { host: floats.as_mut_ptr(), words, floats: UnsafeCell::new(floats) }));
            BUFFERS.with_borrow_mut(|buffers| buffers.insert(buffer.address(), buffer.0.clone()));
            Ok(buffer)
        }

        pub fn host(&self) -> *mut u8 {
            self.0.host.cast()
        }

        pub fn address(&self) -> u64 {
            self.0.host.addr() as u64
        }

        pub fn as_slice(&self) -> &[f32] {
            Self::floats(&self.0)
        }

        pub fn as_mut_slice(&mut self) -> &mut [f32] {
            Self::floats_mut(&self.0)
        }

        fn floats(mapped: &Mapped) -> &[f32] {
            // SAFETY: loom fails the test if nothing orders this and a write.
            mapped.floats.with(|floats| unsafe { &*floats })
        }

        #[allow(clippy::mut_from_ref)]
        fn floats_mut(mapped: &Mapped) -> &mut [f32] {
            // SAFETY: as above, for any other access.
            mapped.floats.with_mut(|floats| unsafe { &mut *floats })
        }
    }

    impl Drop for PinnedBuffer {
        fn drop(&mut self) {
            BUFFERS.with_borrow_mut(|buffers| buffers.remove(&self.address()));
        }
    }
}

mod esker_device {
    pub type Result<T> = std::result::Result<T, ()>;

    pub struct ExpertJob {
        pub offset: usize,
        pub uses: super::Range<usize>,
    }

    pub const DECODE_ROWS: usize = 16;

    pub enum Rows<'a> {
        Floats(&'a [f32]),
    }

    pub struct Misses<'a> {
        pub layer: &'a f32,
        #[allow(dead_code)]
        pub weights: (),
        pub jobs: &'a [ExpertJob],
        pub inputs: &'a [u32],
        pub x: Rows<'a>,
    }

    pub trait Cores {
        fn run_experts(&self, misses: &Misses, out: &mut [f32]);

        fn run_experts_beside(&self, misses: &Misses, out: &mut [f32], _beside: &mut dyn FnMut()) {
            self.run_experts(misses, out);
        }
    }
}

mod esker_model {
    pub type Layer = f32;
}

/// What each adds to its experts' outputs.
const LAYERS: [f32; 2] = [100.0, 200.0];

fn experts_of(layer: &f32) -> Option<&f32> {
    Some(layer)
}

pub struct Store;

impl Store {
    fn offset(&self, _layer: usize, expert: u32) -> usize {
        expert as usize
    }

    fn weights(&self, _layer: usize) {}
}

/// An output is the sum of the layer's number, the expert's and the input.
impl Cores for Store {
    fn run_experts(&self, misses: &Misses, out: &mut [f32]) {
        let esker_device::Rows::Floats(x) = misses.x;
        for (job, place) in misses.jobs.iter().flat_map(|job| job.uses.clone().map(move |place| (job, place))) {
            out[place] = misses.layer + job.offset as f32 + x[misses.inputs[place] as usize];
        }
    }
}

/// Words of `Mailbox` in `experts.cu`.
const POSTED: u64 = 0;
const LAYER: u64 = 1;
const USES: u64 = 2;
const ANSWERED: u64 = 32;
const FIRST_EXPERT: u64 = 64;

/// `post_to_cores`. The expert and the input follow from the ticket.
fn post([mailbox, inputs, _]: [u64; 3], ticket: u32) {
    for (word, value) in [(FIRST_EXPERT, 10 * ticket), (LAYER, ticket % 2), (USES, 1)] {
        word_at(mailbox + 4 * word).store(value, Relaxed);
    }
    write(inputs, ticket as f32);
    fence(Release);
    word_at(mailbox + 4 * POSTED).store(ticket, Relaxed);
}

/// Runs a step of one layer for each ticket as `Gpu::finish` does, and checks the report of its last output.
fn step(mailbox: &mut Mailbox, inbox: &mut Inbox, tickets: Range<u32>) {
    let report = driver::PinnedBuffer::new(&Context, 4).unwrap();
    let (addresses, [_, finished, _], reported) = (mailbox.addresses(), inbox.addresses(), report.address());
    let (output, last) = (|ticket: u32| LAYERS[ticket as usize % 2] + 11.0 * ticket as f32, tickets.end - 1);
    inbox.open_step(0, 0);
    let card = spawn(move || {
        for ticket in tickets {
            post(addresses, ticket);
            while word_at(addresses[0] + 4 * ANSWERED).load(Relaxed) != ticket {
                yield_now();
            }
            fence(Acquire);
            assert_eq!(read(addresses[2]), output(ticket));
        }
        write(reported, read(addresses[2]));
        fence(Release);
        word_at(finished).store(1, Relaxed);
    });
    while !inbox.is_routed() {
        if !mailbox.serve(&LAYERS, &Store, &Store, |_| {}) {
            yield_now();
        }
    }
    assert_eq!(report.as_slice(), [output(last)]);
    card.join().unwrap();
}

fn host() -> (Mailbox, Inbox) {
    (Mailbox::new(&Context, 1).unwrap(), Inbox::new(&Context).unwrap())
}

#[test]
fn each_layer_gets_its_own_answer_and_the_host_the_steps_report() {
    check(2, || {
        let (mut mailbox, mut inbox) = host();
        step(&mut mailbox, &mut inbox, 1..3);
        assert_eq!(mailbox.served, 2);
    });
}

#[test]
fn a_post_that_a_void_step_left_is_not_taken_for_the_next_steps() {
    check(2, || {
        let (mut mailbox, mut inbox) = host();
        post(mailbox.addresses(), 1);
        mailbox.discard();
        step(&mut mailbox, &mut inbox, 2..3);
    });
}
