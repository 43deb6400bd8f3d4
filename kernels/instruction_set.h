#pragma once

namespace plait::kernels {

/// Highway's name for the instructions that the CPU's inner loops use here, such as "AVX2".
const char* instruction_set();

}  // namespace plait::kernels
