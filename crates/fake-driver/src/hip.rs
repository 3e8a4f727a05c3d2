//! HIP's entry points, and hipRTC's. Those that differ from NVIDIA's in name alone jump to them.

use std::ffi::c_char;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};

use crate::board::Call;
use crate::device::{NO_DEVICE, card_of, write_text};
use crate::kernel::{self, Config, Function};
use crate::machine::{self, CURRENT, Card, Failure, INVALID_VALUE, MACHINE, Result, UNKNOWN, admit, lock, require};
use crate::nvrtc::{self, Program, Strings};
use crate::stream::{self, Stream};
use crate::{device, exports, memory, toolchain};

const HOST_COHERENT: u32 = 0x4000_0000;

/// The size of `hipDeviceProp_t`, and where it keeps `gcnArchName`.
const PROPERTIES_BYTES: usize = 1472;
const ARCH_NAME: usize = 1160;

fn card(device: i32) -> Result<&'static Card> {
    card_of(true, device)
}

/// A multiprocessor is a pair of compute units here, and the memory's clock is its controller's.
fn attribute(card: &Card, attribute: u32) -> Result<u32> {
    Ok(match attribute {
        5 => 2_500_000,
        16 => card.shape.is_unified().into(),
        18 => 0,
        19 => 4 << 20,
        59 => 256,
        60 => 1_000_000,
        63 => card.shape.sms / 2,
        74 | 10_002 => card.shape.shared_bytes().0,
        _ => return Err(Failure(INVALID_VALUE, format!("the stand-in lacks device attribute {attribute}"))),
    })
}

exports! {
    fn hipInit(_flags: u32) {
        require(card(0).is_ok(), NO_DEVICE, "no ROCm-capable device is detected")?;
        admit(Call::Init, UNKNOWN)?
    }
    fn hipRuntimeGetVersion(version: *mut i32) { *version = 70_125_424 }
    fn hipGetDeviceCount(count: *mut i32) { *count = (0..).take_while(|&device| card(device).is_ok()).count() as i32 }
    fn hipDeviceGet(device: *mut i32, ordinal: i32) { *device = card(ordinal).map(|_| ordinal)? }
    fn hipDeviceGetName(out: *mut c_char, capacity: i32, device: i32) {
        write_text(&format!("Stand-in gfx{}", card(device)?.shape.arch), out, capacity)?
    }
    fn hipDeviceGetPCIBusId(out: *mut c_char, capacity: i32, device: i32) {
        write_text(&card(device)?.bus_id(), out, capacity)?
    }
    fn hipDeviceGetAttribute(value: *mut u32, which: u32, device: i32) { *value = attribute(card(device)?, which)? }
    fn hipDeviceTotalMem(bytes: *mut u64, device: i32) { *bytes = card(device)?.shape.memory_bytes }
    fn hipGetDevicePropertiesR0600(properties: *mut c_char, device: i32) {
        properties.write_bytes(0x55, PROPERTIES_BYTES);
        write_text(&format!("gfx{}", card(device)?.shape.arch), properties.add(ARCH_NAME), 256)?
    }
    // The first use of a card opens it for good.
    fn hipSetDevice(device: i32) {
        let card = card(device)?;
        let _opening = lock(&card.queues);
        if card.retained.load(SeqCst) == 0 {
            card.take(card.shape.context_bytes)?;
            card.retained.store(1, SeqCst);
        }
        CURRENT.set(Some(card))
    }

    fn hipHostMalloc(host: *mut usize, bytes: usize, flags: u32) {
        require(flags & HOST_COHERENT != 0, INVALID_VALUE, "a kernel might never see a flag change in this memory")?;
        require_success(memory::cuMemHostAlloc(host, bytes, flags))?
    }
    fn hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut u32, function: &Arc<Function>, threads: u32, bytes: usize) {
        *blocks = 2 * function.blocks_per_sm(threads, bytes as u32)
    }
    fn hipModuleLaunchKernel(
        function: &Arc<Function>, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: &'static Stream, parameters: *const *const u8, extra: usize,
    ) {
        require(grid_x.checked_mul(block_x).is_some(), INVALID_VALUE, "the grid has 2^32 threads or more along x")?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let config = Config { grid, block, shared_bytes, stream, attributes: std::ptr::null(), attribute_count: 0 };
        require_success(kernel::cuLaunchKernelEx(&config, function, parameters, extra))?
    }

    // The minor number keeps a program's cache from mixing this code with a card's, or with an older stand-in's.
    fn hiprtcVersion(major: *mut i32, minor: *mut i32) {
        LazyLock::force(&MACHINE);
        (*major, *minor) = (9, 1000 + (toolchain::fingerprint() >> 34) as i32)
    }
    fn hiprtcCompileProgram(program: &mut Program, count: i32, options: Strings) {
        program.compile(nvrtc::strings(options, count), nvrtc::amd_option)?
    }
}

