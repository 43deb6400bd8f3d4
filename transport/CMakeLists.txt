plait_layer(transport USES core kernels control LIBRARIES Threads::Threads ${CMAKE_DL_LIBS})

# The plug-in alone is linked to MPI.
get_target_property(sources plait_transport SOURCES)
list(FILTER sources EXCLUDE REGEX "/mpi/plugin.cpp$")
set_target_properties(plait_transport PROPERTIES SOURCES "${sources}")

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_library(plait_mpi MODULE mpi/plugin.cpp)
  target_include_directories(plait_mpi PRIVATE ${PROJECT_BINARY_DIR}/layers/transport)
  target_link_libraries(plait_mpi PRIVATE MPI::MPI_CXX Threads::Threads)
  # Beside libplait.so, and with the way to a site's MPI that lies outside the loader's path.
  set_target_properties(plait_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                             INSTALL_RPATH_USE_LINK_PATH ON)
endif()
