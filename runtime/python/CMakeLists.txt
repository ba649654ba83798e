# The parts of the Python package that are built. pip installs the component "python", and adds the
# sources itself.
include(${MORI_ROOT}/kernels/bitcode/bitcode.cmake)
mori_add_bitcode(${PROJECT_BINARY_DIR}/bitcode bitcode)
add_custom_target(mori_bitcode ALL DEPENDS ${bitcode})

if(SKBUILD)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/bitcode/ DESTINATION mori/ir/lib COMPONENT python)
  install(PROGRAMS $<TARGET_FILE:mori_shared> DESTINATION mori RENAME libmori.so COMPONENT python)
  install(PROGRAMS $<TARGET_FILE:mori> DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  install(DIRECTORY ${PROJECT_BINARY_DIR}/bitcode DESTINATION ${CMAKE_INSTALL_LIBDIR}/mori)
endif()
