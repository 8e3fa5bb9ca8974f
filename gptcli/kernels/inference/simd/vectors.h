// Vectors of kLanes numbers, on which the compiler provides +, *, <, ?: and so on.
//
// An instruction set's file defines three constants, includes this, writes the four functions
// declared below, and includes table.h. Everything stays in an unnamed namespace and off the standard
// library's templates, or the linker could hand AVX code to a caller on a CPU without it.
#pragma once

#include <cstring>

#include "../kernels.h"

// Arrays stay in registers only if every loop over them is unrolled.
#define UNROLLED _Pragma("GCC unroll 16")

namespace gptcli {
namespace {

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));  // four bytes a lane

constexpr Index kVectorsPerTile = kTile / kLanes;

struct QuadPair {
    Words first, second;
};

inline Floats multiply_add(Floats a, Floats b, Floats c);
inline Floats load(const Half* source);
inline void store(Half* target, Floats x);
// In each lane, `sum` plus the eight products of unsigned weight bytes and signed input bytes.
inline Ints dot(Ints sum, QuadPair weights, QuadPair input);

inline Index smaller(Index a, Index b) { return a < b ? a : b; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // b, if either is NaN
inline Floats splat(float x) { return x - Floats{}; }

template <typename Value>
inline Value read(const void* source) {
    Value value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

inline Floats load(const float* source) { return read<Floats>(source); }

// For the ends of rows: these touch only the `left` numbers that exist.
inline Floats load(const float* source, Index left, float filler = 0) {
    if (left >= kLanes) [[likely]]
        return load(source);
    float lanes[kLanes];
    for (Index i = 0; i < kLanes; i++) lanes[i] = i < left ? source[i] : filler;
    return load(lanes);
}

inline void store(float* target, Floats x, Index left = kLanes) {
    if (left >= kLanes) [[likely]] {
        std::memcpy(target, &x, sizeof x);
    } else {
        for (Index i = 0; i < left; i++) target[i] = x[i];
    }
}

inline float sum(Floats x) {
    float total = 0;
    for (Index i = 0; i < kLanes; i++) total += x[i];
    return total;
}

inline float highest(Floats x) {
    float most = x[0];
    for (Index i = 1; i < kLanes; i++) most = most > x[i] ? most : x[i];
    return most;
}

// Stores the sums of a token for the rows from `row` on, in a matrix of `rows` rows.
inline void finish(const Output& output, Index token, Index row, Index rows, Floats sums) {
    if (row >= rows) return;
    if (output.bias) sums += load(output.bias + row, rows - row);
    if (output.shifts) sums += output.shifts[token];
    store(output.data + token * output.stride + row, sums, rows - row);
}

// Decoding waits for memory, so ask for weights well before their turn. A prefetch never faults.
inline void prefetch(const void* now, Index bytes_ahead) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(now) + bytes_ahead));
}

}  // namespace
}  // namespace gptcli
