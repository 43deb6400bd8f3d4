add_executable(planner EXCLUDE_FROM_ALL planner.cpp)
target_link_libraries(planner PRIVATE plait)
add_custom_target(bench_programs DEPENDS planner)

add_executable(rendezvous EXCLUDE_FROM_ALL rendezvous.cpp)
target_link_libraries(rendezvous PRIVATE plait_core plait_control)
add_dependencies(bench_programs rendezvous)
