# scripts/fuzz.sh builds these with Clang. This target only tells clang-tidy how they compile.
add_library(checkpoint_fuzzers OBJECT EXCLUDE_FROM_ALL fuzz/index.cpp fuzz/safetensors.cpp)
target_link_libraries(checkpoint_fuzzers PRIVATE plait_checkpoint)
