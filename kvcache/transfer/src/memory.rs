//! Memory that stays valid for as long as anything refers to it.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::driver::{Device, Pin};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// How often to try for an aligned mapping, since another thread can take a free range first. An
/// unaligned mapping is slower, but still correct.
const ALIGNMENT_TRIES: usize = 8;

const NUMA_NODES_MAX: usize = 1024;
const MPOL_PREFERRED: libc::c_long = 1;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range of readable and writable memory, the host's or a GPU's.
#[derive(Debug)]
pub struct Memory {
    address: usize,
    len: usize,
    device: Option<Device>,
    /// Whether it may be several allocations that are mapped side by side, as vLLM's KV cache is.
    pub(crate) is_chunked: bool,
    /// Declared before the owner, so that the memory is unpinned before it is unmapped.
    pub(crate) pin: OnceLock<Pin>,
    _owner: Box<dyn Any + Send + Sync>,
}

/// Part of a [`Memory`].
#[derive(Clone, Debug)]
pub struct Span {
    pub memory: Arc<Memory>,
    pub offset: usize,
    pub len: usize,
}

impl Span {
    /// A pointer to pass to a system call. Panics if the span is out of range, or on a GPU.
    pub fn pointer(&self) -> *mut u8 {
        self.memory.pointer(self.offset, self.len)
    }
}

/// What one `mmap` call returned. It is unmapped on drop.
struct Mapping {
    address: usize,
    len: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this range came from `mmap`, and any `Memory` that used it is being dropped.
        let _ = unsafe { mm::munmap(self.address as *mut _, self.len) };
    }
}

impl Memory {
    /// # Safety
    /// The range must stay readable and writable, on `device` or else the host, until `owner` is
    /// dropped.
    pub(crate) unsafe fn owned_by(
        owner: impl Any + Send + Sync,
        address: usize,
        len: usize,
        device: Option<Device>,
    ) -> Self {
        let (pin, _owner) = (OnceLock::new(), Box::new(owner));
        Self { address, len, device, is_chunked: false, pin, _owner }
    }

