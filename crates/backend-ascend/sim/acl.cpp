// The simulator's library: the ACL functions that the back end calls, and `crossgemm_sim_*`
// functions that add devices, inject failures and count what is alive.
#include <atomic>

#include "device.hpp"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace sim;

namespace {

std::mutex registry;
std::vector<Device*>& devices = *new std::vector<Device*>; // never destroyed: threads may outlive main
std::atomic<bool> initialised;

// A device is its own context.
thread_local Device* context;
thread_local Failure last;
thread_local bool hasMessage;
thread_local uint32_t lastTask;
thread_local uint64_t logLines; // that the real runtime would have written for this thread

Device* device_at(int32_t id)
{
    std::lock_guard<std::mutex> lock(registry);
    return id >= 0 && size_t(id) < devices.size() ? devices[id] : nullptr;
}

int fail(const Failure& failure)
{
    last = failure;
    hasMessage = true;
    return failure.code;
}

// Runs `body` on the calling thread's device and turns what it throws into an error code.
template <typename Body>
int in_context(Body body)
{
    if (!context) {
        return fail({kNoContext, {"no context: this thread has not called aclrtSetCurrentContext"}});
    }
    std::lock_guard<std::mutex> lock(context->mutex);
    if (context->references == 0) {
        return fail({kNoContext, {"no context: this thread's device has been reset"}});
    }
    try {
        body(*context);
        return 0;
    } catch (const Failure& failure) {
        return fail(failure);
    } catch (const Violation& violation) {
        ++context->violations;
        return fail({kInvalid, violation});
    } catch (const std::bad_alloc&) {
        return fail({kOutOfMemory, {"the host is out of memory"}});
    }
}

template <typename T>
size_t index_of(const std::vector<T*>& list, const void* handle, const Failure& missing)
{
    for (size_t i = 0; i < list.size(); ++i) {
        if (list[i] == handle) {
            return i;
        }
    }
    throw missing;
}

constexpr Failure kNotOurStream = {kForeignStream, {"the stream is not in the current context"}};
constexpr Failure kNotOurEvent = {kInvalid, {"the event is not in the current context"}};
constexpr Failure kBlocksCapture = {kNotDuringCapture, {"a call that blocks is made during a capture"}};
constexpr Failure kNotADevice = {kNoSuchDevice, {"no such device, or aclInit has not been called"}};

Stream& stream_of(Device& d, void* handle) { return *d.streams[index_of(d.streams, handle, kNotOurStream)]; }
Mark& event_of(Device& d, void* handle) { return *d.events[index_of(d.events, handle, kNotOurEvent)]; }

// A launch returns nothing; its error waits for aclrtGetLastError.
void launch(StreamPort* handle, const Launch* launch)
{
    in_context([&](Device& device) {
        Stream& stream = stream_of(device, static_cast<Stream*>(handle));
        check_range("the block count", launch->blocks, 1, 65535);
        if (device.strikes(kLaunchRefused)) {
            throw Failure{kInvalid, {"injected launch failure"}};
        }
        Task task = {{}, launch->blocks, launch->run, std::vector<uint64_t>(launch->closureBytes / 8 + 1), {}};
        memcpy(task.closure.data(), launch->closure, launch->closureBytes);
        for (size_t i = 0; i < launch->pointerCount; ++i) {
            task.pointers.push_back(uintptr_t(launch->pointers[i]));
        }
        (stream.capturing ? stream.graph : stream.tasks).push_back(std::move(task));
        ++device.launches;
        ++lastTask;
    });
}

} // namespace

// Only the first call's settings count.
EXPORT int aclInit(const char*)
{
    return initialised.exchange(true) ? 100002 : 0;
}

EXPORT const char* aclGetRecentErrMsg()
{
    const bool had = hasMessage;
    hasMessage = false;
    return had ? last.reason.text : nullptr;
}

EXPORT int aclrtGetLastError(int)
{
    ++logLines;
    const int code = last.code;
    last.code = 0;
    return code;
}

EXPORT int aclrtGetThreadLastTaskId(uint32_t* id)
{
    *id = lastTask;
    return 0;
}

EXPORT int aclrtGetVersion(int32_t* major, int32_t* minor, int32_t* patch)
{
    *major = *minor = *patch = 0;
    return 0;
}

EXPORT int aclrtGetDeviceCount(uint32_t* count)
{
    std::lock_guard<std::mutex> lock(registry);
    *count = devices.size();
    return 0;
}

