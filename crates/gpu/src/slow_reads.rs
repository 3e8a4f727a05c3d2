//! On a link with `Ballast`: slows the kernels that read experts or rows straight from RAM. See `ballast.cu`.

use bytemuck::{Pod, Zeroable};
use esker_device::Result;

use crate::catalog::{Catalog, KernelId, Queue, Start};
use crate::compiler::KernelSpec;
use crate::driver::{Ballast, Stream};

/// Enough to keep the fastest link full.
const MOST_BLOCKS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BallastParameters {
    jobs: u64,
    ballast: u64,
    words_each: u64,
    ballast_words: u32,
    places: u32,
}

/// For one layer.
#[derive(Clone, Copy)]
pub struct SlowReads {
    kernel: KernelId,
    parameters: BallastParameters,
}

fn words_after(ballast: &Ballast, bytes: usize) -> u64 {
    (ballast.bytes_after(bytes) / size_of::<u64>()) as u64
}

impl SlowReads {
    pub fn kernel(catalog: &mut Catalog) -> KernelId {
        catalog.kernel(KernelSpec::new("ballast.cu", "read_ballast"), 0)
    }

    pub fn new(kernel: KernelId, ballast: &Ballast, expert_bytes: usize) -> Self {
        let parameters = BallastParameters {
            ballast: ballast.address(),
            words_each: words_after(ballast, expert_bytes),
            ballast_words: (Ballast::BYTES / size_of::<u64>()) as u32,
            ..Zeroable::zeroed()
        };
        Self { kernel, parameters }
    }

    /// Follows the products that have worked through the list at `jobs`.
    pub fn follow(&self, queue: &Queue, jobs: u64, places: usize) -> Result<()> {
        self.launch(queue, &queue.stream, BallastParameters { jobs, places: places as u32, ..self.parameters })
    }

    /// Follows a kernel that has read so many bytes.
    pub fn follow_bytes(&self, queue: &Queue, stream: &Stream, bytes: usize) -> Result<()> {
        let words_each = queue.stream.context().ballast().map_or(0, |ballast| words_after(ballast, bytes));
        self.launch(queue, stream, BallastParameters { words_each, ..self.parameters })
    }

    fn launch(&self, queue: &Queue, stream: &Stream, parameters: BallastParameters) -> Result<()> {
        let blocks = MOST_BLOCKS.min(queue.stream.context().sms() as usize);
        queue.launch_in(stream, self.kernel, [blocks, 1], 256, Start::Early, &parameters)
    }
}

#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests {
    use esker_fake_driver::{Call, FakeCard, FakeRig};

    use super::*;
    use crate::catalog::Hardware;
    use crate::driver::DeviceBuffer;
    use crate::stand_in;

    #[test]
    fn copies_and_reads_are_followed_by_ballast_in_proportion() {
        let rig = FakeRig::new(&[FakeCard::new(86)]);
        let (context, compiler) = stand_in::open(&rig);
        let context = context.slowed(3.5).unwrap();
        let (stream, buffer) = (Stream::new(&context).unwrap(), DeviceBuffer::new(&context, Ballast::BYTES).unwrap());
        let (copies, mut bytes) = (rig.calls(Call::Copy), vec![0u8; Ballast::BYTES]);
        stream.upload(buffer.address(), &bytes).and_then(|()| stream.download(&mut bytes, buffer.address())).unwrap();
        assert_eq!(rig.calls(Call::Copy) - copies, 2 * 4);

        let mut catalog = Catalog::new(Hardware { arch: context.card().arch, sms: 2 });
        let (kernel, ballast) = (SlowReads::kernel(&mut catalog), context.ballast().unwrap());
        let kernels = compiler.build(&context, &catalog.specs(), |_, _| {}).unwrap();
        let queue = catalog.into_queue(stream, &kernels, 0).unwrap();
        // Two experts in RAM, one on the card, and an empty place.
        let jobs = [[1u64, 1], [1, 0], [2, 1], [0, 1]].map(|[count, is_in_ram]| [0, count, 0, is_in_ram << 32]);
        queue.stream.upload(buffer.address(), &jobs).unwrap();
        // The kernel copies any word that is not zero to the first.
        let is_read = |word: u64| {
            let ([first, marked], mut seen) = ([0, word].map(|word| ballast.address() + 8 * word), [0u64]);
            queue.stream.memset(first, 0, Ballast::BYTES).and_then(|()| queue.stream.memset(marked, 1, 1)).unwrap();
            SlowReads::new(kernel, ballast, 800).follow(&queue, buffer.address(), jobs.len()).unwrap();
            let copy = queue.stream.copy(buffer.address() + 1024, first, 8);
            copy.and_then(|()| queue.stream.download(&mut seen, buffer.address() + 1024)).unwrap();
            seen == [1]
        };
        assert_eq!([499, 500].map(is_read), [true, false]);
    }
}
