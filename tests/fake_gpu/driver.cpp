// The C interface of a fake CUDA driver, or with -DHIP of a fake HIP runtime. For tests only.
#include "device.h"

#ifdef HIP
#define CALL(cuda, hip) extern "C" __attribute__((visibility("default"))) int hip
const bool IS_HIP = true;
#else
#define CALL(cuda, hip) extern "C" __attribute__((visibility("default"))) int cuda
const bool IS_HIP = false;
#endif

namespace {

typedef std::shared_future<void> Event;

struct Allocation {
    int file;
};

thread_local bool has_context;
thread_local int last_error;
std::atomic<u64> pinned_bytes, device_bytes;

u64 version() { return setting("version", IS_HIP ? 70100000 : 12080); }

int fail(int code) { return last_error = code; }

int refusal(const std::string& call, bool needs_context) {
    if (IS_HIP && last_error != OK) note("uncleared error");
    if (needs_context && !has_context) return fail(NO_CONTEXT);
    return is_set("fail-" + call) ? fail(UNKNOWN) : OK;
}
#define ENTER(call) \
    if (int code = refusal(call, true)) return code
#define ENTER_ANYWHERE(call) \
    if (int code = refusal(call, false)) return code

void queue(Stream* stream, const std::string& call, std::function<void()> work) {
    if (is_set("slow-" + call)) stream->push([] { usleep(30000); });
    if (is_set("stall-" + call)) {
        stream->push([call] {
            while (is_set("stall-" + call)) usleep(1000);
        });
    }
    if (!is_set("corrupt-" + call)) stream->push(std::move(work));
}

// Host memory is checked only if it was pinned when the copy was queued, and must still be.
struct Copy {
    u64 target, source, len;

    bool resolve() {
        for (u64* side : {&target, &source}) {
            if (*side & PINNED) return false;  // That address is for kernels.
            if (space.has(*side | PINNED, 1)) *side |= PINNED;
            if (*side & (OWN | PINNED) && !space.has(*side, len)) return false;
        }
        return true;
    }

