#!/usr/bin/env bash
# Runs each libFuzzer target under the address and undefined-behaviour sanitizers.
# Usage: fuzz.sh SECONDS. The inputs that it finds, and any that crashes, stay in build-fuzz/.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:?usage: fuzz.sh SECONDS}
scripts/system-packages.sh build
scripts/system-packages.sh fuzz

fixtures=tests/checkpoint/data/v1
mkdir -p build-fuzz/{objects,safetensors-inputs,index-inputs}
cp $fixtures/nest.safetensors $fixtures/checkpoint/*.safetensors build-fuzz/safetensors-inputs
cp $fixtures/checkpoint/plait-index.json build-fuzz/index-inputs
# The target seals its input itself, so it also needs the contents without their envelope.
sed 's/^.*"contents"://; s/}$//' $fixtures/checkpoint/plait-index.json \
  > build-fuzz/index-inputs/contents

flags=(-std=c++20 -O1 -g1 -I. -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
for source in checkpoint/*.cpp core/error.cpp; do
  clang++ "${flags[@]}" -c "$source" -o "build-fuzz/objects/$(basename "$source").o"
done
for target in safetensors index; do
  clang++ "${flags[@]}" tests/checkpoint/fuzz/$target.cpp build-fuzz/objects/*.o -lfmt \
    -o build-fuzz/$target
  build-fuzz/$target -max_total_time="$seconds" -artifact_prefix=build-fuzz/$target- \
    -verbosity=0 -print_final_stats=1 build-fuzz/$target-inputs
done
