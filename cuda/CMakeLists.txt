# libplait_cuda.so: the runtime in this folder, and the kernels in kernels/cuda/.

find_package(CUDAToolkit 13)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT (CUDAToolkit_FOUND AND CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY AND NCCL_INCLUDE_DIR))
  message(WARNING "The CUDA plug-in is left out: it needs CUDA 13, cuDNN 9 and NCCL's header.")
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES)
  # The last one also keeps its PTX, which the driver compiles for a later GPU.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
# CMake learnt this flag in 3.25.2, just after the version that Debian 12 has.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
if(CCACHE)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()
# The project's options are g++'s.
get_directory_property(host_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cpp
     ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
add_library(plait_cuda MODULE ${sources})
target_compile_options(
  plait_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>"
                     "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda;--fmad=false>")
# fmt 9 turns constexpr off for nvcc, and then does not compile as C++20.
target_compile_definitions(plait_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:FMT_USE_CONSTEXPR=1>)
target_include_directories(plait_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                     ${CUDNN_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
# The driver and NCCL are looked for when they are first needed.
target_link_libraries(plait_cuda PRIVATE plait CUDA::cudart_static CUDA::cublasLt ${CUDNN_LIBRARY}
                                         ${CMAKE_DL_LIBS})
set_target_properties(plait_cuda PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON
                                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
