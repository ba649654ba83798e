# Every file in commands/ is a subcommand: commands/NAME.c defines mori_NAME_command.
file(GLOB commands CONFIGURE_DEPENDS commands/*.c)
# In the help, the benchmarks follow the commands that bring a node up.
set(benchmarks ${commands})
list(FILTER benchmarks INCLUDE REGEX "/(bench_[a-z]+|trace)\\.c$")
list(REMOVE_ITEM commands ${benchmarks})
list(APPEND commands ${benchmarks})
set(rows "")
foreach(command ${commands})
  get_filename_component(name ${command} NAME_WE)
  string(APPEND rows "MORI_COMMAND(${name})\n")
endforeach()
file(GENERATE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/commands.inc CONTENT "${rows}")

# Likewise every rule table that a file in rules/ defines.
file(GLOB rule_files CONFIGURE_DEPENDS rules/*.c)
set(rows "")
foreach(rule_file ${rule_files})
  file(STRINGS ${rule_file} tables REGEX "^const struct mori_rule_table [a-z_0-9]+ =")
  string(REGEX MATCHALL "mori_[a-z_0-9]+_rules" names "${tables}")
  foreach(name ${names})
    string(APPEND rows "MORI_RULE_TABLE(${name})\n")
  endforeach()
endforeach()
file(GENERATE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/rule_tables.inc CONTENT "${rows}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${rule_files})

# All of the binary but main(), so that unit tests link the same objects.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c ../vendors/*.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)
add_library(mori_cli STATIC ${sources})
target_include_directories(mori_cli PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(mori_cli PUBLIC mori_bench PkgConfig::NL PkgConfig::PCI)

add_executable(mori main.c)
target_link_libraries(mori PRIVATE mori_cli)
install(TARGETS mori)
