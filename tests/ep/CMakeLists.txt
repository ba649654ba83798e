# The tests of symmetric memory and of dispatch and combine.
add_library(ep_test_cases OBJECT harness.c cases.c random_cases.c calls.c faults.c numbers.c shmem.c trace.c
            network.c hostile.c mask.c jam.c stopped.c agreement.c large.c proxy.c refusals.c
            sizes.c order.c options.c survivors.c detours.c rounds.c ibgda.c)
target_link_options(ep_test_cases INTERFACE -Wl,--wrap=mori_net_open_tcp)
target_link_libraries(ep_test_cases PUBLIC mori_bench)

add_executable(ep_tests)
# These are slow to compile. With no GPU here, one target of each make is enough.
set(all_targets "${MORI_GPU_TARGETS}")
if(NOT EXISTS /dev/kfd AND NOT EXISTS /dev/nvidiactl AND "sm_80" IN_LIST all_targets)
  list(FILTER MORI_GPU_TARGETS INCLUDE REGEX "gfx942|sm_80")
endif()
mori_add_program(ep_tests test_program ${CMAKE_CURRENT_SOURCE_DIR}/kernels.c)
set(MORI_GPU_TARGETS "${all_targets}")
target_link_libraries(ep_tests PRIVATE ep_test_cases)

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/moe_layer layer)

# The same tests, with programs of waves and barriers in place of the library's.
if(NOT MORI_SANITIZE MATCHES address)
  set_source_files_properties(lanes.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
  foreach(lanes 32 64)
    add_executable(ep_tests_${lanes} lanes.c)
    target_compile_definitions(ep_tests_${lanes} PRIVATE MORI_LANES=${lanes})
    set(options -O1 -include ${CMAKE_CURRENT_SOURCE_DIR}/lanes.h)
    mori_add_cpu_kernels(ep_tests_${lanes} shmem_lanes_${lanes} ${PROJECT_SOURCE_DIR}/kernels/shmem/shmem.c ${options})
    mori_add_cpu_kernels(ep_tests_${lanes} ep_lanes_${lanes} ${PROJECT_SOURCE_DIR}/kernels/ep/ep.c ${options})
    mori_add_cpu_kernels(ep_tests_${lanes} test_lanes_${lanes}
                         ${CMAKE_CURRENT_SOURCE_DIR}/kernels.c ${options})
    target_link_libraries(ep_tests_${lanes} PRIVATE ep_test_cases)
  endforeach()
endif()

if(NOT MORI_SANITIZE)
  add_executable(shmem_scale scale.c)
  target_link_libraries(shmem_scale PRIVATE mori_static)

  add_executable(proxy_rate proxy_rate.c counting_verbs.c)
  mori_add_program(proxy_rate flood_program ${CMAKE_CURRENT_SOURCE_DIR}/flood.c)
  target_link_libraries(proxy_rate PRIVATE mori_static)
  target_link_options(proxy_rate PRIVATE -Wl,--wrap=mori_net_open_tcp,--wrap=mori_gid_read)
endif()

find_path(HIP_HEADERS hip/hip_runtime_api.h HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES include)
if(HIP_HEADERS AND NOT MORI_SANITIZE)
  add_library(hip_stand_in SHARED hip_stand_in.c hip_stand_in_sharing.c hip_declarations.c)
  target_compile_definitions(hip_stand_in PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(hip_stand_in SYSTEM PRIVATE ${HIP_HEADERS})
  target_link_libraries(hip_stand_in PRIVATE mori_static)
  target_link_options(hip_stand_in PRIVATE -Wl,--exclude-libs,ALL)
  mori_add_cpu_kernels(hip_stand_in stand_in_test_kernels ${CMAKE_CURRENT_SOURCE_DIR}/kernels.c)
  set_target_properties(hip_stand_in PROPERTIES OUTPUT_NAME amdhip64
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/rocm/lib)

  add_library(rccl_stand_in SHARED rccl_stand_in.c)
  target_compile_definitions(rccl_stand_in PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(rccl_stand_in SYSTEM PRIVATE ${HIP_HEADERS})
  target_include_directories(rccl_stand_in PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/runtime/include)
  target_link_libraries(rccl_stand_in PRIVATE hip_stand_in)
  set_target_properties(rccl_stand_in PROPERTIES OUTPUT_NAME rccl SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/rccl)
endif()

find_path(CUDA_HEADERS cuda.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_HEADERS AND NOT MORI_SANITIZE)
  add_library(cuda_declarations OBJECT cuda_declarations.c)
  if(EXISTS ${CUDA_HEADERS}/nccl.h)
    target_sources(cuda_declarations PRIVATE nccl_declarations.c)
  endif()
  target_include_directories(cuda_declarations SYSTEM PRIVATE ${CUDA_HEADERS})
  target_include_directories(cuda_declarations PRIVATE ${PROJECT_SOURCE_DIR})
endif()
