//! Loads and launches the kernels of `kernels.cu`.

use std::ffi::{CStr, c_uint};

use super::abi::{Address, Handle};
use super::compiler::Compiler;
use super::dma::{self, Route};
use super::stream::Stream;
use super::{Device, GpuError, Vendor};
use crate::Memory;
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

/// A launch over the link is kept short, since a kernel that needs the whole GPU waits for it.
pub fn tiles_per_launch(route: Route) -> usize {
    if route == Route::Within { TILES_PER_LAUNCH } else { TILES_PER_LAUNCH / 8 }
}

/// Their module stays loaded for as long as the context lives.
#[derive(Clone, Copy, Debug)]
pub struct Kernels {
    copy: Handle,
    pub compute: Handle,
}

impl Kernels {
    pub fn load(device: &Device) -> Result<Self, GpuError> {
        let (bound, mut module) = (device.bind()?, 0);
        let image: &'static [u8] = match bound.vendor() {
            Vendor::Cuda => PTX.as_bytes(),
            Vendor::Hip => {
                let target = format!("--offload-arch={}", device.architecture()?);
                // HIP may read the image only at the first launch.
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
    // SAFETY: the caller vouches for the arguments, which the driver copies during the call.
    unsafe {
        call!(driver, launch(kernel, x, 1, 1, threads, 1, 1, 0, stream.handle, pointers, extra))
    }
}

/// The copy kernel, with the table through which one stream gives it pieces.
#[derive(Debug)]
pub struct CopyKernel {
    kernel: Handle,
    staged: Memory,
    /// On the GPU, since reading each entry over the link would double the wait for a small piece.
    table: Memory,
    used_bytes: usize,
}

impl CopyKernel {
    pub fn new(device: &Device, pin: bool) -> Result<Self, GpuError> {
        let (kernel, staged) = (device.kernels()?.copy, Memory::anonymous(TABLE_BYTES)?);
        if pin {
            let _ = staged.pin(device);
        }
        Ok(Self { kernel, staged, table: Memory::on_gpu(device, TABLE_BYTES)?, used_bytes: 0 })
    }

    /// Call when the stream has drained.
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
        self.staged
            .write(offset, unsafe { std::slice::from_raw_parts(tiles.as_ptr().cast(), len) });
        let [source, target] = [&self.staged, &self.table].map(|side| side.address_of(offset, len));
        let blocks = if route == Route::Within { BLOCKS_FOR_HBM } else { BLOCKS_FOR_LINK };
        // SAFETY: nothing rewrites this part of the table before the stream has drained, and the
        // caller vouches for the tiles.
        unsafe {
            dma::queue_one(stream, Route::In, Piece { source, target, len })?;
            launch(stream, self.kernel, blocks.min(tiles.len()), [target, tiles.len()])
        }
    }
}
