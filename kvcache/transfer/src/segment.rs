//! Creates the shared memory that the pool is made of.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::Memory;
use crate::memory::HUGE_PAGE_BYTES;

/// Available from Linux 6.1. The libc crate defines it only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PageKind {
    Small,
    TransparentHuge,
    ReservedHuge,
}

impl fmt::Display for PageKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Small => "small pages",
            Self::TransparentHuge => "transparent huge pages",
            Self::ReservedHuge => "reserved huge pages",
        })
    }
}

/// A `memfd` that cannot be resized. Its pages are all allocated up front, and charged to this
/// process's cgroup.
#[derive(Debug)]
pub struct Segment {
    file: OwnedFd,
    pages: PageKind,
    node: Option<u32>,
    mapping: Arc<Memory>,
}

impl Segment {
    pub fn create(len: usize) -> io::Result<Self> {
        Self::create_near(len, None)
    }

    /// Allocates the pages on the NUMA node `node`, if this process is allowed to choose.
    pub fn create_near(len: usize, node: Option<u32>) -> io::Result<Self> {
        let prefer_node = |mapping: &Memory| node.filter(|&node| mapping.prefer_node(node).is_ok());
        if len.is_multiple_of(HUGE_PAGE_BYTES)
            && let Ok((file, mapping)) =
                create_mapped(len, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
            && let node = prefer_node(&mapping)
            && mapping.advise(0..len, libc::MADV_POPULATE_WRITE).is_ok()
        {
            return Ok(Self { file, pages: PageKind::ReservedHuge, node, mapping: mapping.into() });
        }
        let (file, mapping) = create_mapped(len, MemfdFlags::empty())?;
        let node = prefer_node(&mapping);
        let pages = collapse(&mapping);
        mapping.prefault()?;
        Ok(Self { file, pages, node, mapping: mapping.into() })
    }

    /// Maps a segment that another process created. The page tables are filled as the memory is
    /// used.
    pub fn adopt(file: OwnedFd, node: Option<u32>) -> io::Result<Self> {
        let mapping = Memory::map_segment(file.as_fd())?.into();
        Ok(Self { file, pages: PageKind::Small, node, mapping })
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.mapping
    }

    /// Frees the segment's pages, even if other processes still map it. It then reads as zeros.
    pub fn discard(&self) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.file, flags, 0, self.mapping.size() as u64)?)
    }

    pub fn pages(&self) -> PageKind {
        self.pages
    }

    /// The node that was asked for, unless the kernel refused.
    pub fn node(&self) -> Option<u32> {
        self.node
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn create_mapped(len: usize, flags: MemfdFlags) -> io::Result<(OwnedFd, Memory)> {
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = rustix::fs::memfd_create("kvcache-pool", flags)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    let mapping = Memory::map_segment(file.as_fd())?;
    Ok((file, mapping))
}

/// Asks for huge pages explicitly, since most hosts never give them to shared memory unasked.
fn collapse(mapping: &Memory) -> PageKind {
    let huge_pages = mapping.size() / HUGE_PAGE_BYTES;
    let collapsed = (0..huge_pages).map(|page| page * HUGE_PAGE_BYTES).all(|start| {
        // The kernel collapses only a range that has a page already.
        mapping.touch(start);
        mapping.advise(start..start + HUGE_PAGE_BYTES, MADV_COLLAPSE).is_ok()
    });
    if collapsed && huge_pages > 0 { PageKind::TransparentHuge } else { PageKind::Small }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// Keeps two tests apart: one maps memory in a tight loop, and could take every aligned range
    /// that the other finds.
    static ADDRESS_SPACE: Mutex<()> = Mutex::new(());

    #[test]
    fn mappings_share_bytes_and_the_size_is_fixed() {
        let segment = Segment::create(5 << 20).unwrap();
        let [first, second] = [(); 2].map(|()| Memory::map_segment(segment.as_fd()).unwrap());
        first.write(first.size() - 3, b"end");
        let mut seen = [0; 3];
        second.read((5 << 20) - 3, &mut seen);
        assert_eq!(&seen, b"end");
        assert!(rustix::fs::ftruncate(&segment, 0).is_err());
        assert!(rustix::fs::ftruncate(&segment, 6 << 20).is_err());
    }

    #[test]
    fn mappings_start_on_a_huge_page_boundary() {
        let _alone = ADDRESS_SPACE.lock();
        for len in [(3 << 20) + 4096, 4 << 20, 5 << 20] {
            let (segment, private) =
                (Segment::create(len).unwrap(), Memory::anonymous(len).unwrap());
            assert_eq!(segment.memory().address() % HUGE_PAGE_BYTES, 0);
            assert_eq!(private.address() % HUGE_PAGE_BYTES, 0);
        }
    }

    /// Most hosts reserve no huge pages, so a daemon meets this refusal for every segment.
    #[test]
    fn refused_huge_pages_leave_other_threads_memory_alone() {
        const MORE_THAN_RESERVED: usize = 1 << 40;
        let _alone = ADDRESS_SPACE.lock();
        std::thread::scope(|scope| {
            let asking = scope.spawn(|| {
                let flags = MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
                (0..50_000).for_each(|_| assert!(create_mapped(MORE_THAN_RESERVED, flags).is_err()))
            });
            while !asking.is_finished() {
                let marked = |_| Memory::anonymous(4096).inspect(|page| page.write(0, b"mine"));
                for page in (0..1000).map(marked).collect::<io::Result<Vec<_>>>().unwrap() {
                    page.advise(0..page.size(), libc::MADV_NORMAL).expect("it is still mapped");
                    let mut seen = [0; 4];
                    page.read(0, &mut seen);
                    assert_eq!(&seen, b"mine");
                }
            }
        });
    }

    #[test]
    fn a_file_that_could_shrink_is_not_mapped() {
        let file = rustix::fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&file, 4096).unwrap();
        assert!(Memory::map_segment(file.as_fd()).unwrap_err().to_string().contains("not sealed"));
    }
}
