// The scalar conversions against those in CUDA's headers, which run on the host. No GPU is needed.
#include <gtest/gtest.h>

#if defined(TUTTI_TEST_CUDA_HEADERS)

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "numeric/formats.h"
#include "oracle.h"

namespace tutti::test {
namespace {

float cudaWiden(Float16 value) { return __half2float(__half_raw{value.bits}); }
float cudaWiden(Bfloat16 value) { return __bfloat162float(__nv_bfloat16_raw{value.bits}); }
float cudaWiden(Float8E4M3 value) { return __half2float(__nv_cvt_fp8_to_halfraw(value.bits, __NV_E4M3)); }
float cudaWiden(Float8E5M2 value) { return __half2float(__nv_cvt_fp8_to_halfraw(value.bits, __NV_E5M2)); }

template <class F>
std::uint32_t cudaNarrow(float value) {
  if constexpr (std::is_same_v<F, Float16>) {
    return static_cast<__half_raw>(__float2half_rn(value)).x;
  } else if constexpr (std::is_same_v<F, Bfloat16>) {
    return static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(value)).x;
  } else if constexpr (std::is_same_v<F, Float8E4M3>) {
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
  } else {
    // The one deliberate difference from __NV_SATFINITE: an infinity stays infinite.
    return __nv_cvt_float_to_fp8(value, std::isinf(value) ? __NV_NOSAT : __NV_SATFINITE, __NV_E5M2);
  }
}

template <class F>
class CudaFormats : public testing::Test {};

using NarrowFloats = testing::Types<Float16, Bfloat16, Float8E4M3, Float8E5M2>;
TYPED_TEST_SUITE(CudaFormats, NarrowFloats);

TYPED_TEST(CudaFormats, WidenEveryEncodingAlike) {
  for (std::uint32_t code = 0; code < 1U << 8 * sizeof(TypeParam); ++code) {
    const auto value = fromCode<TypeParam>(code);
    ASSERT_PRED2(sameValue, widen(value), cudaWiden(value)) << std::hex << code;
  }
}

TYPED_TEST(CudaFormats, NarrowAlikeAtEveryBoundaryAndBetween) {
  constexpr std::uint32_t kPrimeStride = 4099;
  auto floats = oracleFor(TypeParam{}).boundaries();
  for (std::uint32_t bits = 0; bits < 0x80000000; bits += kPrimeStride) floats.push_back(bits);
  for (const std::uint32_t magnitude : floats) {
    for (const std::uint32_t bits : {magnitude, magnitude | 0x80000000}) {
      const auto value = std::bit_cast<float>(bits);
      ASSERT_EQ(narrow<TypeParam>(value).bits, cudaNarrow<TypeParam>(value)) << std::hex << bits;
    }
  }
}

}  // namespace
}  // namespace tutti::test

#else

TEST(CudaFormats, ConvertAlike) { GTEST_SKIP() << "this build has no CUDA headers to compare with"; }

#endif
