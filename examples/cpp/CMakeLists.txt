cmake_minimum_required(VERSION 3.25)
project(plait_examples LANGUAGES CXX)

find_package(plait 0.1 REQUIRED)

foreach(program boxing serve train)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE plait::plait)
endforeach()
