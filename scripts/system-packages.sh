#!/usr/bin/env bash
# Installs the Debian packages that a job lacks. Usage: system-packages.sh build|lint|fuzz
set -euo pipefail

case "${1:-}" in
  build)
    wanted=(ca-certificates ccache cmake g++ ninja-build pkg-config python3-dev python3-venv
            libboost-dev libcli11-dev libdnnl-dev libfmt-dev libgmock-dev libgoogle-glog-dev
            libgrpc++-dev libgtest-dev libhwy-dev libprotobuf-dev libxxhash-dev
            nlohmann-json3-dev protobuf-compiler protobuf-compiler-grpc) ;;
  lint) wanted=(clang-format clang-tidy libomp-dev) ;;
  fuzz) wanted=(clang libclang-rt-dev) ;;
  *) echo "usage: $0 build|lint|fuzz" >&2; exit 2 ;;
esac

if ! command -v dpkg-query > /dev/null; then
  echo "This system has no dpkg. Make sure that it has its own form of: ${wanted[*]}"
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  state=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2> /dev/null || true)
  [[ $state == installed* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing the system packages that are missing: ${missing[*]}"
as_root=()
if ((EUID != 0)); then
  command -v sudo > /dev/null || { echo "There is no sudo: install them as root." >&2; exit 1; }
  as_root=(sudo)
fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}"
