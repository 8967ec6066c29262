// One core: the kernel issues instructions to pipes, and each pipe runs until it meets a wait.
#pragma once

#include "cube.hpp"
#include "vector.hpp"

namespace sim {

class Core : Port {
public:
    Storage storage;
    Cube cube{storage};
    Site removed{"", 0};

    // Runs one block of a kernel, and throws the first rule that it breaks.
    void run(uint32_t index, void (*kernel)(Port*, const void*), const void* closure)
    {
        block = index;
        isVector = false;
        for (subblock = 0; subblock < (isVector ? 2 : 1); ++subblock) {
            run_once(kernel, closure);
        }
    }

private:
    Vector vector{storage};
    std::vector<Instruction> stalled[kPipes]; // each starts with a wait
    Site current;
    bool broken;
    bool hasCachedStores;
    uint32_t nowhere; // what the scalar unit reaches after a violation
    Violation first;

    void run_once(void (*kernel)(Port*, const void*), const void* closure)
    {
        storage.reset();
        for (auto& queue : stalled) {
            queue.clear();
        }
        broken = hasCachedStores = false;
        control = kHf32 | kSaturateIntegers;
        issue = [](Port* port, const Instruction* instruction) { static_cast<Core*>(port)->accept(*instruction); };
        reach = [](Port* port, uintptr_t address, bool writes) {
            return static_cast<Core*>(port)->scalar(address, writes);
        };
        kernel(this, closure);
        if (broken) {
            throw first;
        }
        for (const auto& queue : stalled) {
            if (!queue.empty()) {
                const Instruction& wait = queue.front();
                violate("endless wait: flag %s->%s %d at %s:%d is never set", kPipeNames[wait.source],
                        kPipeNames[wait.target], wait.id, file_name(wait.site), wait.site.line);
            }
        }
        if (hasCachedStores) {
            violate("cached store: the kernel ends without writing its scalar stores back");
        }
        storage.order.check_drained();
    }

    void* scalar(uintptr_t address, bool writes)
    {
        try {
            if (!broken) {
                check_multiple("a scalar's address", address, 4);
                hasCachedStores |= writes;
                Memory& memory = *storage.memory;
                return writes ? memory.write(address, 4) : const_cast<uint8_t*>(memory.read(address, 4));
            }
        } catch (const Violation& violation) {
            broken = true;
            snprintf(first.text, sizeof first.text, "%.300s (the scalar unit of core %u)", violation.text, block);
        }
        nowhere = 0;
        return &nowhere;
    }

    static pipe_t pipe_of(const Instruction& in)
    {
        switch (in.op) {
        case Op::Set: return in.source;
        case Op::Wait:
        case Op::Barrier: return in.target;
        case Op::WriteBack: return PIPE_S;
        case Op::Load: return PIPE_MTE2;
        case Op::Store: return in.a.buffer == Buffer::L0C ? PIPE_FIX : PIPE_MTE3;
        case Op::Extract:
        case Op::Move: return PIPE_MTE1;
        case Op::Matmul:
        case Op::MatmulAcc:
        case Op::MatmulBias: return PIPE_M;
        default: return PIPE_V;
        }
    }

    // No exception may unwind through the kernel, so after a violation it runs on without effect.
    void accept(const Instruction& in)
    {
        if (broken || (in.site.line == removed.line && strcmp(file_name(in.site), removed.file) == 0)) {
            return;
        }
        try {
            current = in.site;
            const pipe_t pipe = pipe_of(in);
            if (pipe == PIPE_M || pipe == PIPE_V || in.op == Op::Store) {
                check_modes(control);
            }
            if (!stalled[pipe].empty() || !execute(in)) {
                stalled[pipe].push_back(in);
            } else if (in.op == Op::Set) {
                resume();
            }
        } catch (const Violation& violation) {
            broken = true;
            snprintf(first.text, sizeof first.text, "%.300s (%s:%d, core %u)", violation.text, file_name(current),
                     current.line, block);
        }
    }

    void resume()
    {
        for (bool moved = true; moved;) {
            moved = false;
            for (auto& queue : stalled) {
                size_t done = 0;
                while (done < queue.size() && execute(queue[done])) {
                    ++done;
                }
                queue.erase(queue.begin(), queue.begin() + done);
                moved |= done > 0;
            }
        }
    }

    // Returns false for a wait whose flag is not set yet.
    bool execute(const Instruction& in)
    {
        Order& order = storage.order;
        current = in.site;
        if (in.op == Op::Wait && !order.is_set(in)) {
            return false;
        }
        const pipe_t pipe = pipe_of(in);
        order.begin(pipe, in.site);
        switch (in.op) {
        case Op::Set: order.set(in); break;
        case Op::Wait: order.wait(in); break;
        case Op::Barrier:
            if (pipe == PIPE_S) {
                violate("unsupported: a barrier on the scalar pipe is a hardware error");
            }
            order.barrier(pipe);
            break;
        case Op::WriteBack: hasCachedStores = false; break;
        case Op::Gather: vector.gather(in); break;
        case Op::Load: in.to.buffer == Buffer::L1 ? cube.load(in) : vector.transfer(in); break;
        case Op::Store: pipe == PIPE_FIX ? cube.store(in) : vector.transfer(in); break;
        case Op::Extract: cube.extract(in); break;
        case Op::Move: cube.move_bias(in); break;
        default: pipe == PIPE_M ? cube.multiply(in) : vector.compute(in);
        }
        return true;
    }
};

} // namespace sim
