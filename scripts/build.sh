#!/usr/bin/env bash
# Builds in build/ and installs into .venv. Python files are used where they lie.
set -euo pipefail
cd "$(dirname "$0")/.."

# With the default, Ninja runs two more compilers than there are cores.
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# The install lists the package's files, so it is made again when one comes or goes.
files=$(find python/plait -name '*.py' | sort)
if [[ .venv/installed -nt pyproject.toml && -f build/build.ninja &&
  $files == "$(cat .venv/installed)" ]]; then
  cmake --build build
  site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  cmake --install build --component python --prefix "$site" > /dev/null
else
  echo "Building plait; the first time takes several minutes."
  .venv/bin/pip install --quiet --no-build-isolation --no-deps --editable . \
    --config-settings build-dir=build --config-settings cmake.define.PLAIT_BUILD_TESTS=ON
  echo "$files" > .venv/installed
fi

# The program itself takes the place of pip's entry point. A copy and a rename, since a running job
# may be using the old one.
cp build/launcher/plait .venv/bin/plait.new
mv .venv/bin/plait.new .venv/bin/plait

# As pip does for an ordinary install. Where Python may not write bytecode, every rank would otherwise
# compile the package at every start.
.venv/bin/python -m compileall -q python/plait
