#!/usr/bin/env bash
# Builds and runs the C++ tests under some sanitizers. Usage: sanitize.sh address,undefined
set -euo pipefail
cd "$(dirname "$0")/.."

folder=build-${1%%,*}
cmake -S . -B "$folder" -G Ninja -DPLAIT_BUILD_TESTS=ON -DPLAIT_SANITIZE="$1" > /dev/null
cmake --build "$folder" --parallel "$(nproc)" --target test_programs

TSAN_OPTIONS="suppressions=$PWD/tests/support/tsan.supp halt_on_error=1" \
  ctest --test-dir "$folder" --output-on-failure
