if(NOT MORI_SANITIZE)
  add_executable(ibgda_formats formats.c)
  target_link_libraries(ibgda_formats PRIVATE mori_bench PkgConfig::CMOCKA)
endif()
