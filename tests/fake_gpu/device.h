// A GPU for tests. Its streams run on threads, late by seeded delays, and the host cannot follow
// its addresses. Files beside the library steer it, so that a test can steer a child process too:
//
//   fail-CALL     CALL fails                  corrupt-CALL  CALL succeeds, and copies nothing
//   slow-CALL     CALL takes 30 ms longer     pin-limit     the bytes that may be pinned
//   slow-pieces   a batch is slow by its length
//   stall-CALL    CALL waits until the file is gone
//   pin-cost      the GPU's bytes that each pinned page of 4 KiB takes: 8 unless it is set
//   gpus, version, total-bytes                calls         is written: what was called
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

typedef unsigned long long u64;

namespace {

enum Code {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    NO_CONTEXT = 201,
    ILLEGAL_ADDRESS = 700,
    UNKNOWN = 999,
};

// A device address is a host address with one of these set, which no CPU will follow.
const u64 OWN = 1ull << 60, PINNED = 1ull << 61;

char* backing(u64 address) { return (char*)(address & ~(OWN | PINNED)); }

std::string control(const std::string& name) {
    static const std::string& folder = *new std::string([] {
        Dl_info info;
        dladdr((void*)&backing, &info);
        std::string file = info.dli_fname;
        return file.substr(0, file.rfind('/') + 1);
    }());
    return folder + name;
}

bool is_set(const std::string& name) { return access(control(name).c_str(), F_OK) == 0; }

u64 setting(const std::string& name, u64 fallback) {
    u64 value;
    return std::ifstream(control(name)) >> value ? value : fallback;
}

void note(const std::string& line) {
    std::ofstream(control("calls"), std::ios::app) << line + "\n";
}

// The device addresses that are valid. Never destroyed, since streams can outlive main.
class AddressSpace {
    std::mutex lock;
    std::map<u64, u64> ranges;

   public:
    // An adopted tensor is freed without notice, so its ranges go when their memory is used again.
    void add(u64 address, u64 len) {
        std::lock_guard guard(lock);
        ranges.erase(ranges.lower_bound(address), ranges.lower_bound(address + len));
        ranges[address] = len;
    }

    // Returns its length, or 0 if nothing starts there.
    u64 remove(u64 address) {
        std::lock_guard guard(lock);
        auto range = ranges.extract(address);
        return range ? range.mapped() : 0;
    }

    // Within one range: a real driver refuses a copy that spans two.
    bool has(u64 address, u64 len) {
        std::lock_guard guard(lock);
        auto after = ranges.upper_bound(address);
        return after != ranges.begin() && (--after, address + len <= after->first + after->second);
    }

    // A kernel sees no boundary between ranges that touch.
    bool covers(u64 address, u64 len) {
        std::lock_guard guard(lock);
        for (u64 end = address + len; address < end;) {
            auto range = ranges.upper_bound(address);
            if (range == ranges.begin()) return false;
            --range;
            if (range->first + range->second <= address) return false;
            address = range->first + range->second;
        }
        return true;
    }
}& space = *new AddressSpace;

struct Fault {};
std::atomic<bool> faulted;

char* reach(u64 address, u64 len) {
    if (!space.covers(address, len)) throw Fault();
    return backing(address);
}

class Stream {
    std::mutex lock;
    std::condition_variable changed;
    std::deque<std::function<void()>> queue;
    bool closing = false;

    void run(unsigned seed) {
        std::mt19937 random(seed);
        for (std::unique_lock guard(lock);; guard.lock()) {
            bool was_idle = queue.empty();
            changed.wait(guard, [&] { return closing || !queue.empty(); });
            if (queue.empty()) break;
            auto work = std::move(queue.front());
            queue.pop_front();
            guard.unlock();
            if (was_idle || random() % 256 == 0) usleep(random() % 500);
            try {
                work();
            } catch (Fault) {
                faulted = true;
                note("fault");
            }
        }
    }

   public:
    Stream() {
        static std::atomic<unsigned> seeds;
        std::thread([this, seed = ++seeds] { run(seed), delete this; }).detach();
    }

    void push(std::function<void()> work) {
        std::lock_guard guard(lock);
        queue.push_back(std::move(work));
        changed.notify_one();
    }

    // Ready once all that is queued so far has run.
    std::shared_future<void> mark() {
        auto reached = std::make_shared<std::promise<void>>();
        std::shared_future<void> future = reached->get_future();
        push([reached] { reached->set_value(); });
        return future;
    }

    // Work that is queued still runs.
    void close() {
        std::lock_guard guard(lock);
        closing = true;
        changed.notify_one();
    }
};

// The product's kernels, compiled for the host. Their threads run one after another.
struct Index {
    unsigned x;
};
thread_local Index gridDim, blockDim, blockIdx, threadIdx;

template <class T>
T* at(u64 address, u64 count) {
    return (T*)(threadIdx.x == 0 ? reach(address, count * sizeof(T)) : backing(address));
}

}  // namespace

#define KERNELS_ON_HOST
#define __device__ static
#define __global__
#include "../../kvcache/transfer/src/gpu/kernels.cu"
