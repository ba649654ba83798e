# The suites. Each is a CTest label, and each of its tests is a command that prints TAP.
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(build ${PROJECT_BINARY_DIR})

# add_tap_test(SUITE.NAME COMMAND ... [QUICK | FULL] [NEEDS TREE] [LOCK NAME] [COST SECONDS])
# The costliest tests start first. FULL tests run only under `ctest -C Full`.
function(add_tap_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "QUICK;FULL" "NEEDS;LOCK;COST" "COMMAND")
  string(REGEX MATCH "^[a-z]+" labels ${name})
  if(arg_QUICK)
    list(APPEND labels quick)
  endif()
  if(arg_FULL)
    set(only CONFIGURATIONS Full)
  endif()
  add_test(NAME ${name} ${only} COMMAND ${here}/record ${build}/logs/${name}.tap ${arg_COMMAND}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS "${labels}" FIXTURES_REQUIRED "logs;${arg_NEEDS}"
                       RESOURCE_LOCK "${arg_LOCK}" COST "0${arg_COST}" SKIP_RETURN_CODE 77
                       TIMEOUT 5400 ENVIRONMENT MORI_BUILD=${build})
endfunction()

# add_bats_tests(SUITE FOLDER ...): a test for each file. The rest is passed to add_tap_test().
function(add_bats_tests suite folder)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*.bats)
  foreach(file ${files})
    get_filename_component(name ${file} NAME_WE)
    add_tap_test(${suite}.${name} ${ARGN} COMMAND ${here}/run-bats ${file})
  endforeach()
endfunction()

# add_sanitized_tree(NAME [FULL] SANITIZERS TARGET...): a build in a folder of its own, for NEEDS.
function(add_sanitized_tree name)
  cmake_parse_arguments(PARSE_ARGV 1 arg FULL "" "")
  if(arg_FULL)
    set(only CONFIGURATIONS Full)
  endif()
  add_test(NAME build.${name} ${only}
           COMMAND ${here}/build-sanitized ${build}/${name} ${arg_UNPARSED_ARGUMENTS})
  set_tests_properties(build.${name} PROPERTIES FIXTURES_SETUP ${name} TIMEOUT 1800 COST 100)
endfunction()

# The last test judges the logs of all, and CTest then shows its list of skips and its count.
add_test(NAME logs.clear COMMAND rm -rf ${build}/logs)
add_test(NAME logs.tally WORKING_DIRECTORY ${build} COMMAND sh -c "\"$0\" logs >tally.txt" ${here}/tally)
set_tests_properties(logs.clear PROPERTIES FIXTURES_SETUP logs)
set_tests_properties(logs.tally PROPERTIES FIXTURES_CLEANUP logs)
file(WRITE ${build}/CTestCustom.cmake
     [[set(CTEST_CUSTOM_POST_TEST "sh -c 'test ! -e tally.txt || (cat tally.txt && rm tally.txt)'")]])

add_sanitized_tree(asan address,undefined unit_programs ep_tests)
add_sanitized_tree(tsan thread ep_tests ep_tests_32)
add_sanitized_tree(tsan-lanes FULL thread ep_tests_32 ep_tests_64)

add_tap_test(lint.all LOCK linters COST 200 COMMAND tests/lint)
add_tap_test(lint.changed QUICK LOCK linters COMMAND tests/lint --changed)

foreach(name ${units})
  add_tap_test(unit.${name} QUICK COMMAND env -C tests timeout 300 ${build}/tests/unit_${name})
  add_tap_test(unit.${name}.asan NEEDS asan
               COMMAND env -C tests timeout 300 ${build}/asan/tests/unit_${name})
endforeach()
add_tap_test(fuzz.replay COST 60 COMMAND tests/fuzz/replay)

add_bats_tests(cli cli COST 10)
foreach(name harness help input main output scope selftest snapshots)
  set_property(TEST cli.${name} APPEND PROPERTY LABELS quick)
endforeach()

# Symmetric memory, dispatch and combine on the CPU: as shipped, and as waves of 32 and 64 lanes.
# Most tests are of the protocol, which vectors do not change and lanes slow down much. Those
# builds get only the tests of numbers, shapes and random cases, unless the run is full.
set(shapes random_cases rows_of_any every_bf16 every_16_bit every_peak every_pair wire overflow router grouped)
add_tap_test(kernels.widest_vectors COST 30 COMMAND tests/ep/run tests/ep_tests 42 700 -s 3)
set(seed 0)
foreach(vectors baseline avx2)
  math(EXPR seed "${seed} + 1")
  add_tap_test(kernels.up_to_${vectors} COMMAND env MORI_CPU_VECTORS=${vectors}
               tests/ep/run tests/ep_tests 42 700 -s ${seed} ${shapes})
endforeach()
foreach(lanes 32 64)
  set(run tests/ep/run tests/ep_tests_${lanes} 14 700 -s ${lanes})
  add_tap_test(kernels.${lanes}_lanes COST 60 COMMAND ${run} ${shapes} round_a_ring all_reduce no_gap)
  add_tap_test(kernels.${lanes}_lanes_all FULL COMMAND ${run})
endforeach()
add_tap_test(kernels.one_node QUICK COMMAND tests/ep/run tests/ep_tests 7 7 random_cases overflow)
add_tap_test(kernels.hip_stand_in COST 30 COMMAND tests/ep/hip)
add_bats_tests(kernels ep)

