# Names every missing system package at once, before a find_package fails on the first of them.

set(missing_packages "")

function(plait_require_program package)
  find_program(found NAMES ${ARGN} NO_CACHE)
  if(NOT found)
    set(missing_packages ${missing_packages} ${package} PARENT_SCOPE)
  endif()
endfunction()

# A library in a place of its own may be known only to pkg-config, as `module`.
function(plait_require_library package header module)
  find_path(found ${header} PATHS ENV CPATH NO_CACHE)
  if(NOT found)
    execute_process(COMMAND pkg-config --exists ${module} RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
      set(missing_packages ${missing_packages} ${package} PARENT_SCOPE)
    endif()
  endif()
endfunction()

if(NOT CMAKE_CXX_COMPILER)
  separate_arguments(chosen UNIX_COMMAND "$ENV{CXX}")
  plait_require_program(g++ ${chosen} c++ g++ clang++)
endif()
plait_require_program(pkg-config pkg-config pkgconf)
plait_require_program(protobuf-compiler protoc)
plait_require_program(protobuf-compiler-grpc grpc_cpp_plugin)
plait_require_library(libcli11-dev CLI/CLI.hpp CLI11)
plait_require_library(libdnnl-dev dnnl.h dnnl)
plait_require_library(libfmt-dev fmt/core.h fmt)
plait_require_library(libgoogle-glog-dev glog/logging.h libglog)
plait_require_library(libgrpc++-dev grpcpp/grpcpp.h grpc++)
plait_require_library(libhwy-dev hwy/highway.h libhwy)
plait_require_library(libprotobuf-dev google/protobuf/message_lite.h protobuf)
plait_require_library(libssl-dev openssl/hmac.h libcrypto)
plait_require_library(libxxhash-dev xxhash.h libxxhash)
plait_require_library(nlohmann-json3-dev nlohmann/json.hpp nlohmann_json)
if(SKBUILD AND NOT EXISTS "${Python_INCLUDE_DIR}/Python.h")
  list(APPEND missing_packages python3-dev)
endif()

if(missing_packages)
  list(JOIN missing_packages " " names)
  # The leading spaces keep CMake from wrapping the command.
  message(FATAL_ERROR "plait needs system packages that are missing. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${names}\n")
endif()
