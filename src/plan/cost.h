// A rough model of how long a call takes: a latency, and the bytes that pass through the narrowest resource.
#pragma once

#include "plan/call.h"
#include "plan/layout.h"

namespace tutti {

double estimateMicroseconds(const Shape& shape, const Layout& layout);

}  // namespace tutti
