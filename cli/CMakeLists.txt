# All of the binary but main(), so that unit tests link the same objects.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c ../vendors/*.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)
add_library(mori_cli STATIC ${sources})
target_link_libraries(mori_cli PUBLIC mori_bench PkgConfig::NL PkgConfig::PCI)

add_executable(mori main.c)
target_link_libraries(mori PRIVATE mori_cli)
install(TARGETS mori)
