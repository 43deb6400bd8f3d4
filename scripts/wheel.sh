#!/usr/bin/env bash
# Leaves in dist/ a wheel that carries its own libraries, but for those of CUDA and MPI: the plug-ins
# must use the site's own.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# Debian 12's patchelf is too old for auditwheel.
pip install --quiet 'auditwheel>=6.2' 'patchelf>=0.17'
rm -rf build-wheel/bare dist/plait-*.whl
pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build-wheel/bare . \
  --config-settings build-dir=build-wheel
auditwheel repair --wheel-dir dist build-wheel/bare/*.whl \
  --exclude 'libcublas*' --exclude 'libcudnn*' --exclude 'libmpi*' 2> build-wheel/repair.log ||
  { cat build-wheel/repair.log >&2; exit 1; }
ls dist/plait-*.whl
