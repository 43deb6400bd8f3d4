#!/usr/bin/env bash
# Makes .peers/, a Python with CPU PyTorch and transformers that also imports the plait of .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

[[ .peers/ready -nt scripts/peers.sh && .peers/ready -nt .venv/pyvenv.cfg ]] && exit 0

site_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

echo "Installing PyTorch and transformers into .peers; the first time takes a few minutes."
rm -rf .peers
if command -v micromamba > /dev/null; then
  # The binding is built for one minor version of Python.
  version=$(.venv/bin/python -c 'import sys; print(*sys.version_info[:2], sep=".")')
  micromamba create --quiet --yes --prefix "$PWD/.peers" --override-channels --channel conda-forge \
    "python=$version" 'pytorch=*=cpu*' transformers pytest
else
  .venv/bin/python -m venv .peers
  .peers/bin/pip install --quiet torch transformers pytest
fi

# This puts .venv last on the path, so it supplies only what .peers lacks.
.peers/bin/python -c 'import sys; print(f"import site; site.addsitedir({sys.argv[1]!r})")' \
  "$(site_of .venv/bin/python)" > "$(site_of .peers/bin/python)/plait-venv.pth"
.peers/bin/python -c 'import torch, transformers'
touch .peers/ready