    void operator()() const {
        auto side = [&](u64 at) { return at & (OWN | PINNED) ? reach(at, len) : (char*)at; };
        memmove(side(target), side(source), len);
    }
};

int copy(const char* call, Copy piece, bool to_device, bool from_device, Stream* stream) {
    ENTER(call);
    bool sides_fit = !(piece.target & OWN) != to_device && !(piece.source & OWN) != from_device;
    if (!sides_fit || !piece.resolve()) return fail(INVALID_VALUE);
    queue(stream, call, piece);
    return OK;
}

int finish(Event event) {
    event.wait();
    return faulted ? fail(ILLEGAL_ADDRESS) : OK;
}

bool take_device_bytes(u64 len) {
    return device_bytes + len <= setting("total-bytes", 4ull << 30) && (device_bytes += len, true);
}

u64 page_table_bytes(u64 pinned_len) { return pinned_len / 4096 * setting("pin-cost", 8); }

u64 map_anywhere(u64 len, int protection) {
    return (u64)mmap(nullptr, len, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

}  // namespace

CALL(cuInit, hipInit)(unsigned) {
    ENTER_ANYWHERE("init");
    return setting("gpus", 1) ? OK : fail(NO_DEVICE);
}
CALL(cuDriverGetVersion, hipRuntimeGetVersion)(int* out) { return *out = version(), OK; }
CALL(cuGetErrorName, hipDrvGetErrorName)(int code, const char** out) {
    return *out = code == OUT_OF_MEMORY ? "OUT_OF_MEMORY" : "FAKE_ERROR", OK;
}
CALL(cuDeviceGetCount, hipGetDeviceCount)(int* out) { return *out = setting("gpus", 1), OK; }
CALL(cuDeviceGet, hipDeviceGet)(int* out, int ordinal) { return *out = ordinal, OK; }
CALL(cuDeviceGetName, hipDeviceGetName)(char* out, int len, int) {
    return snprintf(out, len, "fake GPU"), OK;
}
CALL(cuDeviceGetPCIBusId, hipDeviceGetPCIBusId)(char* out, int len, int) {
    return snprintf(out, len, "FFFF:FF:00.0"), OK;
}
CALL(cuDeviceGetUuid_v2, hipDeviceGetUuid)(char* out, int device) {
    return memset(out, IS_HIP ? 'a' + device : 0xaa + 0x11 * device, 16), OK;
}
CALL(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode)(int* mode) {
    thread_local int current;
    return std::swap(*mode, current), OK;
}

#ifdef HIP
CALL(, hipSetDevice)(int) { return has_context = true, OK; }
CALL(, hipGetLastError)() {
    int code = last_error;
    return last_error = OK, code;
}
CALL(, hipGetDevicePropertiesR0600)(char* out, int) { return strcpy(out + 1160, "gfx942"), OK; }
CALL(, hiprtcCreateProgram)(void**, const char*, const char*, int, char**, char**) { return OK; }
CALL(, hiprtcCompileProgram)(void*, int, char** options) {
    return is_set("fail-compile") || strcmp(options[0], "--offload-arch=gfx942") ? 6 : OK;
}
CALL(, hiprtcGetCodeSize)(void*, size_t* out) { return *out = sizeof "kvcache_copy", OK; }
CALL(, hiprtcGetCode)(void*, char* out) { return strcpy(out, "kvcache_copy"), OK; }
CALL(, hiprtcGetProgramLogSize)(void*, size_t* out) { return *out = sizeof "told to", OK; }
CALL(, hiprtcGetProgramLog)(void*, char* out) { return strcpy(out, "told to"), OK; }
CALL(, hiprtcDestroyProgram)(void**) { return OK; }
#else
CALL(cuDevicePrimaryCtxRetain, )(u64* out, int device) { return *out = 1 + device, OK; }
CALL(cuCtxSetCurrent, )(u64 context) { return has_context = context != 0, OK; }
#endif

CALL(cuMemGetInfo_v2, hipMemGetInfo)(size_t* free, size_t* total) {
    ENTER("memory_info");
    while (is_set("stall-memory_info")) usleep(1000);
    return *total = setting("total-bytes", 4ull << 30), *free = *total - device_bytes, OK;
}
CALL(cuMemAlloc_v2, hipMalloc)(u64* out, size_t len) {
    ENTER("allocate");
    if (!take_device_bytes(len)) return fail(OUT_OF_MEMORY);
    return space.add(*out = map_anywhere(len, PROT_READ | PROT_WRITE) | OWN, len), OK;
}
CALL(cuMemFree_v2, hipFree)(u64 address) {
    ENTER("free");
    u64 len = space.remove(address);
    return device_bytes -= len, munmap(backing(address), len), OK;
}
CALL(cuMemHostRegister_v2, hipHostRegister)(u64 address, size_t len, unsigned) {
    ENTER("pin");
    if (pinned_bytes + len > setting("pin-limit", -1)) return fail(OUT_OF_MEMORY);
    if (space.has(address | PINNED, 1)) return fail(INVALID_VALUE);
    if (!take_device_bytes(page_table_bytes(len))) return fail(OUT_OF_MEMORY);
    char thread[16];
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    note("pin " + std::to_string(len) + " " + thread);
    return pinned_bytes += len, space.add(address | PINNED, len), OK;
}
CALL(cuMemHostUnregister, hipHostUnregister)(u64 address) {
    ENTER("unpin");
    u64 len = space.remove(address | PINNED);
    note(msync((void*)address, len, MS_ASYNC) == 0 ? "unpin " + std::to_string(len) : "fault");
    return pinned_bytes -= len, device_bytes -= page_table_bytes(len), OK;
}
CALL(cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer)(u64* out, u64 address, unsigned) {
    ENTER("pinned_address");
    return space.has(*out = address | PINNED, 1) ? OK : fail(INVALID_VALUE);
}

CALL(cuStreamCreate, hipStreamCreateWithFlags)(Stream** out, unsigned) {
    ENTER("stream_create");
    return *out = new Stream, OK;
}
CALL(cuStreamDestroy_v2, hipStreamDestroy)(Stream* stream) { return stream->close(), OK; }
CALL(cuStreamSynchronize, hipStreamSynchronize)(Stream* stream) { return finish(stream->mark()); }
CALL(cuStreamWaitEvent, hipStreamWaitEvent)(Stream* stream, Event* event, unsigned) {
    ENTER("stream_wait");
    return queue(stream, "stream_wait", [reached = *event] { reached.wait(); }), OK;
}
CALL(cuEventCreate, hipEventCreateWithFlags)(Event** out, unsigned) {
    ENTER("event_create");
    return *out = new Event, OK;
}
CALL(cuEventDestroy_v2, hipEventDestroy)(Event* event) { return delete event, OK; }
CALL(cuEventRecord, hipEventRecord)(Event* event, Stream* stream) {
    ENTER("event_record");
    return *event = stream->mark(), OK;
}
CALL(cuEventSynchronize, hipEventSynchronize)(Event* event) {
    ENTER("event_wait");
    return finish(*event);
}

CALL(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync)(u64 to, u64 from, size_t len, Stream* stream) {
    return copy("copy_in", {to, from, len}, true, false, stream);
}
CALL(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync)(u64 to, u64 from, size_t len, Stream* stream) {
    return copy("copy_out", {to, from, len}, false, true, stream);
}
CALL(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync)(u64 to, u64 from, size_t len, Stream* stream) {
    return copy("copy_within", {to, from, len}, true, true, stream);
}
CALL(cuMemcpyBatchAsync, hipMemcpyBatchAsync)
(u64* to, u64* from, size_t* lens, size_t count, int* order, size_t*, size_t attributes, size_t*,
 Stream* stream) {
    ENTER("batch");
    bool takes_attributes = !IS_HIP || version() >= 71300000;
    if (attributes != takes_attributes || (attributes && *order != 1)) return fail(INVALID_VALUE);
    const int FLAGS = 5, PREFER_COPY_ENGINES = 0x100;
    if (IS_HIP && attributes && order[FLAGS] != (version() >= 71600000 ? PREFER_COPY_ENGINES : 0)) {
        note("fault");  // A real one would refuse the flag, or take the model's compute units.
    }
    if (IS_HIP && count > 8192) return faulted = true, fail(ILLEGAL_ADDRESS);
    std::vector<Copy> pieces;
    for (size_t i = count; i-- > 0;) {  // A batch promises no order.
        u64 target = to[i], source = from[i];
        if (!IS_HIP) {  // CUDA takes pinned memory by its device address here.
            if (space.has(target | PINNED, 1) != bool(target & PINNED)) return fail(INVALID_VALUE);
            if (space.has(source | PINNED, 1) != bool(source & PINNED)) return fail(INVALID_VALUE);
            target &= ~PINNED, source &= ~PINNED;
        }
        pieces.push_back({target, source, lens[i]});
        if (!pieces.back().resolve()) return fail(INVALID_VALUE);
    }
    note("batch " + std::to_string(count));
    if (is_set("slow-pieces")) stream->push([count] { usleep(200 * count); });
    queue(stream, "batch", [pieces] {
        for (const Copy& piece : pieces) piece();
    });
    return OK;
}

CALL(cuModuleLoadData, hipModuleLoadData)(u64* out, const char* image) {
    ENTER("module_load");
    return *out = 1, strstr(image, "kvcache_copy") ? OK : fail(INVALID_VALUE);
}
CALL(cuModuleGetFunction, hipModuleGetFunction)(void** out, u64, const char* name) {
    return *out = strcmp(name, "kvcache_copy") ? (void*)kvcache_compute : (void*)kvcache_copy, OK;
}
CALL(cuLaunchKernel, hipModuleLaunchKernel)
(void* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
 Stream* stream, u64** arguments, void**) {
    bool copies = kernel == (void*)kvcache_copy;
    ENTER(copies ? "launch" : "compute");
    if (blocks == 0) return fail(INVALID_VALUE);
    u64 first = *arguments[0], second = *arguments[1], third = copies ? 0 : *arguments[2];
    if (copies) note("launch " + std::to_string(second));
    queue(stream, copies ? "launch" : "compute", [=] {
        gridDim.x = blocks, blockDim.x = threads;
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
                copies ? kvcache_copy(first, second) : kvcache_compute(first, second, third);
            }
        }
    });
    return OK;
}

