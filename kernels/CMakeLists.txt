plait_layer(kernels USES core)
