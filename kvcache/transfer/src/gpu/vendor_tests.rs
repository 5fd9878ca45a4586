//! Checks our bindings and kernels against the vendors' own headers, libraries and compilers.
//!
//! These tests need no GPU. `make test-vendor` installs the packages, and runs them.

use std::ffi::c_int;
use std::fmt::Write as _;
use std::io::Write as _;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::kernels::{PTX, SOURCE};
use crate::driver::abi::*;
use crate::driver::compiler::Compiler;
use crate::driver::library::Library;
use crate::driver::{Driver, GpuError};

const CUDA: usize = 0;
const HIP: usize = 1;

fn installed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.vendor").join(path)
}

fn library(vendor: usize) -> PathBuf {
    installed(["targets/x86_64-linux/lib/stubs/libcuda.so", "lib/libamdhip64.so"][vendor])
}

/// C++ expressions for CUDA and for HIP, and the value that we take them to have.
fn facts() -> Vec<([String; 2], usize)> {
    let constants = [
        ("CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice", NO_DEVICE),
        (
            "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP",
            "hipHostRegisterPortable | hipHostRegisterMapped",
            REGISTER_PORTABLE_MAPPED as c_int,
        ),
        ("CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking", STREAM_NON_BLOCKING as c_int),
        (
            "CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING",
            "hipEventBlockingSync | hipEventDisableTiming",
            EVENT_BLOCKING_UNTIMED as c_int,
        ),
        ("CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed", CAPTURE_RELAXED),
        (
            "CU_MEMCPY_SRC_ACCESS_ORDER_STREAM",
            "hipMemcpySrcAccessOrderStream",
            SOURCE_IN_STREAM_ORDER,
        ),
        ("CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE", "", CUDA_OVERLAP_WITH_COMPUTE as c_int),
        ("CU_MEM_ALLOCATION_TYPE_PINNED", "hipMemAllocationTypePinned", ALLOCATION_PINNED),
        (
            "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
            "hipMemHandleTypePosixFileDescriptor",
            HANDLE_FILE,
        ),
        ("CU_MEM_LOCATION_TYPE_DEVICE", "hipMemLocationTypeDevice", LOCATION_DEVICE),
        ("CU_MEM_ACCESS_FLAGS_PROT_READWRITE", "hipMemAccessFlagsProtReadWrite", ACCESS_READ_WRITE),
        (
            "CU_MEM_ALLOC_GRANULARITY_MINIMUM",
            "hipMemAllocationGranularityMinimum",
            GRANULARITY_MINIMUM,
        ),
    ];
    let fields = [
        ("emLocation, type", offset_of!(Location, kind)),
        ("emLocation, id", offset_of!(Location, id)),
        ("emcpyAttributes, srcAccessOrder", offset_of!(CopyAttributes, source_order)),
        ("emcpyAttributes, flags", offset_of!(CopyAttributes, flags)),
        ("emAllocationProp, type", offset_of!(AllocationProperties, kind)),
        ("emAllocationProp, requestedHandleTypes", offset_of!(AllocationProperties, handle_kind)),
        ("emAllocationProp, location", offset_of!(AllocationProperties, location)),
        ("emAccessDesc, location", offset_of!(Access, location)),
        ("emAccessDesc, flags", offset_of!(Access, flags)),
    ];
    let constants = constants.map(|(cuda, hip, value)| ([cuda.into(), hip.into()], value as usize));
    let fields = fields
        .map(|(field, at)| (["CUm", "hipM"].map(|start| format!("offsetof({start}{field})")), at));
    let architecture = (
        [String::new(), "offsetof(hipDeviceProp_tR0600, gcnArchName)".into()],
        offset_of!(HipProperties, architecture),
    );
    constants.into_iter().chain(fields).chain([architecture]).collect()
}

