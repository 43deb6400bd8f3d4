plait_layer(boxing USES core kernels transport)
