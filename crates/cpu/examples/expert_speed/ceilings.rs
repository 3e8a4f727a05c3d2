//! Plain loops that read RAM, multiply and decode, and share no code with the kernels.

use std::hint::black_box;
use std::time::{Duration, Instant};

use esker_cpu::{Isa, Workers};
use esker_device::Cores;
use esker_quant::{Format, Random};

const TIME_PER_FIGURE: Duration = Duration::from_millis(25);

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median seconds that a call takes.
pub fn time(mut call: impl FnMut()) -> f64 {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < TIME_PER_FIGURE {
        let call_start = Instant::now();
        call();
        times.push(call_start.elapsed().as_secs_f64());
    }
    median(times)
}

/// Starts to bring a line into the second-level cache.
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Bytes a second when each thread touches every cache line of so many runs of memory side by side, and prefetches.
/// `next` counts the parts of the pool that have been read, so that none is still in a cache.
pub fn read_speed(workers: &Workers, pool: &[u8], next: &mut usize, streams: usize) -> f64 {
    const TASK_BYTES: usize = 256 << 10;
    // Short, like a call for experts, so that most calls are not interrupted on a busy machine.
    let part_bytes = (48 * TASK_BYTES * workers.threads()).min(pool.len() / 4);
    let (run, ahead) = (TASK_BYTES / streams, (4096 / streams).max(1024));
    let seconds = time(|| {
        *next += 1;
        let part = &pool[*next % (pool.len() / part_bytes) * part_bytes..][..part_bytes];
        workers.parallel(part_bytes / TASK_BYTES, &|task| {
            let (bytes, mut all) = (&part[task * TASK_BYTES..][..TASK_BYTES], 0);
            for line in (0..run).step_by(64) {
                for at in (0..streams).map(|stream| stream * run + line) {
                    prefetch(bytes.as_ptr().wrapping_add(at + ahead));
                    all ^= bytes[at];
                }
            }
            black_box(all);
        });
    });
    part_bytes as f64 / seconds
}

/// Multiplications a second of a plain loop on registers: for each block of 32, its 8-bit products, and the four float
/// operations that its scales and offset take. It decodes nothing.
#[cfg(target_arch = "x86_64")]
pub fn product_speed(workers: &Workers) -> Option<f64> {
    const ROUNDS: usize = 2000;
    // Six blocks at a time. Registers 12 and 13 hold random bytes, and 14 ordinary floats.
    macro_rules! blocks {
        ($kind:literal, $step:literal, $total:literal, $values:expr) => {
            std::arch::asm!(
                concat!("vmovups ", $kind, "12, [rsi]; vmovups ", $kind, "13, [rsi + 64]; vmovups ", $kind, "14, [rsi + 128]"),
                ".irp sum,6,7,8,9,10,11; vxorps xmm\\sum, xmm\\sum, xmm\\sum; .endr",
                "2:",
                ".irp dot,0,1,2,3,4,5; vxorps xmm\\dot, xmm\\dot, xmm\\dot; .endr",
                concat!(".rept 8; .irp dot,0,1,2,3,4,5; ", $step, "; .endr; .endr"),
                concat!(".irp dot,0,1,2,3,4,5; ", $total, "; vcvtdq2ps ", $kind, "\\dot, ", $kind, "\\dot; .endr"),
                concat!(".irp sum,6,7,8,9,10,11; vmulps ", $kind, "15, ", $kind, "14, ", $kind, "14"),
                concat!("vfmadd231ps ", $kind, "\\sum, ", $kind, "14, ", $kind, "14; vfmadd231ps ", $kind, "\\sum, ", $kind, "0, ", $kind, "15; .endr"),
                "dec rcx; jnz 2b; vzeroupper",
                in("rsi") $values, inout("rcx") ROUNDS => _, clobber_abi("sysv64"), options(nostack, readonly),
            )
        };
    }
    let lanes = match workers.isa() {
        Isa::Avx512 => 16,
        Isa::Avx2 | Isa::AvxVnni => 8,
        Isa::Portable => return None,
    };
    let (mut bytes, isa, tasks) = ([0u8; 192], workers.isa(), 16 * workers.threads());
    Random::new(1).fill(&mut bytes);
    bytes[128..].copy_from_slice(bytemuck::cast_slice(&Random::new(2).values(16, 1.0)));
    // SAFETY: the workers have these instructions, which read only `bytes`.
    let task = |_| unsafe {
        match isa {
            Isa::Avx512 => blocks!("zmm", "vpdpbusd zmm\\dot, zmm12, zmm13", "", bytes.as_ptr()),
            Isa::AvxVnni => blocks!("ymm", "{{vex}} vpdpbusd ymm\\dot, ymm12, ymm13", "", bytes.as_ptr()),
            _ => blocks!(
                "ymm",
                "vpmaddubsw ymm15, ymm12, ymm13; vpaddw ymm\\dot, ymm\\dot, ymm15",
                "vpmaddwd ymm\\dot, ymm\\dot, ymm13",
                bytes.as_ptr()
            ),
        }
    };
    Some((tasks * ROUNDS * 6 * 32 * lanes) as f64 / time(|| workers.parallel(tasks, &task)))
}

