find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_C NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_C PRIVATE plait)
set_target_properties(_C PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS _C plait LIBRARY DESTINATION plait COMPONENT python)
