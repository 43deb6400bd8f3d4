# Builds the binding in an unpacked bundle, for the Python of its machine.
cmake_minimum_required(VERSION 3.18)
project(plait_binding LANGUAGES CXX)

set(OPTIMIZATION 2 CACHE STRING "A rehearsal has 0, which compiles faster")

get_filename_component(bundle ../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_FLAGS_RELEASE "-O${OPTIMIZATION} -DNDEBUG")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED PATHS ${bundle}/third_party/nanobind/cmake NO_DEFAULT_PATH)

file(GLOB sources ${bundle}/python/binding/*.cpp)
file(GLOB fmt ${bundle}/lib/libfmt.so*)
nanobind_add_module(_C NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_C PRIVATE ${bundle} ${bundle}/third_party/include)
target_link_libraries(_C PRIVATE ${bundle}/python/plait/libplait.so ${fmt})
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${bundle}/python/plait)
