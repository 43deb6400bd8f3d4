plait_layer(graph USES ops plan)
