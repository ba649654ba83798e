# Every file kernels/FOLDER/NAME.c is a program: mori_add_programs(TARGET) compiles it for the CPU and for
# each GPU that the compiler supports, and adds a `const struct mori_program mori_NAME_program`.
include_guard(GLOBAL)
get_filename_component(root ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
set(MORI_ROOT ${root} CACHE INTERNAL "")

include(${CMAKE_CURRENT_LIST_DIR}/compilers.cmake)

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
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${MORI_ROOT}/kernels/*.h ${beside}/kernels.h)
  set(folder ${PROJECT_BINARY_DIR}/kernels)
  file(MAKE_DIRECTORY ${folder})
  set(text "#include \"kernels/device/program.h\"\n")
  set(rows "")
  set(images "")
  foreach(target ${MORI_GPU_TARGETS})
    if(NOT MORI_COMPILER_${target} OR MORI_BITCODE_ONLY)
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
  file(GLOB sources CONFIGURE_DEPENDS ${MORI_ROOT}/kernels/*/*.c)
  list(FILTER sources EXCLUDE REGEX /bitcode/[^/]*$)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    mori_add_program(${library} mori_${name}_program ${source})
  endforeach()
endfunction()