    /// Zeroed private memory, on huge pages where the host allows.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let memory = Self::map(len, |hint| {
            // SAFETY: given only a hint, the kernel picks a range that nothing uses.
            unsafe { mm::mmap_anonymous(hint, len, READ_WRITE, MapFlags::PRIVATE) }
        })?;
        let _ = memory.advise(0..len, Advice::LinuxHugepage as _);
        Ok(memory)
    }

    /// Maps the whole of a pool segment.
    pub fn map_segment(file: BorrowedFd<'_>) -> io::Result<Self> {
        // Touching a page that a shrunken file has lost would kill this process with SIGBUS.
        if !rustix::fs::fcntl_get_seals(file)?.contains(rustix::fs::SealFlags::SHRINK) {
            return Err(io::Error::other("the pool segment is not sealed against shrinking"));
        }
        let len = usize::try_from(rustix::fs::fstat(file)?.st_size).map_err(io::Error::other)?;
        let memory = Self::map(len, |hint| {
            // SAFETY: given only a hint, the kernel picks a range that nothing uses.
            unsafe { mm::mmap(hint, len, READ_WRITE, MapFlags::SHARED, file, 0) }
        })?;
        // A forked child would keep a dead daemon's pool alive, and a core dump would hold it all.
        memory.advise(0..len, Advice::LinuxDontFork as _)?;
        let _ = memory.advise(0..len, Advice::LinuxDontDump as _);
        let _ = memory.advise(0..len, Advice::LinuxHugepage as _);
        Ok(memory)
    }

    /// Maps on a huge-page boundary, without which the mapping would get small page-table entries.
    ///
    /// The address is passed only as a hint. Reserving a range and mapping over it with `MAP_FIXED`
    /// is not safe: a failed call leaves a hole in the range, so freeing the range could unmap what
    /// another thread has since mapped there.
    fn map(
        len: usize,
        map_near: impl Fn(*mut libc::c_void) -> rustix::io::Result<*mut libc::c_void>,
    ) -> io::Result<Self> {
        let mut tries = 1;
        loop {
            let address = map_near(free_huge_page_boundary(len)? as *mut _)? as usize;
            let mapping = Mapping { address, len };
            if address.is_multiple_of(HUGE_PAGE_BYTES) || tries == ALIGNMENT_TRIES {
                // SAFETY: the range is mapped for reading and writing, until `mapping` drops.
                return Ok(unsafe { Self::owned_by(mapping, address, len, None) });
            }
            tries += 1;
        }
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// The GPU that holds this memory, or `None` for host memory.
    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    /// Takes every page fault now, so that no copy has to.
    pub fn prefault(&self) -> io::Result<()> {
        // Each call blocks the process's other `mmap` calls, so keep them short.
        const STEP: usize = 8 * HUGE_PAGE_BYTES;
        (0..self.len).step_by(STEP).try_for_each(|start| {
            let range = start..self.len.min(start + STEP);
            match self.advise(range.clone(), Advice::LinuxPopulateWrite as _) {
                // Linux before 5.14 does not know this advice.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                    range.step_by(4096).for_each(|offset| self.touch(offset));
                    Ok(())
                }
                result => result,
            }
        })
    }

    /// Copies bytes out. Panics if they are out of range, or on a GPU.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let source = self.pointer(offset, into.len());
        // SAFETY: `pointer` checked the range, and no slice ever points into a `Memory`.
        unsafe { source.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
    }

    /// Copies bytes in. Panics if they are out of range, or on a GPU.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.pointer(offset, bytes.len());
        // SAFETY: `pointer` checked the range, and no slice ever points into a `Memory`.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub(crate) fn touch(&self, offset: usize) {
        // SAFETY: `pointer` checked the range.
        unsafe { self.pointer(offset, 1).read_volatile() };
    }

    /// Calls `madvise`. The `advice` must be one that leaves the contents unchanged.
    pub(crate) fn advise(&self, range: Range<usize>, advice: libc::c_int) -> io::Result<()> {
        let start = self.pointer(range.start, range.len());
        // SAFETY: the range is ours, and this crate gives no advice that discards pages.
        match unsafe { libc::madvise(start.cast(), range.len(), advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Makes pages that are not yet allocated come from the NUMA node `node`, while it has any
    /// free.
    pub(crate) fn prefer_node(&self, node: u32) -> io::Result<()> {
        let mut mask = [0u64; NUMA_NODES_MAX / 64];
        *mask.get_mut(node as usize / 64).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % 64);
        let (start, len, bits, flags) = (self.address(), self.size(), NUMA_NODES_MAX + 1, 0usize);
        // SAFETY: the range is ours, and a NUMA policy does not change its contents. The kernel
        // reads `bits - 1` bits, which is the size of `mask`.
        let code = unsafe {
            libc::syscall(libc::SYS_mbind, start, len, MPOL_PREFERRED, mask.as_ptr(), bits, flags)
        };
        if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn contains(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    pub(crate) fn address_of(&self, offset: usize, len: usize) -> usize {
        assert!(self.contains(offset, len), "{len} bytes at {offset} exceed {}", self.len);
        self.address + offset
    }

    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(self.device.is_none(), "the host cannot reach GPU memory");
        self.address_of(offset, len) as *mut u8
    }
}

/// Finds a huge-page boundary that had `len` free bytes after it a moment ago.
fn free_huge_page_boundary(len: usize) -> io::Result<usize> {
    let padded = len.saturating_add(HUGE_PAGE_BYTES);
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: without an address the kernel picks a range that nothing uses.
    let start = unsafe { mm::mmap_anonymous(null_mut(), padded, ProtFlags::empty(), flags) }?;
    let probe = Mapping { address: start as usize, len: padded };
    Ok(probe.address.next_multiple_of(HUGE_PAGE_BYTES))
}
