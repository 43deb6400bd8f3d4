#!/usr/bin/env bash
# Leaves in dist/ a wheel that carries its own libraries, but for those of CUDA and MPI: the plug-ins
# must use the site's own.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# Debian 12's patchelf is too old for auditwheel.
pip install --quiet 'auditwheel>=6.2' 'patchelf>=0.17' wheel
rm -rf build-wheel/{bare,repaired,unpacked} dist/plait-*.whl
pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build-wheel/bare . \
  --config-settings build-dir=build-wheel
auditwheel repair --wheel-dir build-wheel/repaired build-wheel/bare/*.whl \
  --exclude 'libcublas*' --exclude 'libcudnn*' --exclude 'libmpi*' 2> build-wheel/repair.log ||
  { cat build-wheel/repair.log >&2; exit 1; }

# The licences of the libraries that it carries ask for their notices to go with them.
wheel unpack --dest build-wheel/unpacked build-wheel/repaired/*.whl > /dev/null
contents=$(echo build-wheel/unpacked/*)
notices=$(echo "$contents"/*.dist-info)/licenses
mkdir -p "$notices" dist
for library in "$contents"/plait.libs/*; do
  # auditwheel has put a hash into the name.
  name=$(basename "$library" | sed -E 's/-[0-9a-f]{8}\././')
  package=$(dpkg-query --search "*/$name" 2> /dev/null | head -n 1 | cut -d : -f 1) || true
  cp "/usr/share/doc/$package/copyright" "$notices/$package.txt" 2> /dev/null ||
    echo "Found no licence for $name; add it before you pass the wheel on." >&2
done
cp -r /usr/share/common-licenses "$notices" 2> /dev/null || true  # Debian's notices refer to these.
wheel pack --dest-dir dist "$contents" > /dev/null
ls dist/plait-*.whl
