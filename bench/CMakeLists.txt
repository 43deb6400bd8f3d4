add_executable(planner EXCLUDE_FROM_ALL planner.cpp)
target_link_libraries(planner PRIVATE plait)
add_custom_target(bench_programs DEPENDS planner)
