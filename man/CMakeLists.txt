# The list makes the next build notice one that is installed later.
mori_list_programs(found PATTERNS scdoc python3)

# Section 3 is made from the public headers' comments.
find_program(PYTHON3 python3)
if(PYTHON3)
  file(GLOB headers CONFIGURE_DEPENDS ../runtime/include/mori/*.h)
  add_custom_command(OUTPUT man3/mori_base.h.3 DEPENDS from-headers ${headers}
                     COMMAND ${PYTHON3} ${CMAKE_CURRENT_SOURCE_DIR}/from-headers man3 ${headers})
  add_custom_target(library_man ALL DEPENDS man3/mori_base.h.3)
  install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/man3 TYPE MAN)
else()
  message(STATUS "python3 was not found: the library's man pages are left out")
endif()

find_program(SCDOC scdoc)
if(NOT SCDOC)
  message(STATUS "scdoc was not found: the commands' man pages are left out")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.scd)
foreach(source ${sources})
  get_filename_component(page ${source} NAME_WLE)
  string(REGEX MATCH "[0-9]$" section ${page})
  add_custom_command(OUTPUT ${page} COMMAND ${SCDOC} < ${source} > ${page} DEPENDS ${source})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
  list(APPEND pages ${page})
endforeach()
add_custom_target(man ALL DEPENDS ${pages})
