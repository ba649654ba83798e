# The build id follows every source of the binary.
file(GLOB_RECURSE identity RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS
     *.[ch] ../cli/*.[ch] ../common/*.[ch] ../kernels/*.[ch] ../runtime/*.[ch] ../vendors/*.[ch]
     ../cli/*.def)
list(JOIN identity "\n" rows)
file(GENERATE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/build_id.list CONTENT "${rows}\n")
list(TRANSFORM identity PREPEND ${PROJECT_SOURCE_DIR}/)
add_custom_command(
  OUTPUT build_id.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DLIST=build_id.list -DOUTPUT=build_id.c
          -P ${CMAKE_CURRENT_SOURCE_DIR}/build_id.cmake
  DEPENDS ${identity} build_id.cmake ${CMAKE_CURRENT_BINARY_DIR}/build_id.list
  VERBATIM)

# The workloads that the binary ships.
file(GLOB sources CONFIGURE_DEPENDS ep/*.c gpu/*.c io/*.c selftest/*.c)
add_library(mori_bench STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/build_id.c)
# The reference rounds each product before it adds it, as the kernels do.
target_compile_options(mori_bench PRIVATE -ffp-contract=off)
target_link_libraries(mori_bench PUBLIC mori_static PkgConfig::JANSSON)
