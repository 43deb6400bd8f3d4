# The whole library, which gRPC loads anyway: beside it, the lite one would define everything twice.
pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET protobuf)
find_program(PROTOC protoc REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/generated)
set(file ${generated}/plan/file.pb)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${file}.cc ${file}.h
  COMMAND ${PROTOC} -I ${PROJECT_SOURCE_DIR} --cpp_out=${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/file.proto
  DEPENDS file.proto)

plait_layer(plan USES core LIBRARIES PkgConfig::protobuf)
target_sources(plait_plan PRIVATE ${file}.cc)
target_include_directories(plait_plan SYSTEM PRIVATE ${generated})
