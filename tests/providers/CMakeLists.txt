if(MORI_SANITIZE)
  return()
endif()

# `prepare` builds the rig by itself, so that it needs no build of the tests. This gives its sources
# the project's warnings and linters.
file(GLOB rig CONFIGURE_DEPENDS model/*.c preload/*.c)
add_library(providers_rig OBJECT ${rig})
target_include_directories(providers_rig PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(providers_rig PRIVATE PkgConfig::NL)

file(GLOB checks CONFIGURE_DEPENDS checks/*.c)
add_executable(providers_checks ${checks})
target_include_directories(providers_checks PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(providers_checks PRIVATE mori_static PkgConfig::VERBS PkgConfig::CMOCKA mlx5)