/// Passes on a status whose cause has been noted already.
fn require_success(status: i32) -> Result {
    require(status == 0, status, "")
}

macro_rules! same {
    ($($hip:ident = $cuda:path;)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $hip() {
            std::arch::naked_asm!("jmp {}@PLT", sym $cuda)
        }
    )*};
}

same! {
    hipDrvGetErrorString = machine::cuGetErrorString;
    hipDeviceSynchronize = device::cuCtxSynchronize;
    hipMemGetInfo = memory::cuMemGetInfo_v2;
    hipMalloc = memory::cuMemAlloc_v2;
    hipFree = memory::cuMemFree_v2;
    hipHostFree = memory::cuMemFreeHost;
    hipHostRegister = memory::cuMemHostRegister_v2;
    hipHostUnregister = memory::cuMemHostUnregister;
    hipHostGetDevicePointer = memory::cuMemHostGetDevicePointer_v2;
    hipMemcpyHtoDAsync = memory::cuMemcpyHtoDAsync_v2;
    hipMemcpyDtoHAsync = memory::cuMemcpyDtoHAsync_v2;
    hipMemcpyDtoDAsync = memory::cuMemcpyDtoDAsync_v2;
    hipMemsetD8Async = memory::cuMemsetD8Async;
    hipStreamCreateWithPriority = stream::cuStreamCreateWithPriority;
    hipStreamDestroy = stream::cuStreamDestroy_v2;
    hipStreamSynchronize = stream::cuStreamSynchronize;
    hipStreamQuery = stream::cuStreamQuery;
    hipStreamWaitEvent = stream::cuStreamWaitEvent;
    hipStreamBeginCapture = stream::cuStreamBeginCapture_v2;
    hipStreamEndCapture = stream::cuStreamEndCapture;
    hipEventCreateWithFlags = stream::cuEventCreate;
    hipEventDestroy = stream::cuEventDestroy_v2;
    hipEventRecord = stream::cuEventRecord;
    hipEventQuery = stream::cuEventQuery;
    hipEventSynchronize = stream::cuEventSynchronize;
    hipEventElapsedTime = stream::cuEventElapsedTime;
    hipModuleLoadData = kernel::cuModuleLoadData;
    hipModuleUnload = kernel::cuModuleUnload;
    hipModuleGetFunction = kernel::cuModuleGetFunction;
    hipFuncGetAttribute = kernel::cuFuncGetAttribute;
    hipGraphInstantiateWithFlags = stream::cuGraphInstantiateWithFlags;
    hipGraphDestroy = stream::cuGraphDestroy;
    hipGraphUpload = stream::cuGraphUpload;
    hipGraphLaunch = stream::cuGraphLaunch;
    hipGraphExecDestroy = stream::cuGraphExecDestroy;
    hiprtcCreateProgram = nvrtc::nvrtcCreateProgram;
    hiprtcDestroyProgram = nvrtc::nvrtcDestroyProgram;
    hiprtcGetProgramLogSize = nvrtc::nvrtcGetProgramLogSize;
    hiprtcGetProgramLog = nvrtc::nvrtcGetProgramLog;
    hiprtcGetCodeSize = nvrtc::nvrtcGetCUBINSize;
    hiprtcGetCode = nvrtc::nvrtcGetCUBIN;
}
