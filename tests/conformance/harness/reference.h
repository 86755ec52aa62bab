// The arithmetic that the library promises, one element at a time and with no thought for speed.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <vector>

namespace conformance {

// An element of any type, in the low bits.
using Bits = uint64_t;

enum class Op { Sum, Prod, Max, Min, Avg, PreMulHost, PreMulDevice, And, Or, Xor };

std::vector<ncclDataType_t> allTypes();
std::vector<Op> opsFor(ncclDataType_t type);
const char* nameOf(ncclDataType_t type);
const char* nameOf(Op op);
size_t widthOf(ncclDataType_t type);
bool isFloat(ncclDataType_t type);
bool isNan(ncclDataType_t type, Bits bits);
inline bool isPreMul(Op op) { return op == Op::PreMulHost || op == Op::PreMulDevice; }

// For floating-point types. Encoding rounds to nearest even.
double decode(ncclDataType_t type, Bits bits);
Bits encode(ncclDataType_t type, double value);
Bits largestFinite(ncclDataType_t type);

// Both vectors have an entry for each rank. The scalars matter to PreMulSum only. `members` are the
// job's ranks in the communicator, which give its hosts; there are none for the world.
Bits reduce(ncclDataType_t type, Op op, const std::vector<Bits>& values, const std::vector<Bits>& scalars,
            const std::vector<int>& members = {});

// Scrambles its arguments, the same way in every process.
uint64_t mix(uint64_t first, uint64_t second);
// A value near enough to others that the order of a sum and its rounding show in the result.
Bits ordinaryValue(ncclDataType_t type, uint64_t random);
// Zeros, subnormals, extremes, infinities, NaNs and arbitrary bits.
Bits awkwardValue(ncclDataType_t type, uint64_t random);

}  // namespace conformance
