pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Every file in unit/ is one cmocka program.
add_custom_target(unit_programs)
file(GLOB sources CONFIGURE_DEPENDS unit/*.c)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(unit_${name} ${source})
  target_link_libraries(unit_${name} PRIVATE mori_cli PkgConfig::CMOCKA)
  add_dependencies(unit_programs unit_${name})
  list(APPEND units ${name})
endforeach()

# Folders with stand-ins and helpers build them with a CMakeLists.txt of their own.
file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
  get_filename_component(folder ${part} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

# A sanitized tree is built and run by the suites of a plain one.
if(NOT MORI_SANITIZE)
  include(suites.cmake)
endif()
