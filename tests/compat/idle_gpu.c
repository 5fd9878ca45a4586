// NVIDIA's two libraries as a dry run finds them: NVML names eight GPUs, and the driver has none.
// IDLE_GPU_MAJOR is their compute capability. A driver that could see a GPU ends the process.
#include <stdio.h>
#include <stdlib.h>

enum { NO_DEVICE = 100 };

static int major(void) { return atoi(getenv("IDLE_GPU_MAJOR")); }

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 8, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *gpu) { return *gpu = index + 1, 0; }
int nvmlDeviceGetCudaComputeCapability(size_t gpu, int *high, int *low) {
    return *high = major(), *low = 0, 0;
}
int nvmlDeviceGetName(size_t gpu, char *name, unsigned size) {
    return snprintf(name, size, major() == 9 ? "NVIDIA H100 80GB HBM3" : "NVIDIA B200"), 0;
}
int nvmlDeviceGetMemoryInfo(size_t gpu, unsigned long long *total) {
    return *total = (major() == 9 ? 80ull : 180ull) << 30, 0;
}

static int no_device(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return NO_DEVICE;
    fputs("the GPUs are not hidden from the driver\n", stderr);
    abort();
}

// CUDA's runtime starts with these.
int cuInit(unsigned flags) { return no_device(); }
int cuDriverGetVersion(int *version) { return no_device(); }
int cuGetProcAddress_v2(void) { return no_device(); }

// vLLM's kernels link to these.
int cuPointerGetAttribute(void) { return NO_DEVICE; }
int cuTensorMapEncodeTiled(void) { return NO_DEVICE; }
