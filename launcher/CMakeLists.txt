find_package(CLI11 REQUIRED)

# The command carries its own copy of the two layers that it needs, so that it starts without
# loading the kernels' libraries.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(plait_command ${sources})
set_target_properties(plait_command PROPERTIES OUTPUT_NAME plait)
target_link_libraries(plait_command PRIVATE plait_core plait_control CLI11::CLI11 Threads::Threads)
target_compile_definitions(plait_command PRIVATE PLAIT_VERSION="${PROJECT_VERSION}")
target_compile_options(plait_command PRIVATE -O1)

set(include_root ${PROJECT_BINARY_DIR}/layers/launcher)
file(MAKE_DIRECTORY ${include_root})
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${include_root}/launcher SYMBOLIC)
target_include_directories(plait_command PRIVATE ${include_root})
