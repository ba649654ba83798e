# mori_add_bitcode(FOLDER OUTPUTS) builds the device bitcode for each GPU that clang supports, as
# FOLDER/TARGET[-vCODE_OBJECT_VERSION]/libmori_shmem_device.bc, and its list as FOLDER/functions.txt.
function(mori_add_bitcode folder outputs)
  set(here ${MORI_ROOT}/kernels/bitcode)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${MORI_ROOT}/kernels/*.h)
  set(files ${folder}/functions.txt)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${files} DEPENDS ${here}/list.h ${here}/table.h
                     COMMAND ${CMAKE_C_COMPILER} -E -P -I${MORI_ROOT} ${here}/list.h -o ${files})

  foreach(target ${MORI_GPU_TARGETS})
    if(NOT MORI_COMPILER_${target} STREQUAL clang)
      continue()
    endif()
    mori_gpu_command(clang ${target} command)
    list(FILTER command EXCLUDE REGEX "^(-S|-mcode-object-version=.*)$")
    set(variants ${target})
    if(target MATCHES "^gfx")
      set(variants ${target}-v5 ${target}-v6)
    endif()
    foreach(variant ${variants})
      set(version "")
      if(variant MATCHES "-v([0-9])$")
        set(version -mcode-object-version=${CMAKE_MATCH_1})
      endif()
      if(variant MATCHES "-v6$")
        # clang 19 warns that this version is new, under no flag. Version 5 shows any other warning.
        list(APPEND version -w)
      endif()
      set(bitcode ${folder}/${variant}/libmori_shmem_device.bc)
      file(MAKE_DIRECTORY ${folder}/${variant})
      # Whoever links it optimises it, with the arguments known. An LLVM of another version warns of
      # each feature that it does not know, and the processor implies them all. LLVM cannot tell
      # that a function with assembly in it does not recurse, and AMD kernels would then ask for a
      # stack of unknown size. MLIR makes what it links internal, and would then take the view for
      # a constant 0, unless it is told that the host sets it.
      set(text ${folder}.${variant}.ll)
      set(emit ${command} ${version} -Wno-unused-parameter -Wno-unused-command-line-argument
               -emit-llvm -Xclang -disable-llvm-passes -Xclang -disable-lifetime-markers)
      add_custom_command(OUTPUT ${bitcode} DEPENDS ${here}/device.c ${headers} VERBATIM
                         COMMAND ${emit} -S ${here}/device.c -o ${text}
                         COMMAND sed -i -E -e "s/ .target-features.=[^ ]*//"
                                 -e "/^attributes/s/ noinline/& norecurse/"
                                 -e "/^@mori_module_view /s/ global / externally_initialized&/" ${text}
                         COMMAND ${emit} -c ${text} -o ${bitcode}
                         COMMENT "Building the device bitcode for ${variant}")
      list(APPEND files ${bitcode})
    endforeach()
  endforeach()
  set(${outputs} ${files} PARENT_SCOPE)
endfunction()
