// Reduces sources in order, where some hold partial results that are wider than the type.
#pragma once

#include <span>

#include "numeric/types.h"

namespace tutti::cluster {

struct Operand {
  std::byte* address;
  bool wide;
};

struct Folding {
  DataType type;
  ReduceOp op;
  std::span<const Operand> sources;
  Operand destination;
  std::size_t elements;
  const ScalarBits* factors;
  int divisor;
};

void fold(const Folding& folding);

}  // namespace tutti::cluster
