find_package(Boost 1.74 REQUIRED)
plait_layer(transport USES core kernels control LIBRARIES Boost::headers Threads::Threads)
