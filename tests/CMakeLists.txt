find_package(GTest REQUIRED)
add_custom_target(test_programs)

# plait_tests(FOLDER layer...) makes one test program from a folder, linked to those layers alone.
function(plait_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  list(TRANSFORM ARGN PREPEND plait_)
  add_executable(${folder}_tests EXCLUDE_FROM_ALL ${sources})
  add_dependencies(test_programs ${folder}_tests)
  target_link_libraries(${folder}_tests PRIVATE ${ARGN} GTest::gtest_main GTest::gmock)
  target_include_directories(${folder}_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  # A test is compiled for longer than it runs.
  target_compile_options(${folder}_tests PRIVATE -O0)
  add_test(NAME ${folder} COMMAND ${folder}_tests --gtest_brief=1)
  set_tests_properties(${folder} PROPERTIES TIMEOUT 900)
endfunction()

plait_tests(core core)
plait_tests(control core control)
plait_tests(transport core kernels control transport)
plait_tests(boxing core kernels control transport boxing)
plait_tests(worker core kernels control transport boxing worker ops)
plait_tests(plan core plan)
plait_tests(graph core kernels control transport boxing plan worker ops graph)

# scripts/fuzz.sh builds this with Clang. The target only tells clang-tidy how it compiles.
add_library(graph_fuzzers OBJECT EXCLUDE_FROM_ALL graph/fuzz/plan.cpp)
target_link_libraries(graph_fuzzers PRIVATE plait_graph)

add_subdirectory(kernels)
add_subdirectory(checkpoint)
add_subdirectory(transport)
if(TARGET plait_cuda)
  add_subdirectory(cuda)
endif()
