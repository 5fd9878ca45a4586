//! Compiles kernels at run time. AMD needs this, because it has no portable form of a kernel like
//! NVIDIA's PTX.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null;

use super::GpuError;
use super::abi::{Code, Handle};
use super::library::Library;

type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Handle,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> Code;
type Compile = unsafe extern "C" fn(Handle, c_int, Strings) -> Code;
type Destroy = unsafe extern "C" fn(*mut Handle) -> Code;
type Size = unsafe extern "C" fn(Handle, *mut usize) -> Code;
type Fetch = unsafe extern "C" fn(Handle, *mut u8) -> Code;

pub struct Compiler {
    pub library: Library,
    /// `hiprtc` or `nvrtc`, whose calls differ only in their names.
    pub prefix: &'static str,
    /// What the calls that fetch the output name it: `Code` for hiprtc, and `PTX` for nvrtc.
    pub output: &'static str,
}

impl Compiler {
    /// Finds the compiler that belongs to this HIP runtime.
    pub fn for_hip(runtime: Library) -> Result<Self, GpuError> {
        let library = if runtime.symbol("hiprtcCreateProgram").is_some() {
            runtime
        } else {
            let path = runtime.find_sibling("hipInit", "libhiprtc.so");
            let missing = || GpuError::Compile("libhiprtc.so is not beside libamdhip64.so".into());
            Library::open(&path.ok_or_else(missing)?).map_err(GpuError::Compile)?
        };
        Ok(Self { library, prefix: "hiprtc", output: "Code" })
    }

    pub fn compile(&self, source: &str, option: &str) -> Result<Vec<u8>, GpuError> {
        let text = |text| CString::new(text).map_err(|error| GpuError::Compile(error.to_string()));
        let (source, option, mut program) = (text(source)?, text(option)?, 0);
        // SAFETY: these are the headers' signatures. Every string outlives the program, which is
        // destroyed once, after its last use.
        unsafe {
            let create: Create = self.function("CreateProgram")?;
            let compile: Compile = self.function("CompileProgram")?;
            let destroy: Destroy = self.function("DestroyProgram")?;
            let name = c"kernels.cu".as_ptr();
            self.check(create(&mut program, source.as_ptr(), name, 0, null(), null()))?;
            let result = match compile(program, 1, [option.as_ptr()].as_ptr()) {
                0 => self.fetch(program, self.output),
                code => self.fetch(program, "ProgramLog").and_then(|log| {
                    let log = String::from_utf8_lossy(&log);
                    Err(GpuError::Compile(format!("code {code}: {}", log.trim_end_matches('\0'))))
                }),
            };
            destroy(&mut program);
            result
        }
    }

    /// # Safety
    /// `program` must be live.
    unsafe fn fetch(&self, program: Handle, what: &str) -> Result<Vec<u8>, GpuError> {
        let mut len = 0;
        // SAFETY: these are the headers' signatures, and the buffer has the size that the compiler
        // gave.
        unsafe {
            self.check(self.function::<Size>(&format!("Get{what}Size"))?(program, &mut len))?;
            let mut bytes = vec![0; len + 1];
            let fetch: Fetch = self.function(&format!("Get{what}"))?;
            self.check(fetch(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }

    /// # Safety
    /// As for [`Library::function`].
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, GpuError> {
        let name = format!("{}{name}", self.prefix);
        // SAFETY: the caller guarantees that `F` is the symbol's signature.
        unsafe { self.library.function(&name) }.ok_or(GpuError::Compile(format!("no {name}")))
    }

    fn check(&self, code: Code) -> Result<(), GpuError> {
        match code {
            0 => Ok(()),
            _ => Err(GpuError::Compile(format!("{} failed with code {code}", self.prefix))),
        }
    }
}
