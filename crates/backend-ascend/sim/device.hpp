// A simulated device: its streams, its events and the work queued on them.
//
// Work runs as late as the program allows, when something waits for it. A host that forgets to
// wait therefore always meets the consequence.
#pragma once

#include <memory>
#include <mutex>

#include "core.hpp"

namespace sim {

// ACL's error codes.
constexpr int kInvalid = 107000;
constexpr int kNoSuchDevice = 107001;
constexpr int kNoContext = 107002;
constexpr int kForeignStream = 107003;
constexpr int kOutsideGraph = 107024;
constexpr int kStreamCaptured = 107027;
constexpr int kNotDuringCapture = 107030;
constexpr int kOutOfMemory = 207001;
constexpr int kTimeout = 507014;
constexpr int kException = 507015;

// Failures that can be injected, numbered as `Fault` in src/sim.rs.
enum Fault {
    kNoMemory, kKernelException, kKernelTimeout, kLaunchRefused, kReluDropsNan, kWrongSum, kNanFaults, kFaults
};

struct Failure {
    int code;
    Violation reason;
};

constexpr Failure kCaptured = {kStreamCaptured, {"a stream that is being captured cannot be waited for"}};

struct Device;
struct Stream;

// A point in a stream: after its first `count` tasks.
struct Mark {
    Stream* stream;
    uint64_t count;
};

struct Task {
    Mark after; // for a task that waits for an event
    uint32_t blocks;
    void (*kernel)(Port*, const void*);
    std::vector<uint64_t> closure;
    std::vector<uintptr_t> pointers;
};

struct Stream : StreamPort {
    Device* device;
    std::vector<Task> tasks;
    uint64_t finished = 0;
    Failure failure = {}; // reported by the next wait
    bool capturing = false;
    std::vector<Task> graph; // what its last capture recorded
};

struct Device {
    std::mutex mutex;
    char name[32] = {};
    int64_t cubeCores = 0, l2Bytes = 0;
    size_t capacity = 0;
    int references = 0;
    Memory memory;
    std::vector<Stream*> streams;
    std::vector<Mark*> events;
    std::unique_ptr<Core> core;
    int64_t countdown[kFaults] = {-1, -1, -1, -1, -1, -1, -1}; // successes before each fault; negative: never
    char removedFile[32] = {};                                 // a line of kernel source that does nothing
    int removedLine = 0;
    uint64_t launches = 0, mallocs = 0, waits = 0, violations = 0;

    bool strikes(Fault fault) { return countdown[fault] >= 0 && countdown[fault]-- == 0; }

    void refuse_during_capture(const Failure& failure) const
    {
        for (const Stream* stream : streams) {
            if (stream->capturing) {
                throw failure;
            }
        }
    }

    void run_until(Mark mark)
    {
        Stream& stream = *mark.stream;
        while (stream.finished < mark.count) {
            const Task task = std::move(stream.tasks.front());
            stream.tasks.erase(stream.tasks.begin());
            ++stream.finished;
            if (task.after.stream) {
                run_until(task.after);
            } else if (task.kernel && stream.failure.code == 0) {
                stream.failure = run(task);
            }
        }
    }

    // Waits for a stream and reports its failure, once.
    void synchronise(Stream& stream)
    {
        if (stream.capturing) {
            throw kCaptured;
        }
        run_until({&stream, stream.finished + stream.tasks.size()});
        if (const Failure failure = stream.failure; failure.code != 0) {
            stream.failure = {};
            throw failure;
        }
    }

    // A kernel's last pointer is its output, the only one that a reader races with.
    void check_idle(const Allocation& allocation, const char* action, bool reading)
    {
        for (const Stream* stream : streams) {
            for (const Task& task : stream->tasks) {
                for (const uintptr_t& pointer : task.pointers) {
                    if (allocation.holds(pointer) && (!reading || &pointer == &task.pointers.back())) {
                        violate("race: %s does not wait, and a queued kernel uses this allocation", action);
                    }
                }
            }
        }
    }

private:
    Failure run(const Task& task)
    {
        if (strikes(kKernelException)) {
            return {kException, {"injected kernel fault"}};
        }
        if (strikes(kKernelTimeout)) {
            return {kTimeout, {"injected timeout"}};
        }
        if (!core) {
            core.reset(new Core);
        }
        core->storage.memory = &memory;
        core->cube.reluDropsNan = countdown[kReluDropsNan] >= 0;
        core->cube.nanFaults = countdown[kNanFaults] >= 0;
        core->cube.wrongSum = strikes(kWrongSum);
        core->removed = Site(removedFile, removedLine);
        try {
            for (uint32_t block = 0; block < task.blocks; ++block) {
                core->run(block, task.kernel, task.closure.data());
            }
            return {};
        } catch (const Violation& violation) {
            ++violations;
            return {strncmp(violation.text, "endless", 7) == 0 ? kTimeout : kException, violation};
        }
    }
};

} // namespace sim
