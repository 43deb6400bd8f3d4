#pragma once

/// Marks arithmetic that is compiled for the CPU and for a GPU. A constexpr function needs no mark.
#ifdef __CUDACC__
#define PLAIT_HOST_DEVICE __host__ __device__
#else
#define PLAIT_HOST_DEVICE
#endif
