plait_layer(control USES core)
