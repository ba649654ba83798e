# libmori. Each folder here is one subsystem; one that needs more than its C files has a
# CMakeLists.txt of its own, which adds to the target mori_objects.
file(GLOB sources CONFIGURE_DEPENDS */*.c)
add_library(mori_objects OBJECT ${sources})
target_include_directories(mori_objects PUBLIC ${PROJECT_SOURCE_DIR} include)
target_link_libraries(mori_objects PUBLIC PkgConfig::VERBS Threads::Threads ${CMAKE_DL_LIBS} m)

include(../kernels/kernels.cmake)
mori_add_programs(mori_objects)

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
  get_filename_component(folder ${part} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

add_library(mori_static STATIC)
add_library(mori_shared SHARED)
target_link_libraries(mori_static PUBLIC mori_objects)
target_link_libraries(mori_shared PUBLIC mori_objects)
set_target_properties(mori_static mori_shared PROPERTIES OUTPUT_NAME mori)
set(symbols ${CMAKE_CURRENT_SOURCE_DIR}/libmori.map)
set_target_properties(mori_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                      LINK_DEPENDS ${symbols})
target_link_options(mori_shared PRIVATE LINKER:--version-script=${symbols})

install(TARGETS mori_static mori_shared)
install(DIRECTORY include/mori TYPE INCLUDE)
# For applications' own kernels, which are compiled with -I .../include/mori/device.
set(device_api ${CMAKE_INSTALL_INCLUDEDIR}/mori/device/kernels)
install(FILES ../kernels/device.h ../kernels/shmem.h ../kernels/trace.h DESTINATION ${device_api})
install(DIRECTORY ../kernels/device ../kernels/comm DESTINATION ${device_api})
install(FILES ../kernels/shmem/args.h ../kernels/shmem/net.h DESTINATION ${device_api}/shmem)
