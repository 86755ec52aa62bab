tutti_layer(simd SOURCES dispatch.cpp USES numeric)

# Compiles kernels.cpp into the namespace tutti::simd::SET with the given flags.
function(tutti_simd_kernels set)
  add_library(tutti_simd_${set} OBJECT kernels.cpp)
  target_compile_definitions(tutti_simd_${set} PRIVATE TUTTI_SIMD_SET=${set})
  # The loops are unrolled by hand; -O3 would only make more copies of them.
  target_compile_options(tutti_simd_${set} PRIVATE ${ARGN} $<$<CONFIG:Release>:-O2>)
  target_include_directories(tutti_simd_${set} PRIVATE $<TARGET_PROPERTY:tutti_simd,INCLUDE_DIRECTORIES>)
  target_sources(tutti_simd PRIVATE $<TARGET_OBJECTS:tutti_simd_${set}>)
endfunction()

tutti_simd_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  tutti_simd_kernels(avx2 -mavx2 -mf16c)
  tutti_simd_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
