plait_layer(worker USES boxing)
