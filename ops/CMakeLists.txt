plait_layer(ops USES worker)
