// dlsym on a library's handle skips preloaded libraries, so it has to be told about the hooks.
#include <dlfcn.h>

#include "libraries.h"
#include "nvml_handles.h"
#include "real_gpus.h"

namespace tutti::runtime {
namespace {

bool takesVirtualHandles(const char* name) { return libraryOf(name) == Library::kNvml && jobGpuCount() > 0; }

void* lookUpHookedName(void* handle, const char* name) {
  void* hook = findHook(name);
  void* replaced = findReal(name);
  void* found = realDlsym()(handle, name);  // Last, so that dlerror() speaks of this call.
  if (found == nullptr) return nullptr;
  if (takesVirtualHandles(name) && replaced != nullptr && (found == replaced || found == hook))
    return hook != nullptr ? hook : wrapForVirtualHandles(replaced);
  if (found == replaced) return hook;
  if (found != hook || replaced != nullptr) return found;
  // A program that probes for CUDA must not find it where there is only the hook. Volatile, because after a tail call
  // the search would start from the program instead of from here.
  void* volatile next = realDlsym()(RTLD_NEXT, name);
  return next;
}

}  // namespace

// Allocators and sanitizers call dlsym before anything has started, so for other names this touches almost nothing.
extern "C" __attribute__((used)) Dlsym tuttiChooseDlsym(void* handle, const char* name) {
  const bool hooked = handle != RTLD_NEXT && name != nullptr && libraryOf(name) &&
                      (takesVirtualHandles(name) || findHook(name) != nullptr);
  return hooked ? lookUpHookedName : realDlsym();
}

}  // namespace tutti::runtime

// The real dlsym takes the scope of RTLD_NEXT and RTLD_DEFAULT from its return address. So it must be reached by a
// jump, which C++ cannot promise.
#if defined(__x86_64__)
__asm__(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  .cfi_startproc
  endbr64
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  call tuttiChooseDlsym
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  jmp *%rax
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");
#elif defined(__aarch64__)
__asm__(R"(
  .pushsection .text
  .balign 4
  .globl dlsym
  .type dlsym, %function
dlsym:
  hint 34
  stp x29, x30, [sp, -32]!
  stp x0, x1, [sp, 16]
  bl tuttiChooseDlsym
  mov x16, x0
  ldp x0, x1, [sp, 16]
  ldp x29, x30, [sp], 32
  br x16
  .size dlsym, . - dlsym
  .popsection
)");
#else
#error "Virtual GPUs need x86-64 or AArch64"
#endif
