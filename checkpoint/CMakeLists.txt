find_package(nlohmann_json 3.11 REQUIRED)

plait_layer(checkpoint USES core LIBRARIES nlohmann_json::nlohmann_json)
