target_sources(unit_io_verbs PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/verbs_standin.c)
foreach(name gpu_dmabuf_export gpu_info gid_read topo_read topo_free)
  target_link_options(unit_io_verbs PRIVATE -Wl,--wrap=mori_${name})
endforeach()

add_executable(io_node node.c soak.c)
target_link_libraries(io_node PRIVATE mori_cli)
target_link_options(io_node PRIVATE -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray)

add_executable(io_copy ${PROJECT_SOURCE_DIR}/bench/scripts/peers/io_copy.c)
target_link_libraries(io_copy PRIVATE mori_static)
