plait_layer(core LIBRARIES Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(plait_core PUBLIC fmt::fmt)
