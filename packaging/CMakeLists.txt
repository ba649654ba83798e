# What an installation needs besides the programs, and the packages that CPack makes of it.
# Nothing here holds the prefix, so an installed tree can be moved.
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(mori.pc.in mori.pc @ONLY)
configure_file(mori-config.cmake.in mori-config.cmake @ONLY)
write_basic_package_version_file(mori-config-version.cmake COMPATIBILITY AnyNewerVersion)

set(here ${CMAKE_CURRENT_BINARY_DIR})
install(FILES ${here}/mori.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${here}/mori-config.cmake ${here}/mori-config-version.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/mori)
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
        RENAME mori)
install(FILES completion.zsh DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions RENAME _mori)
install(FILES mori.conf.example DESTINATION ${CMAKE_INSTALL_DATADIR}/mori)
install(DIRECTORY kubernetes prometheus DESTINATION ${CMAKE_INSTALL_DATADIR}/mori)
install(PROGRAMS slurm/health-check slurm/prolog DESTINATION ${CMAKE_INSTALL_DATADIR}/mori/slurm)
# systemd looks in lib, also where libraries go to lib64. Nothing enables the timer.
install(DIRECTORY systemd/ DESTINATION lib/systemd/system)
install(FILES ../README.md ../CHANGELOG.md ../CONTRIBUTING.md ../SECURITY.md ../LICENSE TYPE DOC)
install(DIRECTORY ../docs TYPE DOC)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Bring up GPU nodes for RDMA, and the runtime that it validates")
set(CPACK_PACKAGE_DESCRIPTION "mori checks, sets up and diagnoses RDMA on GPU nodes. Its library has
MoE dispatch and combine, KV-cache transfer and symmetric memory.")
set(CPACK_PACKAGE_VENDOR "The mori developers")
set(CPACK_PACKAGE_CONTACT ${CPACK_PACKAGE_VENDOR})
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_STRIP_FILES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ibverbs-providers, openssh-client")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libibverbs-dev, perftest")

set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
set(CPACK_RPM_PACKAGE_LICENSE MIT)
set(CPACK_RPM_PACKAGE_DESCRIPTION ${CPACK_PACKAGE_DESCRIPTION})
set(CPACK_RPM_POST_INSTALL_SCRIPT_FILE ${CMAKE_CURRENT_SOURCE_DIR}/ldconfig.sh)
# Other packages own these folders.
foreach(folder ${CMAKE_INSTALL_LIBDIR}/cmake ${CMAKE_INSTALL_LIBDIR}/pkgconfig share/man share/man/man1
        share/man/man3 share/man/man5 share/bash-completion share/bash-completion/completions share/zsh
        share/zsh/site-functions lib/systemd lib/systemd/system)
  list(APPEND CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION /usr/${folder})
endforeach()
include(CPack)