fn check_header(vendor: usize, header: &str, folder: PathBuf) {
    let mut source = format!(
        "#include <cstddef>\n#include <tuple>\n#include <{header}>\n\
         template <class R, class... A> std::tuple<A...> arguments(R (*)(A...));\n"
    );
    let mut require = |what: String| writeln!(source, "static_assert({what});").unwrap();
    for (names, shapes) in SIGNATURES.iter().filter(|(names, _)| !names[vendor].is_empty()) {
        let arguments = format!("decltype(arguments(&{}))", names[vendor]);
        require(format!("std::tuple_size_v<{arguments}> == {}", shapes.len()));
        for (index, (size, pointee)) in shapes.iter().enumerate() {
            let argument = format!("std::tuple_element_t<{index}, {arguments}>");
            require(format!("sizeof({argument}) == {size}"));
            if let Some(size) = pointee {
                require(format!("sizeof(*std::declval<{argument}>()) == {size}"));
            }
        }
    }
    for (names, value) in facts().iter().filter(|(names, _)| !names[vendor].is_empty()) {
        require(format!("({}) == {value}", names[vendor]));
    }
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-w", "-x", "c++", "-", "-I"]);
    compiler.arg(folder);
    pipe(compiler.args(["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]), &source);
}

fn pipe(command: &mut Command, input: &str) {
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
#[ignore = "needs the vendors' packages: make test-vendor"]
fn calls_structs_and_constants_match_the_headers() {
    check_header(CUDA, "cuda.h", installed("targets/x86_64-linux/include"));
    // Use HIP 7's headers, which Triton ships, because the packaged runtime is only HIP 6.
    check_header(HIP, "hip/hip_runtime_api.h", std::env::var_os("HIP_HEADERS").unwrap().into());
}

#[test]
#[ignore = "needs the vendors' packages: make test-vendor"]
fn the_libraries_have_every_symbol() {
    for vendor in [CUDA, HIP] {
        let library = Library::open(&library(vendor)).unwrap();
        for name in SIGNATURES.iter().map(|(names, _)| names[vendor]) {
            let newer = name == "hipMemcpyBatchAsync";
            assert!(name.is_empty() || newer || library.symbol(name).is_some(), "{name}");
        }
    }
}

#[test]
#[ignore = "needs the vendors' packages: make test-vendor"]
fn real_libraries_with_no_gpu_say_so() {
    let stub = Driver::open(&library(CUDA)).unwrap_err();
    assert!(matches!(stub, GpuError::Call { call: "cuInit", .. }), "{stub}");
    match Driver::open(&library(HIP)) {
        Ok(_) => assert!(Path::new("/dev/kfd").exists()),
        Err(error) => assert_eq!(error, GpuError::NoDevice(Vendor::Hip)),
    }
}

#[test]
#[ignore = "needs the vendors' packages: make test-vendor"]
fn the_kernels_compile_for_gfx942() {
    let compiler = Compiler::for_hip(Library::open(&library(HIP)).unwrap()).unwrap();
    let target = "--offload-arch=gfx942:sramecc+:xnack-";
    let image = compiler.compile(SOURCE, target).unwrap();
    let image = String::from_utf8_lossy(&image);
    for part in ["gfx942", "kvcache_copy.kd", "kvcache_compute.kd"] {
        assert!(image.contains(part), "{part}");
    }
    let error = compiler.compile("int x = oops;", target).unwrap_err();
    assert!(error.to_string().contains("oops"), "{error}");
}

#[test]
#[ignore = "needs the vendors' packages: make test-vendor"]
fn the_ptx_is_current_and_assembles_for_sm_90() {
    let library = Library::open(&installed("lib/libnvrtc.so.12")).unwrap();
    let compiler = Compiler { library, prefix: "nvrtc", output: "PTX" };
    let output = compiler.compile(SOURCE, "--gpu-architecture=compute_70").unwrap();
    let output = String::from_utf8(output).unwrap();
    // Declare an old PTX version: the kernels need nothing newer, and a driver refuses PTX that is
    // newer than itself.
    let body = &output[output.find(".target").unwrap()..].trim_end_matches(['\0', '\n']);
    let ptx = format!("// Generated from kernels.cu by `make ptx`.\n.version 7.0\n{body}\n");
    if std::env::var_os("WRITE_PTX").is_some() {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/src/gpu/kernels.ptx"), &ptx).unwrap();
    } else {
        assert!(ptx == PTX.trim_end_matches('\0'), "kernels.ptx is stale: run make ptx");
    }
    let arguments = ["--gpu-name=sm_90", "--output-file=/dev/null", "-"];
    pipe(Command::new(installed("bin/ptxas")).args(arguments), &ptx);
}