EXPORT int aclrtSetDevice(int32_t id)
{
    Device* device = device_at(id);
    if (!device || !initialised) {
        return fail(kNotADevice);
    }
    std::lock_guard<std::mutex> lock(device->mutex);
    ++device->references;
    context = device;
    return 0;
}

EXPORT int aclrtResetDevice(int32_t id)
{
    Device* device = device_at(id);
    if (!device) {
        return fail(kNotADevice);
    }
    std::lock_guard<std::mutex> lock(device->mutex);
    // What is still allocated stays, for crossgemm_sim_counters to report as a leak.
    if (device->references > 0 && --device->references == 0) {
        device->core.reset();
        context = context == device ? nullptr : context;
    }
    return 0;
}

EXPORT int aclrtGetCurrentContext(void** handle)
{
    return in_context([&](Device& device) { *handle = &device; });
}

EXPORT int aclrtSetCurrentContext(void* handle)
{
    if (!handle) {
        return fail({kNoContext, {"no context: the handle is null"}});
    }
    context = static_cast<Device*>(handle);
    return 0;
}

EXPORT const char* aclrtGetSocName() { return context ? context->name : nullptr; }

EXPORT int aclrtGetDeviceInfo(uint32_t id, int attribute, int64_t* value)
{
    const Device* device = device_at(id);
    if (!device) {
        return fail(kNotADevice);
    }
    if (attribute != 102 && attribute != 302) {
        return fail({kInvalid, {"the attribute is not simulated"}});
    }
    *value = attribute == 102 ? device->cubeCores : device->l2Bytes;
    return 0;
}

EXPORT int aclrtGetMemInfo(int, size_t* free, size_t* total)
{
    return in_context([&](Device& device) {
        *total = device.capacity;
        *free = device.capacity - device.memory.used;
    });
}

EXPORT int aclrtMalloc(void** pointer, size_t size, int)
{
    return in_context([&](Device& device) {
        if (size == 0) {
            violate("field limit: aclrtMalloc of 0 bytes");
        }
        if (device.strikes(kNoMemory)) {
            throw Failure{kOutOfMemory, {"injected allocation failure"}};
        }
        const uintptr_t address = size <= device.capacity - device.memory.used ? device.memory.allocate(size) : 0;
        if (address == 0) {
            throw Failure{kOutOfMemory, {"the simulated device is out of memory"}};
        }
        *pointer = reinterpret_cast<void*>(address);
        ++device.mallocs;
    });
}

EXPORT int aclrtFree(void* pointer)
{
    return in_context([&](Device& device) {
        Allocation& allocation = device.memory.span(uintptr_t(pointer), 1);
        check_range("the offset of a freed pointer", uintptr_t(pointer) - allocation.address, 0, 0);
        device.check_idle(allocation, "aclrtFree", false);
        device.memory.release(&allocation);
    });
}

EXPORT int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t size, int kind)
{
    return in_context([&](Device& device) {
        device.refuse_during_capture(kBlocksCapture);
        check_range("aclrtMemcpy's kind", kind, 1, 2);
        check_range("aclrtMemcpy's size", size, 1, capacity);
        const bool upload = kind == 1;
        if (device.memory.find(uintptr_t(upload ? from : to))) {
            violate("host use of device memory: aclrtMemcpy's host side is a device address");
        }
        const uintptr_t address = uintptr_t(upload ? to : from);
        Allocation& allocation = device.memory.span(address, size);
        device.check_idle(allocation, "aclrtMemcpy", !upload);
        if (upload) {
            memcpy(device.memory.write(address, size), from, size);
        } else {
            memcpy(to, device.memory.read(address, size), size);
        }
    });
}

EXPORT int aclrtMemset(void* to, size_t capacity, int32_t value, size_t size)
{
    return in_context([&](Device& device) {
        device.refuse_during_capture(kBlocksCapture);
        check_range("aclrtMemset's size", size, 1, capacity);
        device.check_idle(device.memory.span(uintptr_t(to), size), "aclrtMemset", false);
        memset(device.memory.write(uintptr_t(to), size), value, size);
    });
}

EXPORT int aclrtCreateStream(void** handle)
{
    return in_context([&](Device& device) {
        device.streams.push_back(new Stream{{launch}, &device});
        *handle = device.streams.back();
    });
}

EXPORT int aclrtDestroyStream(void* handle)
{
    return in_context([&](Device& device) {
        const size_t index = index_of(device.streams, handle, kNotOurStream);
        Stream* stream = device.streams[index];
        if (!stream->tasks.empty()) {
            violate("race: a stream is destroyed with work queued");
        }
        const auto forget = [&](Mark& mark) { mark = mark.stream == stream ? Mark{} : mark; };
        for (Mark* event : device.events) {
            forget(*event);
        }
        for (Stream* other : device.streams) {
            for (Task& task : other->tasks) {
                forget(task.after);
            }
        }
        device.streams.erase(device.streams.begin() + index);
        delete stream;
    });
}

