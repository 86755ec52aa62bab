tutti_layer(gpu
  SOURCES arenas.cpp custodian.cpp executor.cpp filler.cpp imports.cpp journal.cpp lateness.cpp ordering.cpp paced_path.cpp pacer.cpp pageable.cpp patience.cpp resident_path.cpp
          site.cpp spoiler.cpp station.cpp sweeps.cpp shared/collectives.cpp shared/exposures.cpp shared/fusion.cpp
          shared/lending.cpp shared/path.cpp shared/transfers.cpp cluster_path.cpp gatekeeper.cpp one_sided.cpp far_one_sided.cpp
  USES cluster link)

if(TUTTI_HAVE_CUDA)
  add_library(tutti_driver OBJECT cuda_driver.cpp kernels/kernels.cu)
  target_link_libraries(tutti_driver PUBLIC CUDA::cudart_static)
  # No fused multiply-add, as on the CPU.
  target_compile_options(tutti_driver PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-fmad=false>")
else()
  add_library(tutti_driver OBJECT no_driver.cpp)
endif()
target_link_libraries(tutti_driver PRIVATE tutti_gpu)
