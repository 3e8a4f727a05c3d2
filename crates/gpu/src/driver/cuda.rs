//! What only NVIDIA's driver has or does, as `cuda.h` declares it.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;

use esker_device::Error;
use libloading::Library;

use super::api::{Api, Calls, Handle, NO_DEVICE, Own, Status, entry_points};
use super::card::Attributes;
use super::{Launch, Result};

pub const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Cubins of any 12.x compiler load on any 12.x driver.
const OLDEST_VERSION: (u32, u32) = (12, 0);

/// Graphs have had an edge for a dependent launch only since this release.
pub const FIRST_WITH_DEPENDENT_LAUNCHES: (u32, u32) = (12, 3);

const STUB_LIBRARY: Status = 34;
const DEVICE_UNAVAILABLE: Status = 46;
const ECC_UNCORRECTABLE: Status = 214;
const UNSUPPORTED_PTX_VERSION: Status = 222;
const LAUNCH_TIMEOUT: Status = 702;
const SYSTEM_DRIVER_MISMATCH: Status = 803;
const COMPAT_NOT_SUPPORTED: Status = 804;

const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

pub const ATTRIBUTES: Attributes = Attributes {
    clock_khz: 13,
    multiprocessors: 16,
    has_watchdog: 17,
    integrated: 18,
    memory_clock_khz: 36,
    bus_bits: 37,
    l2_bytes: 38,
    shared_bytes_per_sm: 81,
    shared_bytes_per_block: 97,
};
pub const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
pub const COMPUTE_CAPABILITY_MINOR: u32 = 76;

#[repr(C)]
pub struct LaunchAttribute {
    pub id: u32,
    pub value: [u64; 8],
}

#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUmemcpyAttributes`.
#[repr(C)]
pub struct CopyAttributes {
    source_order: u32,
    location_hints: [u32; 4],
    flags: u32,
}

impl CopyAttributes {
    /// The source is read in the stream's order, and by a copy engine if the driver has the choice.
    pub const BESIDE_KERNELS: Self = Self { source_order: 1, location_hints: [0; 4], flags: 1 };
}

/// `CUdevResource`, holding SMs.
#[repr(C, align(8))]
pub struct Resource {
    private: [u32; 24],
    pub sms: u32,
    rest: [u32; 11],
}

impl Resource {
    pub const EMPTY: Self = Self { private: [0; 24], sms: 0, rest: [0; 11] };
}

const _: () = assert!(size_of::<LaunchAttribute>() == 72 && size_of::<LaunchConfig>() == 56);
const _: () = assert!(size_of::<Resource>() == 144);

entry_points! {
    CudaApi {
        context_retain = cuDevicePrimaryCtxRetain(*mut Handle, i32);
        context_release = cuDevicePrimaryCtxRelease_v2(i32);
        context_bind = cuCtxSetCurrent(Handle);
        function_set_attribute = cuFuncSetAttribute(Handle, u32, i32);
        launch = cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, *const *const c_void);
    }
}

entry_points! {
    /// Contexts on a part of the SMs, from CUDA 12.4 on.
    GreenApi {
        resource = cuDeviceGetDevResource(i32, *mut Resource, u32);
        split = cuDevSmResourceSplitByCount(*mut Resource, *mut u32, *const Resource, *mut Resource, u32, u32);
        describe = cuDevResourceGenerateDesc(*mut Handle, *mut Resource, u32);
        create = cuGreenCtxCreate(*mut Handle, Handle, i32, u32);
        as_context = cuCtxFromGreenCtx(*mut Handle, Handle);
        destroy = cuGreenCtxDestroy(Handle);
    }
}

entry_points! {
    /// The offset and size of a kernel's parameter, from CUDA 12.4 on.
    ParameterApi {
        info = cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize);
    }
}

entry_points! {
    /// Writes a word after a stream's earlier work.
    SignalApi {
        write = cuStreamWriteValue32_v2(Handle, u64, u32, u32);
    }
}

