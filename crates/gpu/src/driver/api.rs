//! The entry points and statuses that NVIDIA's driver and AMD's have in common.

use std::ffi::{CStr, c_char};
use std::ops::Deref;

use esker_device::Error;
use libloading::Library;

use super::cuda::{self, Cuda};
use super::hip::HipApi;

/// Any of the driver's opaque pointers.
pub type Handle = usize;
pub type Status = i32;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
pub const NO_DEVICE: Status = 100;
pub const NOT_READY: Status = 600;

/// Declares a table of C functions that return a status, and a `resolve` that fills it or names a missing symbol.
/// Where an entry has two symbols, the second is AMD's.
macro_rules! entry_points {
    ($(#[$doc:meta])* $table:ident { $($field:ident = $($symbol:ident)|+($($argument:ty),*);)* }) => {
        $(#[$doc])*
        pub struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> i32,)*
        }

        #[allow(dead_code, reason = "not every table has two makers")]
        impl $table {
            /// Each entry's symbols and parameters.
            #[cfg(test)]
            pub const DECLARED: &[(&[&str], &[&str])] =
                &[$((&[$(stringify!($symbol)),+], &[$(stringify!($argument)),*])),*];

            pub fn resolve(library: &'static libloading::Library) -> std::result::Result<Self, &'static str> {
                Self::resolve_with(library, |symbols| symbols[0])
            }

            pub fn resolve_amd(library: &'static libloading::Library) -> std::result::Result<Self, &'static str> {
                Self::resolve_with(library, |symbols| symbols[symbols.len() - 1])
            }

            fn resolve_with(
                library: &'static libloading::Library,
                pick: fn(&[&'static str]) -> &'static str,
            ) -> std::result::Result<Self, &'static str> {
                Ok(Self {$($field: {
                    let symbol = pick(&[$(stringify!($symbol)),+]);
                    // SAFETY: the type is the one in the vendor's header, and the library is never unloaded.
                    *unsafe { library.get(symbol) }.map_err(|_| symbol)?
                },)*})
            }
        }
    };
}
pub(crate) use entry_points;

/// Loads a library for good: drivers keep threads and exit handlers that outlive any handle.
pub fn open_library(path: &std::path::Path) -> Result<&'static Library, String> {
    // SAFETY: the vendor's libraries have no initialiser that asks anything of the caller.
    match unsafe { Library::new(path.as_os_str()) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)),
    }
}

