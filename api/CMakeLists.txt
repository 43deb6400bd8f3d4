find_package(nlohmann_json 3.11 REQUIRED)

plait_layer(api USES graph checkpoint LIBRARIES nlohmann_json::nlohmann_json)
