// The GPU's own instructions, for kernels: NVIDIA's or AMD's. Under a plain C++ compiler a block is one thread, which
// is how the tests run the very same kernels with no GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "numeric/formats.h"

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#else
#include <thread>
#endif

// ---- Threads and blocks ----

#if defined(__HIP__) || defined(__CUDACC__)
#define TUTTI_DEVICE __device__ __forceinline__
#define TUTTI_DEVICE_CALLED inline __device__ __noinline__
#define TUTTI_BLOCK_SHARED __shared__
#define TUTTI_UNROLL _Pragma("unroll")
#define TUTTI_KEEP_ROLLED _Pragma("unroll 1")

namespace tutti::gpu::device {

TUTTI_DEVICE int threadIndex() { return threadIdx.x; }
TUTTI_DEVICE int threadCount() { return blockDim.x; }
TUTTI_DEVICE int blockIndex() { return blockIdx.x; }
TUTTI_DEVICE int blockCount() { return gridDim.x; }
TUTTI_DEVICE int rowIndex() { return blockIdx.y; }
TUTTI_DEVICE int rowCount() { return gridDim.y; }
TUTTI_DEVICE int warpWidth() { return warpSize; }  // 64 on some of AMD's cards.
TUTTI_DEVICE void syncBlock() { __syncthreads(); }
TUTTI_DEVICE bool syncBlockAll(bool vote) { return __syncthreads_and(vote) != 0; }

// The failed word is across the bus, so a waiting thread reads it only now and then.
inline constexpr unsigned kPollsPerFailureCheck = 16384;

#ifdef __HIP__
TUTTI_DEVICE void relax() { __builtin_amdgcn_s_sleep(1); }
#else
TUTTI_DEVICE void relax() {}
#endif

}  // namespace tutti::gpu::device

#else
#define TUTTI_DEVICE inline
#define TUTTI_DEVICE_CALLED inline
#define TUTTI_BLOCK_SHARED
#define TUTTI_UNROLL
#define TUTTI_KEEP_ROLLED

namespace tutti::gpu::device {

struct Position {
  int block;
  int blocks;
  int row;
  int rows;
};
inline thread_local Position position;

inline int threadIndex() { return 0; }
inline int threadCount() { return 1; }
inline int blockIndex() { return position.block; }
inline int blockCount() { return position.blocks; }
inline int rowIndex() { return position.row; }
inline int rowCount() { return position.rows; }
inline int warpWidth() { return 1; }
inline void syncBlock() {}
inline bool syncBlockAll(bool vote) { return vote; }
inline void relax() { std::this_thread::yield(); }
inline constexpr unsigned kPollsPerFailureCheck = 16;  // On a busy machine each yield lasts a time slice.

}  // namespace tutti::gpu::device
#endif

// ---- Launching ----

// A kernel reads its one parameter where the launch put it. Otherwise every thread would make a copy of some KiB.
#ifdef __HIP__
#define TUTTI_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
#define TUTTI_PARAMETER(Type, name) const Type
#define TUTTI_READ_PARAMETER(Type, name) (*(const Type*)__builtin_amdgcn_kernarg_segment_ptr())
#else
#define TUTTI_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#define TUTTI_PARAMETER(Type, name) const __grid_constant__ Type name
#define TUTTI_READ_PARAMETER(Type, name) name
#endif

// ---- Memory and arithmetic ----

