// What a kernel compiled for the simulator hands to the simulator's library.
//
// The templates in pto/pto-inst.hpp only describe each instruction. That keeps kernels quick to
// compile, and every rule of the hardware in one place.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX };

namespace sim {

enum class Type { F16, Bf16, F32, I8, I32, U8 };
enum class Buffer { L1, L0A, L0B, L0C, BiasTable, Unified };

enum class Op {
    Set, Wait, Barrier, WriteBack,
    Load, Store, Extract, Move,
    Matmul, MatmulAcc, MatmulBias,
    Convert, Fill, Abs, Exp, Add, Sub, Mul, Div, AddRow, MulRow, AddScalar, MulScalar, MinScalar, MaxScalar,
    Gather,
};

struct Site {
    const char* file;
    int line;
    Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

struct TileInfo {
    Buffer buffer;
    Type type;
    int64_t address; // negative until TASSIGN
    int64_t rows, cols;
    int64_t validRows, validCols;
    bool fractal;   // false: plain rows
    bool byColumns; // in L1: ZN rather than NZ
    bool compact;
    bool kAligned;
};

struct GlobalInfo {
    uintptr_t address;
    Type type;
    int64_t rows, cols;
    int64_t pitch;
    bool nz; // in strips of 16 columns, which are `pitch` elements apart
};

struct Instruction {
    Op op;
    Site site;
    TileInfo to, a, b, c;
    GlobalInfo global;
    int64_t row, col; // TEXTRACT's offset
    double scalar;
    bool relu;
    pipe_t source, target; // of a flag; a barrier has only a target
    int id;
};

// One core, as the kernel running on it sees it.
struct Port {
    uint32_t block, subblock;
    bool isVector; // the kernel has asked which of its block's two vector cores it is on
    uint64_t control;
    void (*issue)(Port*, const Instruction*);
    // Where the host keeps four bytes of global memory that the scalar unit reads or writes.
    void* (*reach)(Port*, uintptr_t address, bool writes);
};

struct Launch {
    uint32_t blocks;
    void (*run)(Port*, const void* closure);
    const void* closure; // plain bytes, copied by the launch
    size_t closureBytes;
    const void* const* pointers; // the arguments that are addresses
    size_t pointerCount;
};

// Every stream starts with this, so a kernel needs no link to the simulator's library.
struct StreamPort {
    void (*launch)(StreamPort*, const Launch*);
};

} // namespace sim
