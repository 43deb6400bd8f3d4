plait_layer(transport USES core kernels control)
