// The reductions one element at a time, written as docs/numerics.md states them.
#pragma once

#include <span>

#include "numeric/types.h"

namespace tutti::test {

// `values` and, for PreMulSum, `factors` hold one element a source. Bits above the element's width are ignored.
ScalarBits reduceElement(DataType type, ReduceOp op, std::span<const ScalarBits> values,
                         std::span<const ScalarBits> factors);

// The nearest element to `value`, which must be in range if the type is an integer.
ScalarBits toElement(DataType type, double value);

bool isNan(DataType type, ScalarBits element);

}  // namespace tutti::test
