//! Loads and launches the kernels of `kernels.cu`.

use std::ffi::{CStr, c_uint};

use super::dma::{self, Route};
use crate::Memory;
use crate::driver::abi::{Address, Handle};
use crate::driver::compiler::Compiler;
use crate::driver::{Device, GpuError, Kernels, Stream, Vendor};
use crate::plan::Piece;

pub const SOURCE: &str = include_str!("kernels.cu");
/// Generated from `SOURCE`. NVIDIA's driver compiles it for whichever GPU it has.
pub const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// The most that one block of threads copies before it takes another piece.
pub const TILE_BYTES: usize = 64 << 10;
pub const TILES_PER_LAUNCH: usize = 16 << 10;
const TABLE_BYTES: usize = 4 * TILES_PER_LAUNCH * size_of::<Piece>();
const THREADS_PER_BLOCK: c_uint = 256;
/// Enough reads in flight to fill a PCIe 5 link. More would only take compute from the model.
const BLOCKS_FOR_LINK: usize = 64;
const BLOCKS_FOR_HBM: usize = 2048;

/// A launch that crosses the link is kept short, since a model kernel that needs the whole GPU must
/// wait for it.
pub fn tiles_per_launch(route: Route) -> usize {
    if route == Route::DeviceToDevice { TILES_PER_LAUNCH } else { TILES_PER_LAUNCH / 8 }
}

impl Kernels {
    /// Loads the kernels on first use.
    pub(super) fn of(device: &Device) -> Result<Self, GpuError> {
        device.kernels().get_or_init(|| Self::load(device)).clone()
    }

    fn load(device: &Device) -> Result<Self, GpuError> {
        let (bound, mut module) = (device.bind()?, 0);
        let image: &'static [u8] = match bound.vendor() {
            Vendor::Cuda => PTX.as_bytes(),
            Vendor::Hip => {
                let target = format!("--offload-arch={}", device.architecture()?);
                // Leak the image, since HIP may not read it until the first launch.
                Compiler::for_hip(bound.library)?.compile(SOURCE, &target)?.leak()
            }
        };
        // SAFETY: the image is whole, ends in a zero, and is never freed.
        unsafe { call!(&bound, module_load(&mut module, image.as_ptr() as Address)) }?;
        let find = |name: &CStr| -> Result<Handle, GpuError> {
            let mut function = 0;
            // SAFETY: the module is loaded, and the pointers are live.
            unsafe { call!(&bound, module_function(&mut function, module, name.as_ptr())) }?;
            Ok(function)
        };
        Ok(Self { copy: find(c"kvcache_copy")?, compute: find(c"kvcache_compute")? })
    }
}

/// # Safety
/// The GPU must be bound, and `arguments` be the kernel's, valid until the stream has drained.
pub unsafe fn launch<const N: usize>(
    stream: &Stream,
    kernel: Handle,
    blocks: usize,
    mut arguments: [usize; N],
) -> Result<(), GpuError> {
    let mut pointers = arguments.each_mut().map(std::ptr::from_mut);
    let (pointers, extra) = (pointers.as_mut_ptr(), std::ptr::null_mut());
    let (driver, x, threads) = (stream.device.driver(), blocks as c_uint, THREADS_PER_BLOCK);
    // SAFETY: the caller guarantees that the arguments are the kernel's. The driver copies them
    // during the call.
    unsafe {
        call!(driver, launch(kernel, x, 1, 1, threads, 1, 1, 0, stream.handle, pointers, extra))
    }
}

/// The copy kernel, with the table of pieces that it reads. It serves a single stream.
#[derive(Debug)]
pub struct CopyKernel {
    kernel: Handle,
    /// The host's copy of the table, from which each part is uploaded.
    host_table: Memory,
    /// The table is on the GPU, since reading each entry over the link would double the time of a
    /// small piece.
    table: Memory,
    used_bytes: usize,
}

impl CopyKernel {
    pub fn new(device: &Device, pin: bool) -> Result<Self, GpuError> {
        let (kernel, host_table) = (Kernels::of(device)?.copy, Memory::anonymous(TABLE_BYTES)?);
        if pin {
            let _ = host_table.pin(device);
        }
        Ok(Self { kernel, host_table, table: Memory::on_gpu(device, TABLE_BYTES)?, used_bytes: 0 })
    }

    /// Reuses the table from its start. Call this only when the stream has drained.
    pub fn rewind(&mut self) {
        self.used_bytes = 0;
    }

    /// # Safety
    /// The GPU must be bound, and every tile's device addresses valid until the stream has drained.
    /// All calls must be for one stream, and this must live until it has drained.
    pub unsafe fn queue(
        &mut self,
        stream: &Stream,
        route: Route,
        tiles: &[Piece],
    ) -> Result<(), GpuError> {
        let len = size_of_val(tiles);
        if self.used_bytes + len > TABLE_BYTES {
            stream.drain()?;
            self.rewind();
        }
        let offset = self.used_bytes;
        self.used_bytes += len;
        // SAFETY: a `Piece` is three integers with no padding.
        self.host_table
            .write(offset, unsafe { std::slice::from_raw_parts(tiles.as_ptr().cast(), len) });
        let [source, target] =
            [&self.host_table, &self.table].map(|side| side.address_of(offset, len));
        let blocks = if route == Route::DeviceToDevice { BLOCKS_FOR_HBM } else { BLOCKS_FOR_LINK };
        // SAFETY: nothing rewrites this part of the table before the stream has drained, and the
        // caller keeps the tiles' memory valid until then.
        unsafe {
            dma::queue_one(stream, Route::HostToDevice, Piece { source, target, len })?;
            launch(stream, self.kernel, blocks.min(tiles.len()), [target, tiles.len()])
        }
    }
}
