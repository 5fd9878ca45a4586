// The GPU kernels, for CUDA and HIP alike. After a change, run `make ptx`.

typedef unsigned long long u64;

struct Piece {
    u64 source, target, len;
};

struct alignas(16) Line {
    u64 low, high;
};

// The tests compile this file for the host, where a device address is not a pointer.
#ifndef KERNELS_ON_HOST
template <class T>
__device__ T* at(u64 address, u64 /* count */) {
    return (T*)address;
}
#endif

template <class T>
__device__ void copy_items(u64 target_address, u64 source_address, u64 count) {
    T* target = at<T>(target_address, count);
    const T* source = at<T>(source_address, count);
    const u64 step = blockDim.x;
    u64 i = threadIdx.x;
    // Four reads in flight for each thread, to cover the latency of the link.
    for (; i + 3 * step < count; i += 4 * step) {
        T a = source[i], b = source[i + step], c = source[i + 2 * step], d = source[i + 3 * step];
        target[i] = a;
        target[i + step] = b;
        target[i + 2 * step] = c;
        target[i + 3 * step] = d;
    }
    for (; i < count; i += step) target[i] = source[i];
}

// Gathers or scatters: each block of threads takes whole pieces of the table.
extern "C" __global__ void kvcache_copy(u64 table, u64 count) {
    for (u64 i = blockIdx.x; i < count; i += gridDim.x) {
        const Piece piece = at<Piece>(table, count)[i];
        const bool aligned = (piece.source | piece.target) % sizeof(Line) == 0;
        const u64 lines = aligned ? piece.len / sizeof(Line) : 0;
        const u64 done = lines * sizeof(Line);
        copy_items<Line>(piece.target, piece.source, lines);
        copy_items<char>(piece.target + done, piece.source + done, piece.len - done);
    }
}

// Stands in for a model in checks and benchmarks: it reads GPU memory and computes.
extern "C" __global__ void kvcache_compute(u64 data, u64 mask, u64 rounds) {
    unsigned* words = at<unsigned>(data, mask + 1);
    const u64 threads = (u64)gridDim.x * blockDim.x;
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    unsigned sum = 0;
    for (u64 turn = 0; turn < rounds; turn++) {
        sum = sum * 31 + words[(thread + turn * threads) & mask];
    }
    // Seldom true, but the compiler cannot know that, and so keeps the loop.
    if (sum == 0x6b766361) words[0] = sum;
}
