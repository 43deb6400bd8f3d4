# `cmake --install` gives what a C++ program needs. pip asks for the component `python` instead.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The library looks for its plug-ins beside itself.
foreach(plug_in plait_cuda plait_mpi)
  if(TARGET ${plug_in})
    list(APPEND plug_ins ${plug_in})
  endif()
endforeach()

if(SKBUILD)
  set(for_pip COMPONENT python EXCLUDE_FROM_ALL)
  install(TARGETS _C plait ${plug_ins} plait_command
          LIBRARY DESTINATION plait ${for_pip}
          RUNTIME DESTINATION plait/bin ${for_pip})
  install(FILES launcher/_plait_command.py DESTINATION . ${for_pip})
endif()

install(TARGETS plait EXPORT plait INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS plait_command ${plug_ins} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

configure_file(cmake/InstallHeaders.cmake.in InstallHeaders.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallHeaders.cmake)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/plait)
install(EXPORT plait NAMESPACE plait:: FILE plait-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(plait-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/plait-config.cmake ${PROJECT_BINARY_DIR}/plait-config-version.cmake
        DESTINATION ${package_folder})
