plait_layer(core LIBRARIES Threads::Threads)
target_link_libraries(plait_core PUBLIC fmt::fmt)
