# All of the binary but main(), so that unit tests link the same objects.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c ../common/*.c ../vendors/*.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)
add_library(mori_cli STATIC ${sources})
target_link_libraries(mori_cli PUBLIC mori_bench PkgConfig::NL PkgConfig::PCI)

# Only PMIx's header is needed: the library is opened at run time.
pkg_check_modules(PMIX QUIET pmix)
if(PMIX_FOUND)
  target_include_directories(mori_cli SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
  target_compile_definitions(mori_cli PRIVATE MORI_HAVE_PMIX)
else()
  message(STATUS "pmix.h was not found: this build lacks PMIx, so under mpirun it needs MASTER_ADDR")
endif()

add_executable(mori main.c)
target_link_libraries(mori PRIVATE mori_cli)
install(TARGETS mori)
