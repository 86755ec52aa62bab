#include "array_sizes.h"

#include <algorithm>

namespace tutti::runtime {
namespace {

size_t bitsPerElement(CUarray_format format, unsigned channels) {
  const auto isAmong = [&](CUarray_format first, CUarray_format last) { return format >= first && format <= last; };
  if (format == CU_AD_FORMAT_UNSIGNED_INT32 || format == CU_AD_FORMAT_SIGNED_INT32 || format == CU_AD_FORMAT_FLOAT)
    return size_t{32} * channels;
  if (format == CU_AD_FORMAT_UNSIGNED_INT16 || format == CU_AD_FORMAT_SIGNED_INT16 || format == CU_AD_FORMAT_HALF ||
      isAmong(CU_AD_FORMAT_UNORM_INT16X1, CU_AD_FORMAT_UNORM_INT16X4) ||
      isAmong(CU_AD_FORMAT_SNORM_INT16X1, CU_AD_FORMAT_SNORM_INT16X4))
    return size_t{16} * channels;
  if (isAmong(CU_AD_FORMAT_BC1_UNORM, CU_AD_FORMAT_BC1_UNORM_SRGB) ||
      isAmong(CU_AD_FORMAT_BC4_UNORM, CU_AD_FORMAT_BC4_SNORM))
    return 4;
  if (isAmong(CU_AD_FORMAT_BC1_UNORM, CU_AD_FORMAT_BC7_UNORM_SRGB)) return 8;
  return size_t{8} * channels;  // Exact for the 8-bit formats, and within a factor of three for those of video.
}

}  // namespace

size_t bytesOfArray(const CUDA_ARRAY3D_DESCRIPTOR& array, unsigned levels) {
  // The memory of these comes from cuMemCreate.
  if ((array.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  const bool depthCountsLayers = (array.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  const size_t longest = std::max({array.Width, array.Height, depthCountsLayers ? 0 : array.Depth});
  size_t elements = 0;
  // Each level halves the sides of the one before. The driver makes at least one, and none after a single element.
  for (unsigned level = 0; level < std::clamp(levels, 1U, 64U) && (longest >> level) != 0; ++level) {
    const auto side = [](size_t length) { return std::max<size_t>(length, 1); };
    elements += side(array.Width >> level) * side(array.Height >> level) *
                side(depthCountsLayers ? array.Depth : array.Depth >> level);
  }
  return elements * bitsPerElement(array.Format, array.NumChannels) / 8;
}

}  // namespace tutti::runtime
