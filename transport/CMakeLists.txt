find_package(Boost 1.74 REQUIRED)
plait_layer(transport USES core kernels control LIBRARIES Boost::headers Threads::Threads)
if(PLAIT_SANITIZE STREQUAL "thread" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Asio's fences are beyond the sanitizer, and no matter: one thread at a time runs the loop.
  set_source_files_properties(tcp/tcp_fabric.cpp PROPERTIES COMPILE_OPTIONS -Wno-tsan)
endif()
