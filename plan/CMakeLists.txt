plait_layer(plan USES core)
