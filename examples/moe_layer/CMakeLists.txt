# The whole-layer example, which is built with the tests.
add_executable(layer layer.c model.c)
mori_add_program(layer expert_program ${CMAKE_CURRENT_SOURCE_DIR}/expert.c)
target_link_libraries(layer PRIVATE mori_bench)
