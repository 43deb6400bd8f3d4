# cuDNN proposes an engine that it must compile only if it can load a driver. The toolkit's stub of
# one will do, under the name that cuDNN asks for.
find_library(DRIVER_STUB cuda PATHS ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_BIN_DIR}/../lib64
             PATH_SUFFIXES stubs NO_DEFAULT_PATH)
if(NOT DRIVER_STUB)
  message(WARNING "The plans of the real cuDNN are not tested: the toolkit has no stub of a driver.")
  return()
endif()
file(CREATE_LINK ${DRIVER_STUB} ${CMAKE_CURRENT_BINARY_DIR}/libcuda.so.1 SYMBOLIC)

add_executable(real_cudnn_tests EXCLUDE_FROM_ALL plans_test.cpp)
add_dependencies(test_programs real_cudnn_tests)
target_link_libraries(real_cudnn_tests PRIVATE plait_cuda_calls ${CUDNN_LIBRARY} GTest::gtest_main)
target_compile_options(real_cudnn_tests PRIVATE -O0)
add_test(NAME real_cudnn COMMAND real_cudnn_tests --gtest_brief=1)
set_tests_properties(
  real_cudnn PROPERTIES TIMEOUT 900 ENVIRONMENT
                        LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}:${CUDAToolkit_LIBRARY_DIR})
# cuDNN leaks in modules that it unloads, where no suppression can name them. The tests against its
# double check the same code of plait for leaks.
set_property(TEST real_cudnn APPEND PROPERTY ENVIRONMENT LSAN_OPTIONS=detect_leaks=0)
