if(NOT MORI_FUZZ)
  add_executable(start_up start_up.c)
  target_link_libraries(start_up PRIVATE mori_static)
endif()
