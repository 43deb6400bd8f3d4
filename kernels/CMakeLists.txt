find_package(OpenMP REQUIRED COMPONENTS CXX)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
# oneDNN's own CMake package would also demand OpenCL, which only its GPU engine needs.
find_library(DNNL_LIBRARY dnnl REQUIRED)

plait_layer(kernels USES core LIBRARIES OpenMP::OpenMP_CXX PkgConfig::hwy ${DNNL_LIBRARY})

# Integers wrap, as in PyTorch. A multiply and an add are fused only where the source says so,
# since the compiler might fuse the body of a loop and its tail differently.
target_compile_options(plait_kernels PRIVATE -fwrapv -ffp-contract=off -fno-math-errno)