#[cfg(not(target_arch = "x86_64"))]
pub fn product_speed(_: &Workers) -> Option<f64> {
    None
}

/// Weights a second of the least that turns a format's cached bytes into byte codes. Nibbles are split, with no fifth bits,
/// table or scales. A code book's rows are gathered, by eight bits each, and get their signs.
#[cfg(target_arch = "x86_64")]
pub fn decode_speed(workers: &Workers, format: Format) -> Option<f64> {
    const ROUNDS: usize = 2000;
    // `rsi` points to the weights, which are also the book.
    macro_rules! steps {
        ($bytes:expr, $($step:literal),+) => {
            std::arch::asm!(
                "2: .irp at,0,64,128,192,256,320,384,448", $($step),+, ".endr; dec rcx; jnz 2b; vzeroupper",
                in("rsi") $bytes, inout("rcx") ROUNDS => _, clobber_abi("sysv64"), options(nostack, readonly),
            )
        };
    }
    let (is_wide, tasks) = (workers.isa() == Isa::Avx512, 16 * workers.threads());
    let mut room = [0u8; 2048 + 64];
    Random::new(1).fill(&mut room);
    let bytes = &room[room.as_ptr().align_offset(64)..];
    // SAFETY: the workers have these instructions, which read only `bytes`: a row's number is below 256, and it has at most 8.
    let task = |_| unsafe {
        match (format, is_wide) {
            (Format::IQ2_S, true) => steps!(
                bytes.as_ptr(),
                r"vpmovzxbd ymm0, [rsi + \at]; kxnorw k1, k0, k0; vpxor xmm1, xmm1, xmm1",
                r"vpgatherdq zmm1 {{k1}}, [rsi + 8 * ymm0]; kmovq k2, [rsi + \at + 16]; vpsubb zmm1 {{k2}}, zmm2, zmm1"
            ),
            (Format::IQ3_XXS, true) => steps!(
                bytes.as_ptr(),
                r"vpmovzxbd zmm0, [rsi + \at]; kxnorw k1, k0, k0; vpxor xmm1, xmm1, xmm1",
                r"vpgatherdd zmm1 {{k1}}, [rsi + 4 * zmm0]; kmovq k2, [rsi + \at + 16]; vpsubb zmm1 {{k2}}, zmm2, zmm1"
            ),
            (Format::IQ2_S, false) => steps!(
                bytes.as_ptr(),
                r"vpmovzxbd xmm0, [rsi + \at]; vpcmpeqd ymm2, ymm2, ymm2; vpxor xmm1, xmm1, xmm1",
                r"vpgatherdq ymm1, [rsi + 8 * xmm0], ymm2; vpsignb ymm1, ymm1, [rsi + \at]"
            ),
            (Format::IQ3_XXS, false) => steps!(
                bytes.as_ptr(),
                r"vpmovzxbd ymm0, [rsi + \at]; vpcmpeqd ymm2, ymm2, ymm2; vpxor xmm1, xmm1, xmm1",
                r"vpgatherdd ymm1, [rsi + 4 * ymm0], ymm2; vpsignb ymm1, ymm1, [rsi + \at]"
            ),
            (_, true) => steps!(
                bytes.as_ptr(),
                r"vmovups zmm0, [rsi + \at]; vpandd zmm1, zmm0, zmm2; vpsrld zmm0, zmm0, 4; vpandd zmm0, zmm0, zmm2"
            ),
            (_, false) => steps!(
                bytes.as_ptr(),
                r"vmovups ymm0, [rsi + \at]; vpand ymm1, ymm0, ymm2; vpsrld ymm0, ymm0, 4; vpand ymm0, ymm0, ymm2"
            ),
        }
    };
    let vectors = if matches!(format, Format::IQ2_S | Format::IQ3_XXS) { 8 } else { 16 };
    let weights = tasks * ROUNDS * vectors * if is_wide { 64 } else { 32 };
    (workers.isa() != Isa::Portable).then(|| weights as f64 / time(|| workers.parallel(tasks, &task)))
}

#[cfg(not(target_arch = "x86_64"))]
pub fn decode_speed(_: &Workers, _: Format) -> Option<f64> {
    None
}
