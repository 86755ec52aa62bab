tutti_layer(simd SOURCES dispatch.cpp USES numeric)

# The loops are unrolled by hand, so -O3 would only make more copies of them. Sanitized, they compile slowly even so.
if(TUTTI_SANITIZE MATCHES address)
  set(optimization -O1 -g1 -fno-sanitize-address-use-after-scope)
elseif(TUTTI_SANITIZE)
  set(optimization -O1 -g1)
else()
  set(optimization $<$<CONFIG:Release>:-O2>)
endif()

# Compiles kernels.cpp into the namespace tutti::simd::SET with the given flags.
function(tutti_simd_kernels set)
  add_library(tutti_simd_${set} OBJECT kernels.cpp)
  target_compile_definitions(tutti_simd_${set} PRIVATE TUTTI_SIMD_SET=${set})
  target_compile_options(tutti_simd_${set} PRIVATE ${ARGN} ${optimization})
  target_include_directories(tutti_simd_${set} PRIVATE $<TARGET_PROPERTY:tutti_simd,INCLUDE_DIRECTORIES>)
  target_sources(tutti_simd PRIVATE $<TARGET_OBJECTS:tutti_simd_${set}>)
endfunction()

tutti_simd_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  tutti_simd_kernels(avx2 -mavx2 -mf16c)
  tutti_simd_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
