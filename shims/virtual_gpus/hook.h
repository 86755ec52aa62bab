// How this library defines a function of CUDA's.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <tuple>

#include "base/immortal.h"
#include "libraries.h"

namespace tutti::runtime {

inline constexpr int kSuccess = 0;
inline constexpr int kInvalidValue = 1;
inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotReady = 600;

struct CudaFailure : std::exception {
  explicit CudaFailure(int result) : code(result) {}
  int code;
};

inline void check(int result) {
  if (result != kSuccess) throw CudaFailure(result);
}

template <typename Body>
int guarded(Body body) {
  try {
    return body();
  } catch (const CudaFailure& failure) {
    return failure.code;
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
}

// Most hooks change one argument and pass on the rest. On x86-64 and AArch64 each integer or pointer argument fills one
// word, and a callee ignores words beyond its last, so those hooks need not spell out, or track, CUDA's signatures.
using Word = uintptr_t;
using Words = std::array<Word, 12>;

template <Name Function>
int forward(const Words& words) {
  return std::apply([](auto... each) { return real<Function>(each...); }, words);
}

}  // namespace tutti::runtime

// The exported name is only an assembler label, so it cannot clash with the declaration or macro in CUDA's headers.
#define TUTTI_EXPORT_AS(function, label, parameters, ...)                                   \
  extern "C" __attribute__((visibility("default"))) int function parameters __asm__(label); \
  int function parameters {                                                                 \
    [[maybe_unused]] static constexpr Name kThis{label};                                    \
    [[maybe_unused]] const void* const caller = __builtin_return_address(0);                \
    return guarded([&]() -> int { __VA_ARGS__; });                                          \
  }
#define TUTTI_JOIN(first, second) first##second
#define TUTTI_HOOK_NAME(number) TUTTI_JOIN(tuttiHook, number)

// Exports the function `label`. In the statements that follow the parameters, real<kThis> is the one it replaces,
// and `caller` is the address that it returns to.
#define TUTTI_HOOK(label, parameters, ...) TUTTI_EXPORT_AS(TUTTI_HOOK_NAME(__COUNTER__), label, parameters, __VA_ARGS__)

// The same for a function whose arguments arrive as `words`.
#define TUTTI_WORD_HOOK(label, ...)                                                                                   \
  TUTTI_HOOK(                                                                                                         \
      label,                                                                                                          \
      (Word w0, Word w1, Word w2, Word w3, Word w4, Word w5, Word w6, Word w7, Word w8, Word w9, Word w10, Word w11), \
      Words words{w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11};                                                  \
      __VA_ARGS__)