CALL(cuMemGetAllocationGranularity, hipMemGetAllocationGranularity)(size_t* out, void*, int) {
    return *out = IS_HIP ? 4096 : 2 << 20, OK;
}
CALL(cuMemCreate, hipMemCreate)(Allocation** out, size_t len, void*, u64) {
    ENTER("create");
    *out = new Allocation{memfd_create("fake-hbm", MFD_CLOEXEC)};
    return ftruncate((*out)->file, len) == 0 ? OK : fail(OUT_OF_MEMORY);
}
CALL(cuMemRelease, hipMemRelease)(Allocation* allocation) {
    return note("release"), close(allocation->file), delete allocation, OK;
}
CALL(cuMemExportToShareableHandle, hipMemExportToShareableHandle)
(int* out, Allocation* allocation, int, u64) {
    ENTER("export");
    return *out = dup(allocation->file), OK;
}
CALL(cuMemImportFromShareableHandle, hipMemImportFromShareableHandle)
(Allocation** out, u64 argument, int) {
    ENTER("import");
    int file = IS_HIP && version() < 70100000 ? dup(*(int*)argument) : dup(argument);
    if (file < 0) return fail(INVALID_VALUE);
    if (is_set("corrupt-import")) {
        off_t len = lseek(file, 0, SEEK_END);
        close(file);
        if (ftruncate(file = memfd_create("other-hbm", MFD_CLOEXEC), len)) return fail(UNKNOWN);
    }
    return *out = new Allocation{file}, OK;
}
CALL(cuMemAddressReserve, hipMemAddressReserve)(u64* out, size_t len, size_t, u64, u64) {
    ENTER("reserve");
    return *out = map_anywhere(len, PROT_NONE) | OWN, OK;
}
CALL(cuMemAddressFree, hipMemAddressFree)(u64 address, size_t len) {
    return munmap(backing(address), len), OK;
}
CALL(cuMemMap, hipMemMap)(u64 address, size_t len, size_t, Allocation* allocation, u64) {
    ENTER("map");
    if (!take_device_bytes(len)) return fail(OUT_OF_MEMORY);
    int access = PROT_READ | PROT_WRITE;
    return mmap(backing(address), len, access, MAP_SHARED | MAP_FIXED, allocation->file, 0), OK;
}
CALL(cuMemSetAccess, hipMemSetAccess)(u64 address, size_t len, void*, size_t) {
    ENTER("allow");
    return space.add(address, len), OK;
}
CALL(cuMemUnmap, hipMemUnmap)(u64 address, size_t len) {
    return device_bytes -= len, space.remove(address), OK;
}

// For tests in Python: lets a tensor's memory stand for a GPU's, and holds up a stream.
// The memory is chunks of 2 MiB, as vLLM maps them, and the first one ends `first_len` bytes in.
CALL(fake_adopt, fake_adopt)(u64* out, u64 address, size_t len, size_t first_len) {
    *out = address | OWN;
    for (u64 start = 0, end = first_len; start < len; start = end, end += 2 << 20) {
        space.add(*out + start, std::min<u64>(end, len) - start);
    }
    return OK;
}
CALL(fake_pause, fake_pause)(Stream* stream, unsigned microseconds) {
    return stream->push([=] { usleep(microseconds); }), OK;
}
CALL(fake_stall, fake_stall)(Stream* stream) { return queue(stream, "model", [] {}), OK; }
