#include "gpu/driver/driver.h"

namespace tutti::gpu {

Availability findDriver() { return {nullptr, "this build of Tutti has no GPU back end"}; }

}  // namespace tutti::gpu
