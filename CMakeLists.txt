cmake_minimum_required(VERSION 3.25)
project(plait VERSION 0.1.0 LANGUAGES C CXX)

option(PLAIT_BUILD_TESTS "Build the GoogleTest programs and the C++ benchmarks" OFF)
set(PLAIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/Settings.cmake)
include(cmake/Layer.cmake)

# A layer may use only the layers listed before it.
foreach(layer core kernels control transport boxing plan worker ops graph checkpoint)
  add_subdirectory(${layer})
  list(APPEND PLAIT_LAYERS plait_${layer})
endforeach()

add_library(plait SHARED)
target_link_libraries(plait PRIVATE ${PLAIT_LAYERS})
target_link_libraries(plait PUBLIC fmt::fmt)
target_include_directories(plait INTERFACE ${PROJECT_SOURCE_DIR})

add_subdirectory(launcher)
if(SKBUILD)
  add_subdirectory(python)
endif()
if(PLAIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