entry_points! {
    /// The calls that differ between the makers in name alone.
    Calls {
        init = cuInit | hipInit(u32);
        driver_version = cuDriverGetVersion | hipRuntimeGetVersion(*mut i32);
        error_string = cuGetErrorString | hipDrvGetErrorString(Status, *mut *const c_char);
        device_count = cuDeviceGetCount | hipGetDeviceCount(*mut i32);
        device = cuDeviceGet | hipDeviceGet(*mut i32, i32);
        device_name = cuDeviceGetName | hipDeviceGetName(*mut c_char, i32, i32);
        device_bus_id = cuDeviceGetPCIBusId | hipDeviceGetPCIBusId(*mut c_char, i32, i32);
        device_attribute = cuDeviceGetAttribute | hipDeviceGetAttribute(*mut i32, u32, i32);
        device_memory = cuDeviceTotalMem_v2 | hipDeviceTotalMem(*mut usize, i32);
        context_synchronize = cuCtxSynchronize | hipDeviceSynchronize();
        memory_info = cuMemGetInfo_v2 | hipMemGetInfo(*mut usize, *mut usize);
        allocate = cuMemAlloc_v2 | hipMalloc(*mut u64, usize);
        free = cuMemFree_v2 | hipFree(u64);
        host_allocate = cuMemHostAlloc | hipHostMalloc(*mut *mut u8, usize, u32);
        host_free = cuMemFreeHost | hipHostFree(*mut u8);
        host_register = cuMemHostRegister_v2 | hipHostRegister(*const u8, usize, u32);
        host_unregister = cuMemHostUnregister | hipHostUnregister(*const u8);
        host_address = cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(*mut u64, *const u8, u32);
        upload = cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(u64, *const u8, usize, Handle);
        download = cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(*mut u8, u64, usize, Handle);
        copy = cuMemcpyDtoDAsync_v2 | hipMemcpyDtoDAsync(u64, u64, usize, Handle);
        memset = cuMemsetD8Async | hipMemsetD8Async(u64, u8, usize, Handle);
        stream_create = cuStreamCreateWithPriority | hipStreamCreateWithPriority(*mut Handle, u32, i32);
        stream_destroy = cuStreamDestroy_v2 | hipStreamDestroy(Handle);
        stream_synchronize = cuStreamSynchronize | hipStreamSynchronize(Handle);
        stream_query = cuStreamQuery | hipStreamQuery(Handle);
        stream_wait = cuStreamWaitEvent | hipStreamWaitEvent(Handle, Handle, u32);
        capture_begin = cuStreamBeginCapture_v2 | hipStreamBeginCapture(Handle, u32);
        capture_end = cuStreamEndCapture | hipStreamEndCapture(Handle, *mut Handle);
        event_create = cuEventCreate | hipEventCreateWithFlags(*mut Handle, u32);
        event_destroy = cuEventDestroy_v2 | hipEventDestroy(Handle);
        event_record = cuEventRecord | hipEventRecord(Handle, Handle);
        event_query = cuEventQuery | hipEventQuery(Handle);
        event_synchronize = cuEventSynchronize | hipEventSynchronize(Handle);
        event_elapsed = cuEventElapsedTime | hipEventElapsedTime(*mut f32, Handle, Handle);
        module_load = cuModuleLoadData | hipModuleLoadData(*mut Handle, *const u8);
        module_unload = cuModuleUnload | hipModuleUnload(Handle);
        function = cuModuleGetFunction | hipModuleGetFunction(*mut Handle, Handle, *const c_char);
        function_attribute = cuFuncGetAttribute | hipFuncGetAttribute(*mut i32, u32, Handle);
        occupancy = cuOccupancyMaxActiveBlocksPerMultiprocessor
            | hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(*mut i32, Handle, i32, usize);
        graph_instantiate = cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(*mut Handle, Handle, u64);
        graph_destroy = cuGraphDestroy | hipGraphDestroy(Handle);
        graph_upload = cuGraphUpload | hipGraphUpload(Handle, Handle);
        graph_launch = cuGraphLaunch | hipGraphLaunch(Handle, Handle);
        graph_exec_destroy = cuGraphExecDestroy | hipGraphExecDestroy(Handle);
    }
}

/// One maker's driver, started.
pub struct Api {
    pub calls: Calls,
    pub own: Own,
    /// Of CUDA or of HIP: major and minor.
    pub version: (u32, u32),
}

pub enum Own {
    Cuda(Cuda),
    Hip(HipApi),
}

impl Deref for Api {
    type Target = Calls;

    fn deref(&self) -> &Calls {
        &self.calls
    }
}

impl std::fmt::Debug for Api {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {:?}", self.maker(), self.version)
    }
}

impl Api {
    pub fn cuda(&self) -> Option<&Cuda> {
        if let Own::Cuda(cuda) = &self.own { Some(cuda) } else { None }
    }

    fn maker(&self) -> &'static str {
        if self.cuda().is_some() { "NVIDIA" } else { "AMD" }
    }

    /// The version, as the maker packs it.
    pub fn version_number(&self) -> Result<u32, Error> {
        let mut number = 0;
        // SAFETY: `number` is writable.
        self.check(unsafe { (self.driver_version)(&mut number) }, "give its version")?;
        Ok(number as u32)
    }

    /// Turns a status into an error. `action` completes "could not ...".
    pub fn check(&self, status: Status, action: impl std::fmt::Display) -> Result<(), Error> {
        if status == SUCCESS { Ok(()) } else { Err(self.error(status, &action)) }
    }

    #[cold]
    fn error(&self, status: Status, action: &dyn std::fmt::Display) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves null or a static C string in `text`.
        let cause = unsafe {
            (self.error_string)(status, &mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        };
        let cure = match status {
            OUT_OF_MEMORY => "close other programs that use the card, or lower --vram-mib or --pin-gib",
            _ if self.cuda().is_some() => cuda::cure(status),
            _ => "run `esker doctor` and start again, or pass --gpus none to use the cores alone",
        };
        let message = format!("the {} driver could not {action}: {cause} (error {status}); {cure}", self.maker());
        if status == OUT_OF_MEMORY { Error::Memory(message) } else { Error::Fault(message) }
    }

    /// Whether a query found its work finished.
    pub fn finished(&self, status: Status) -> Result<bool, Error> {
        if status == NOT_READY { Ok(false) } else { self.check(status, "finish its work").map(|()| true) }
    }
}
