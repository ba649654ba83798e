if(NOT MORI_SANITIZE)
  add_executable(ibgda_formats formats.c)
  target_link_libraries(ibgda_formats PRIVATE mori_bench PkgConfig::CMOCKA)
  add_library(cuda_doorbell MODULE cuda_doorbell.c)
  set_target_properties(cuda_doorbell PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests
                        C_VISIBILITY_PRESET default)
endif()
