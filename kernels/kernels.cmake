# Every file kernels/NAME.c is a program: mori_add_programs(TARGET) compiles it for the CPU and for
# each GPU that the compiler supports, and adds a `const struct mori_program mori_NAME_program`.
include_guard(GLOBAL)
get_filename_component(root ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
set(MORI_ROOT ${root} CACHE INTERNAL "")

find_program(MORI_CLANG NAMES clang-22 clang-21 clang-20 clang-19 amdclang clang
             HINTS ENV ROCM_PATH ENV HIP_PATH PATHS /opt/rocm PATH_SUFFIXES llvm/bin bin
             DOC "The clang that builds GPU kernels; OFF for none")
find_program(MORI_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin
             DOC "Builds the NVIDIA kernels if clang cannot; OFF for none")
set(targets gfx90a gfx942 gfx950 sm_80)
if(MORI_SANITIZE)
  set(targets "")
endif()
set(MORI_GPU_TARGETS "${targets}" CACHE STRING "The GPUs to build kernels for")
set(MORI_KERNEL_DEFINES "" CACHE STRING "Options such as -DNAME=VALUE for every kernel")

function(mori_gpu_command compiler target out)
  if(compiler STREQUAL nvcc)
    # What is silenced is C that C++ frowns on: narrowing in braces, and an unused function.
    set(${out} ${MORI_NVCC} -x cu -std=c++20 -ptx -arch=${target} -fmad=false -I${MORI_ROOT}
               -diag-suppress=177,2361 ${MORI_KERNEL_DEFINES} PARENT_SCOPE)
    return()
  endif()
  set(command ${MORI_CLANG} -std=gnu11 -O3 -ffreestanding -nogpulib -ffp-contract=off
              -fno-strict-aliasing -fconvergent-functions -Wall -Wextra -Wshadow -I${MORI_ROOT}
              ${MORI_KERNEL_DEFINES})
  if(MORI_WERROR)
    list(APPEND command -Werror)
  endif()
  if(target MATCHES "^gfx")
    list(APPEND command --target=amdgcn-amd-amdhsa -mcpu=${target} -mcode-object-version=5)
  else()
    # An old PTX version, which every driver since CUDA 11 accepts.
    list(APPEND command --target=nvptx64-nvidia-cuda -march=${target} --cuda-feature=+ptx70 -S)
  endif()
  set(${out} ${command} PARENT_SCOPE)
endfunction()

# Sets MORI_COMPILER_<target> to clang, nvcc or nothing. Only success is remembered.
function(mori_find_gpu_compiler target)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe.c)
  file(WRITE ${probe} "#if !defined(__CUDACC__) && __clang_major__ < 19\n#error too old\n#endif\n")
  foreach(compiler clang nvcc)
    string(TOUPPER MORI_${compiler} program)
    if(NOT ${program} OR (compiler STREQUAL nvcc AND NOT target MATCHES "^sm_"))
      continue()
    endif()
    mori_gpu_command(${compiler} ${target} command)
    execute_process(COMMAND ${command} ${probe} -o ${probe}.out
                    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
    if(NOT failed)
      set(MORI_COMPILER_${target} ${compiler} CACHE INTERNAL "")
      return()
    endif()
  endforeach()
  unset(MORI_COMPILER_${target} CACHE)
endfunction()

set(missing "")
foreach(target ${MORI_GPU_TARGETS})
  if(NOT MORI_COMPILER_${target} OR NOT MORI_PROBED STREQUAL "${MORI_CLANG} ${MORI_NVCC}")
    mori_find_gpu_compiler(${target})
  endif()
  if(NOT MORI_COMPILER_${target})
    list(APPEND missing ${target})
  endif()
endforeach()
set(MORI_PROBED "${MORI_CLANG} ${MORI_NVCC}" CACHE INTERNAL "")
if(missing)
  string(REPLACE ";" ", " missing "${missing}")
  message(NOTICE "Kernels for ${missing} are left out. They need clang and lld 19 or later "
                 "(20 for gfx950); MORI_CLANG is ${MORI_CLANG}.")
endif()

# Adds SOURCE's kernels for the CPU, in a table named TABLE. Further arguments are compiler options.
function(mori_add_cpu_kernels library table source)
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${table}.c)
  file(GENERATE OUTPUT ${wrapper} CONTENT "#define MORI_CPU_TABLE ${table}\n#include \"${source}\"\n")
  set(options -ffp-contract=off -fno-strict-aliasing -g1 ${MORI_KERNEL_DEFINES} ${ARGN})
  set_source_files_properties(${wrapper} PROPERTIES COMPILE_OPTIONS "${options}")
  target_sources(${library} PRIVATE ${wrapper})
endfunction()

# Call it from the folder that defines LIBRARY.
function(mori_add_program library name source)
  get_filename_component(beside ${source} DIRECTORY)
  file(GLOB headers CONFIGURE_DEPENDS ${MORI_ROOT}/kernels/*.h ${beside}/kernels.h)
  set(folder ${PROJECT_BINARY_DIR}/kernels)
  file(MAKE_DIRECTORY ${folder})
  set(text "#include \"kernels/program.h\"\n")
  set(rows "")
  set(images "")
  foreach(target ${MORI_GPU_TARGETS})
    if(NOT MORI_COMPILER_${target})
      continue()
    endif()
    set(image ${folder}/${name}.${target})
    mori_gpu_command(${MORI_COMPILER_${target}} ${target} command)
    add_custom_command(OUTPUT ${image} COMMAND ${command} ${source} -o ${image}
                       DEPENDS ${source} ${headers} COMMENT "Building ${name} for ${target}")
    set(symbol ${name}_${target})
    string(APPEND text "extern const char ${symbol}[] __attribute__((visibility(\"hidden\")));\n"
           "__asm__(\".pushsection .rodata; .balign 4096; ${symbol}: "
           ".incbin \\\"${image}\\\"; .byte 0; .popsection\");\n")
    string(APPEND rows "{ \"${target}\", ${symbol} }, ")
    list(APPEND images ${image})
  endforeach()

  set(levels baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT MORI_SANITIZE)
    list(APPEND levels avx2 avx512)
  endif()
  set(avx2 -mavx2 -mpopcnt)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mpopcnt)
  set(tables "")
  foreach(level ${levels})
    mori_add_cpu_kernels(${library} ${name}_${level} ${source} ${${level}})
    string(APPEND text "extern const struct mori_cpu_kernel ${name}_${level}[];\n")
    string(APPEND tables "${name}_${level}, ")
  endforeach()

  string(APPEND text "static const struct mori_program_image images[] = { ${rows}{ 0 } };\n"
         "const struct mori_program ${name} = { images, { ${tables}} };\n")
  file(GENERATE OUTPUT ${folder}/${name}.c CONTENT "${text}")
  set_source_files_properties(${folder}/${name}.c PROPERTIES OBJECT_DEPENDS "${images}")
  target_sources(${library} PRIVATE ${folder}/${name}.c ${images})
endfunction()

function(mori_add_programs library)
  file(GLOB sources CONFIGURE_DEPENDS ${MORI_ROOT}/kernels/*.c)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    mori_add_program(${library} mori_${name}_program ${source})
  endforeach()
endfunction()