# ThreadSanitizer sees a missing barrier or flag. Lanes are fibers, which slow it down much, so
# they get few ranks, and all the tests only in a full run. Large batches pass its limit on threads.
add_tap_test(races.tsan NEEDS tsan COST 60 COMMAND tests/ep/run tsan/tests/ep_tests 21 210 -s 11)
foreach(lanes 32 64)
  set(run tests/ep/run tsan-lanes/tests/ep_tests_${lanes} 21 21 -s 1${lanes})
  add_tap_test(races.tsan_${lanes}_lanes_all FULL NEEDS tsan-lanes COMMAND ${run} -r 5 ^large_batches)
endforeach()
add_tap_test(races.tsan_32_lanes NEEDS tsan COST 30 COMMAND tests/ep/run tsan/tests/ep_tests_32 7 21
             -s 132 -r 3 random_cases round_a_ring overflow the_router)
add_tap_test(races.asan NEEDS asan COST 30 COMMAND tests/ep/run asan/tests/ep_tests 14 140 -s 14)

# IBGDA, through the real mlx5 provider. Only the tests that need the proxy or TCP are left out.
add_bats_tests(ibgda ibgda COST 20)
add_tap_test(ibgda.formats COMMAND tests/providers/run mlx5 -- ${build}/tests/ibgda_formats)
add_tap_test(ibgda.kernels COST 10 COMMAND tests/ibgda/run 16 tests/ep_tests 20 300 ibgda_ several_nodes
             masking_handles a_dead_relay)
set(without_proxy ^proxy ^proxies ^hostile ^large_heap ^old_ones_rows ^jammed ^a_quiet_waits)
add_tap_test(ibgda.kernels_all FULL COMMAND tests/ibgda/run 256 tests/ep_tests 20 100 ${without_proxy})
add_tap_test(ibgda.64_lanes FULL COMMAND tests/ibgda/run 16 tests/ep_tests_64 20 100 several_nodes)
add_tap_test(gpu.ibgda LOCK gpu COMMAND tests/ibgda/run 16 tests/ep_tests 20 20 -g ibgda_ rounds_of
             several_nodes masking_handles)
add_tap_test(ibgda.replace FULL COMMAND tests/providers/run mlx5 -- ${build}/tests/unit_replace ibgda *)

add_tap_test(assembly.kernels COST 20 COMMAND tests/ep/assembly.py)
add_tap_test(gpu.kernels LOCK gpu COMMAND tests/ep/gpu)

add_tap_test(scale.threads COMMAND timeout 300 ${build}/tests/start_up 130)
add_tap_test(scale.1024_threads FULL COMMAND timeout 900 ${build}/tests/start_up 64 256 1024)
add_tap_test(scale.processes FULL COMMAND timeout 900 ${build}/tests/start_up -p 72 144/8 256)

add_bats_tests(io io COST 30)
add_tap_test(io.rocm COMMAND tests/io/rocm)
add_sanitized_tree(tsan-io FULL thread unit_io unit_io_mr unit_io_peers unit_io_verbs)
foreach(name io io_mr io_peers io_verbs)
  add_tap_test(io.${name}.tsan FULL NEEDS tsan-io
               COMMAND timeout 600 setarch -R ${build}/tsan-io/tests/unit_${name})
endforeach()

# The fixed seeds have every kind of job and every fault.
add_tap_test(faults.stopped COMMAND timeout 300 ${build}/tests/ep_tests stopped)
add_tap_test(faults.seeds COST 70 COMMAND tests/faults/run -j 3 28 483 93 327 159 3 6 14 365 2 128 10 11
             overload=0.7 overload=2)
add_tap_test(faults.masks FULL COMMAND tests/faults/run -j 3 1 9 13 33 81 125 157 289 317 341 353 417 605)
add_tap_test(faults.random FULL COMMAND tests/faults/run -t 600 240 5 8 17 overload=1.2 overload=10)

# The vendors' own providers, over a model of the NIC. In a full run, with the other rdma-core too.
add_tap_test(providers.rig COMMAND tests/run-bats tests/providers/rig.bats)
foreach(vendor mlx5 bnxt ionic)
  add_tap_test(providers.${vendor}_model COMMAND tests/providers/tap ${vendor} -- ${build}/tests/providers_checks)
  add_tap_test(providers.${vendor}_jobs COST 10 COMMAND env VENDOR=${vendor} tests/run-bats tests/providers/jobs.bats)
endforeach()
foreach(pair "mlx5;conda" "bnxt;debian")
  list(GET pair 0 vendor)
  list(GET pair 1 source)
  set(other env PROVIDERS_RDMA_CORE=${source} VENDOR=${vendor})
  add_tap_test(providers.${vendor}_${source}_model FULL
               COMMAND ${other} tests/providers/tap ${vendor} -- ${build}/tests/providers_checks)
  add_tap_test(providers.${vendor}_${source}_jobs FULL COMMAND ${other} tests/run-bats tests/providers/jobs.bats)
endforeach()

# The guests of one file keep two cores busy, and the suite is the longest, so it starts first.
add_bats_tests(lab lab LOCK lab COST 1000)
add_bats_tests(lab nodes)
add_bats_tests(fleet fleet LOCK fleet COST 30)
add_tap_test(python.package LOCK gpu COST 200 COMMAND tests/python/run)
add_tap_test(servers.adapters FULL LOCK gpu COST 200 COMMAND tests/servers/run)
add_bats_tests(release release COST 20)

