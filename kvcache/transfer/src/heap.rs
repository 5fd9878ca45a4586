//! Tunes the C library's allocator.

/// Makes glibc keep large freed buffers, for a process that keeps allocating and freeing
/// block-sized ones. By default glibc returns them to the kernel, and faulting them in again costs
/// more than filling them.
pub fn keep_freed_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set thresholds, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}