entry_points! {
    /// Copies in any order among themselves, from CUDA 13 on.
    BatchApi {
        copy = cuMemcpyBatchAsync_v2(
            *const u64, *const *const u8, *const usize, usize, *const CopyAttributes, *const usize, usize, Handle
        );
    }
}

entry_points! {
    /// Copies straight from one card to another.
    PeerApi {
        can_reach = cuDeviceCanAccessPeer(*mut i32, i32, i32);
        allow = cuCtxEnablePeerAccess(Handle, u32);
        copy = cuMemcpyPeerAsync(u64, Handle, u64, Handle, usize, Handle);
    }
}

pub struct Cuda {
    pub api: CudaApi,
    pub green: Option<GreenApi>,
    pub parameters: Option<ParameterApi>,
    pub peers: Option<PeerApi>,
    pub signals: Option<SignalApi>,
    pub batches: Option<BatchApi>,
    pub has_refused_batch: AtomicBool,
}

/// `None` if there is no card.
pub fn start(library: &'static Library) -> Result<Option<Api>> {
    let too_old = |detail: String| {
        Error::Unsupported(format!(
            "the NVIDIA driver is too old ({detail}); update it to release 525 or later, or pass --gpus none"
        ))
    };
    let lacks = |symbol| too_old(format!("it lacks {symbol}"));
    let (green, parameters) = (GreenApi::resolve(library).ok(), ParameterApi::resolve(library).ok());
    let (peers, signals) = (PeerApi::resolve(library).ok(), SignalApi::resolve(library).ok());
    let (api, batches) = (CudaApi::resolve(library).map_err(lacks)?, BatchApi::resolve(library).ok());
    let own = Own::Cuda(Cuda { api, green, parameters, peers, signals, batches, has_refused_batch: false.into() });
    let mut api = Api { calls: Calls::resolve(library).map_err(lacks)?, own, version: (0, 0) };
    // SAFETY: the call takes no pointers.
    match unsafe { (api.init)(0) } {
        NO_DEVICE | STUB_LIBRARY => return Ok(None),
        status => api.check(status, "start")?,
    }
    let number = api.version_number()?;
    api.version = (number / 1000, number % 1000 / 10);
    if api.version < OLDEST_VERSION {
        return Err(too_old(format!("CUDA {}.{}", api.version.0, api.version.1)));
    }
    Ok(Some(api))
}

pub fn cure(status: Status) -> &'static str {
    match status {
        DEVICE_UNAVAILABLE => "another program holds the card for itself, so close it or pass --gpus none",
        UNSUPPORTED_PTX_VERSION => "update the NVIDIA driver, which is older than the kernel compiler",
        ECC_UNCORRECTABLE => "the card's memory has a fault, so undo any overclocking and restart the machine",
        LAUNCH_TIMEOUT => {
            "the display's watchdog stopped a kernel, so lower --prefill or drive the display from another card"
        }
        SYSTEM_DRIVER_MISMATCH => "restart the machine to finish the driver's update",
        COMPAT_NOT_SUPPORTED => "this card cannot use CUDA's compat package, so remove that or update the driver",
        _ => "check that nvidia-smi works and start again, or pass --gpus none to use the cores alone",
    }
}

impl Cuda {
    /// # Safety
    /// The handles must be alive, and `parameters` must point to one value of each of the function's parameters.
    pub unsafe fn launch(
        &self,
        function: Handle,
        stream: Handle,
        shape: Launch,
        parameters: &[*const c_void],
    ) -> Status {
        let attribute = LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = LaunchConfig {
            grid: shape.grid,
            block: [shape.block, 1, 1],
            shared_bytes: shape.shared_bytes,
            stream,
            attributes: &attribute,
            attribute_count: shape.dependent.into(),
        };
        // SAFETY: the caller vouches for the rest, and the driver copies the configuration before it returns.
        unsafe { (self.api.launch)(&config, function, parameters.as_ptr(), std::ptr::null()) }
    }
}