EXPORT int aclrtSynchronizeStream(void* handle)
{
    return in_context([&](Device& device) {
        ++device.waits;
        device.synchronise(stream_of(device, handle));
    });
}

EXPORT int aclrtSynchronizeDevice()
{
    return in_context([&](Device& device) {
        ++device.waits;
        device.refuse_during_capture(kCaptured);
        // Newest first, against the order in which programs tend to use their streams.
        for (size_t i = device.streams.size(); i-- > 0;) {
            Stream* stream = device.streams[i];
            device.run_until({stream, stream->finished + stream->tasks.size()});
        }
        for (Stream* stream : device.streams) {
            device.synchronise(*stream);
        }
    });
}

EXPORT int aclrtCreateEventExWithFlag(void** handle, uint32_t)
{
    return in_context([&](Device& device) {
        device.events.push_back(new Mark{});
        *handle = device.events.back();
    });
}

EXPORT int aclrtDestroyEvent(void* handle)
{
    return in_context([&](Device& device) {
        const size_t index = index_of(device.events, handle, kNotOurEvent);
        delete device.events[index];
        device.events.erase(device.events.begin() + index);
    });
}

EXPORT int aclrtRecordEvent(void* event, void* handle)
{
    return in_context([&](Device& device) {
        Stream& stream = stream_of(device, handle);
        event_of(device, event) = {&stream, stream.finished + stream.tasks.size()};
    });
}

EXPORT int aclrtStreamWaitEvent(void* handle, void* event)
{
    return in_context([&](Device& device) {
        Stream& stream = stream_of(device, handle);
        if (stream.capturing) {
            throw Failure{kOutsideGraph, {"the event was recorded outside the graph"}};
        }
        stream.tasks.push_back({event_of(device, event)});
    });
}

EXPORT int aclmdlRICaptureGetInfo(void* handle, int* status, void** graph)
{
    return in_context([&](Device& device) {
        Stream& stream = stream_of(device, handle);
        *status = stream.capturing;
        *graph = &stream.graph;
    });
}

// Begins a stream's capture (0), ends it (1), or queues what it recorded (2).
EXPORT void crossgemm_sim_graph(Stream* stream, int action)
{
    std::lock_guard<std::mutex> lock(stream->device->mutex);
    stream->capturing = action == 0;
    if (action == 0) {
        stream->graph.clear();
    } else if (action == 2) {
        stream->tasks.insert(stream->tasks.end(), stream->graph.begin(), stream->graph.end());
    }
}

// Returns the new device's id.
EXPORT int32_t crossgemm_sim_add_device(const char* name, int64_t cubeCores, int64_t l2Bytes, size_t memoryBytes)
{
    Device* device = new Device;
    snprintf(device->name, sizeof device->name, "%s", name);
    device->cubeCores = cubeCores;
    device->l2Bytes = l2Bytes;
    device->capacity = memoryBytes;
    std::lock_guard<std::mutex> lock(registry);
    devices.push_back(device);
    return devices.size() - 1;
}

// Makes a fault strike once, after `successes` chances have passed.
EXPORT void crossgemm_sim_inject(int32_t id, int32_t fault, int64_t successes)
{
    if (Device* device = device_at(id); device && fault >= 0 && fault < kFaults) {
        std::lock_guard<std::mutex> lock(device->mutex);
        device->countdown[fault] = successes;
    }
}

// Drops every instruction that comes from one line of a kernel, as if that line had been deleted.
EXPORT void crossgemm_sim_remove_line(int32_t id, const char* file, int line)
{
    if (Device* device = device_at(id)) {
        std::lock_guard<std::mutex> lock(device->mutex);
        snprintf(device->removedFile, sizeof device->removedFile, "%s", file);
        device->removedLine = line;
    }
}

// Fills in `Counters` of src/tests/mod.rs.
EXPORT void crossgemm_sim_counters(int32_t id, uint64_t* counters)
{
    if (Device* d = device_at(id)) {
        std::lock_guard<std::mutex> lock(d->mutex);
        const uint64_t values[] = {uint64_t(d->references), d->memory.allocations.size(), d->streams.size(),
                                   d->events.size(), d->violations, d->launches, d->mallocs, d->waits, logLines};
        memcpy(counters, values, sizeof values);
    }
}