namespace tutti::gpu::device {

// Payload is touched once, so it should not push other data out of the caches. But a load that says so is 2% slower.
enum class Caching { Passing, Usual };

#if defined(__CUDACC__) && !defined(__HIP__)
TUTTI_DEVICE std::uint64_t loadAcquire(const std::uint64_t* word) {
  std::uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

TUTTI_DEVICE std::uint64_t loadRelaxed(const std::uint64_t* word) {
  return *static_cast<const volatile std::uint64_t*>(word);
}

TUTTI_DEVICE void storeRelease(std::uint64_t* word, std::uint64_t value) {
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

TUTTI_DEVICE void storeRelease(std::uint32_t* word, std::uint32_t value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

TUTTI_DEVICE void storeRelease(std::uint8_t* byte, std::uint8_t value) {
  asm volatile("st.release.sys.u8 [%0], %1;" : : "l"(byte), "h"(static_cast<unsigned short>(value)) : "memory");
}

TUTTI_DEVICE void storeRelaxed(std::uint32_t* word, std::uint32_t value) {
  *static_cast<volatile std::uint32_t*>(word) = value;
}

// For a store that needs no fence of its own: it follows fenceSystem(), or only has to follow loads whose values have
// been used. A release at system scope takes microseconds.
TUTTI_DEVICE void storeUnfenced(std::uint64_t* word, std::uint64_t value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

TUTTI_DEVICE void addAtomically(std::uint64_t* word, std::uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}

// It both acquires and releases, among the blocks of one GPU.
TUTTI_DEVICE std::uint64_t fetchAndAdd(std::uint64_t* word, std::uint64_t value) {
  std::uint64_t before;
  asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(word), "l"(value) : "memory");
  return before;
}

// Also keeps a later load behind an earlier store, which acquire and release do not.
TUTTI_DEVICE void fenceSystem() { __threadfence_system(); }

template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<
        Bytes == 8, unsigned long long,
        std::conditional_t<Bytes == 4, unsigned, std::conditional_t<Bytes == 2, unsigned short, unsigned char>>>>;

template <class T, Caching How = Caching::Passing>
TUTTI_DEVICE T loadPayload(const std::byte* address) {
  const auto* source = reinterpret_cast<const Word<sizeof(T)>*>(address);
  const auto word = How == Caching::Passing ? __ldcs(source) : __ldca(source);
  T value;
  memcpy(&value, &word, sizeof value);
  return value;
}

template <class T>
TUTTI_DEVICE void storePayload(std::byte* address, const T& value, Caching how = Caching::Passing) {
  Word<sizeof(T)> word;
  memcpy(&word, &value, sizeof value);
  auto* destination = reinterpret_cast<Word<sizeof(T)>*>(address);
  how == Caching::Passing ? __stcs(destination, word) : __stcg(destination, word);
}

// A NaN loses to a number, and -0 is less than +0.
template <class Real>
TUTTI_DEVICE Real lesser(Real left, Real right) {
  return fmin(left, right);
}
template <class Real>
TUTTI_DEVICE Real greater(Real left, Real right) {
  return fmax(left, right);
}

TUTTI_DEVICE float toFloat(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }
TUTTI_DEVICE float toFloat(Bfloat16 value) { return __uint_as_float(static_cast<unsigned>(value.bits) << 16); }
TUTTI_DEVICE float toFloat(Float8E4M3 value) { return __half2float(__nv_cvt_fp8_to_halfraw(value.bits, __NV_E4M3)); }
TUTTI_DEVICE float toFloat(Float8E5M2 value) { return __half2float(__ushort_as_half(value.bits << 8)); }

template <class Narrow>
TUTTI_DEVICE Narrow fromFloat(float value) {
  if constexpr (std::is_same_v<Narrow, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<Narrow, Bfloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else if constexpr (std::is_same_v<Narrow, Float8E4M3>) {
    return {__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)};
  } else {
    // The instruction saturates infinity too, which is the next code up.
    return {
        static_cast<std::uint8_t>(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2) + (isinf(value) ? 1 : 0))};
  }
}

// Two elements at once. One at a time, this type's conversions could not keep up with memory.
TUTTI_DEVICE void toFloats(const Float8E4M3* from, float* to) {
  __nv_fp8x2_storage_t both;
  memcpy(&both, from, sizeof both);
  const float2 wide = __half22float2(__nv_cvt_fp8x2_to_halfraw2(both, __NV_E4M3));
  to[0] = wide.x;
  to[1] = wide.y;
}

TUTTI_DEVICE void fromFloats(const float* from, Float8E4M3* to) {
  const __nv_fp8x2_storage_t both = __nv_cvt_float2_to_fp8x2({from[0], from[1]}, __NV_SATFINITE, __NV_E4M3);
  memcpy(to, &both, sizeof both);
}

#else
// The simulator defines these, to count what crosses each link.
#ifndef TUTTI_NOTE_ACCESS
#define TUTTI_NOTE_ACCESS(address, bytes, stores)
#define TUTTI_NOTE_SIGNAL()
#endif

// What the tests run on the CPU is also what AMD's cards get. There these atomics have the scope of the whole system.
TUTTI_DEVICE std::uint64_t loadAcquire(const std::uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
TUTTI_DEVICE std::uint64_t loadRelaxed(const std::uint64_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
TUTTI_DEVICE void storeRelease(std::uint8_t* byte, std::uint8_t value) {
  __atomic_store_n(byte, value, __ATOMIC_RELEASE);
}
TUTTI_DEVICE void storeRelaxed(std::uint32_t* word, std::uint32_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
}
TUTTI_DEVICE void storeRelease(std::uint32_t* word, std::uint32_t value) {
  TUTTI_NOTE_SIGNAL();
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
TUTTI_DEVICE void storeRelease(std::uint64_t* word, std::uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

TUTTI_DEVICE void storeUnfenced(std::uint64_t* word, std::uint64_t value) { storeRelease(word, value); }

TUTTI_DEVICE void addAtomically(std::uint64_t* word, std::uint64_t value) {
  __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}
TUTTI_DEVICE std::uint64_t fetchAndAdd(std::uint64_t* word, std::uint64_t value) {
  return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
}
TUTTI_DEVICE void fenceSystem() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class T, Caching = Caching::Passing>
TUTTI_DEVICE T loadPayload(const std::byte* address) {
  TUTTI_NOTE_ACCESS(address, sizeof(T), false);
  T value;
  __builtin_memcpy(&value, __builtin_assume_aligned(address, sizeof(T)), sizeof value);
  return value;
}

template <class T>
TUTTI_DEVICE void storePayload(std::byte* address, const T& value, Caching /*how*/ = Caching::Passing) {
  TUTTI_NOTE_ACCESS(address, sizeof(T), true);
  __builtin_memcpy(__builtin_assume_aligned(address, sizeof(T)), &value, sizeof value);
}

template <class Real>
TUTTI_DEVICE Real lesser(Real left, Real right) {
  return __builtin_isnan(left) || right < left || (right == left && __builtin_signbit(right)) ? right : left;
}

template <class Real>
TUTTI_DEVICE Real greater(Real left, Real right) {
  return -lesser(-left, -right);
}

template <class Narrow>
TUTTI_DEVICE float toFloat(Narrow value) {
  return widen(value);
}
template <class Narrow>
TUTTI_DEVICE Narrow fromFloat(float value) {
  return narrow<Narrow>(value);
}

TUTTI_DEVICE void toFloats(const Float8E4M3* from, float* to) {
  for (int index = 0; index < 2; ++index) to[index] = toFloat(from[index]);
}
TUTTI_DEVICE void fromFloats(const float* from, Float8E4M3* to) {
  for (int index = 0; index < 2; ++index) to[index] = fromFloat<Float8E4M3>(from[index]);
}

#endif

}  // namespace tutti::gpu::device
