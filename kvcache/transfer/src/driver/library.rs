//! A shared library, loaded at run time and never unloaded.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug)]
pub struct Library(usize);

impl Library {
    pub fn open(path: &Path) -> Result<Self, String> {
        let name = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the name is a C string. Loading runs the library's initialisers, and a GPU driver
        // is trusted.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if !handle.is_null() {
            return Ok(Self(handle as usize));
        }
        // SAFETY: after a failure `dlerror` gives this thread a C string, which we copy at once.
        Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned())
    }

    /// The file of a library that this process has mapped, whose name starts with `prefix`.
    pub fn mapped(prefix: &str) -> Option<PathBuf> {
        let maps = std::fs::read("/proc/self/maps").ok()?;
        let files = maps.split(|&byte| byte == b'\n').filter_map(|line| {
            Some(Path::new(OsStr::from_bytes(&line[line.iter().position(|&byte| byte == b'/')?..])))
        });
        files.into_iter().find(|file| is_named(file, prefix)).map(Path::to_owned)
    }

    /// Finds a library whose name starts with `prefix`, in the folder of the library that defines
    /// `symbol`.
    pub fn find_sibling(&self, symbol: &str, prefix: &str) -> Option<PathBuf> {
        // SAFETY: all zeros is a valid `Dl_info`, and its name lasts as long as the library.
        let file = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(self.symbol(symbol)? as *const _, &mut info) == 0 {
                return None;
            }
            Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
        };
        let files = file.parent()?.read_dir().ok()?.flatten().map(|entry| entry.path());
        files.filter(|file| is_named(file, prefix)).min()
    }

    pub fn symbol(&self, name: &str) -> Option<usize> {
        let name = CString::new(name).ok().filter(|name| !name.is_empty())?;
        // SAFETY: the handle came from `dlopen`, and is never closed.
        let address = unsafe { libc::dlsym(self.0 as *mut _, name.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }

    /// # Safety
    /// `F` must be a function pointer with the symbol's signature.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller guarantees that `F` is a function pointer of the right type.
        self.symbol(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

fn is_named(file: &Path, prefix: &str) -> bool {
    file.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}
