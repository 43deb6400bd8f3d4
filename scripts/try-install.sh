#!/usr/bin/env bash
# Installs plait as a new user would, outside the checkout, and runs it. Usage: try-install.sh WAY...
#
#   wheel    the wheel of dist/ in a new environment
#   torch    the same beside pip's PyTorch, which is several gigabytes
#   git      the last commit, by its git URL, in a new environment
#   debian   the wheel in a Debian that has only Python, where a source build must name what it lacks
#   clone    `make demo` and `make test` from a clone in that Debian, as a user with sudo
#
# The last two need root. Their mounts are in a namespace of their own, and end with it.
# DEBIAN_BASE may name a folder that debootstrap has filled already.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD

way_wheel() {
  new_environment "$(the_wheel)"
  run_demo
}

way_torch() {
  new_environment "$(the_wheel)" torch
  for imports in "plait, torch" "torch, plait"; do
    venv/bin/python -c "import $imports
x = torch.randn(300, 300)
y = plait.from_dlpack(x)
torch.testing.assert_close(torch.from_dlpack(y @ y), x @ x, atol=1e-3, rtol=0)"
  done
  venv/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    "$checkout/examples/pytorch/attention.py"
}

way_git() {
  # With the build folder at this place, ccache knows the objects from the checkout's build.
  new_environment "git+file://$checkout" --config-settings build-dir=build
  run_demo
}

way_debian() {
  new_debian python3-venv
  cp "$(the_wheel)" debian/tmp
  git clone --quiet "$checkout" debian/tmp/plait
  in_debian bash -euc '
    cd /tmp
    python3 -m venv venv
    venv/bin/pip install --quiet plait-*.whl
    venv/bin/plait doctor
    venv/bin/plait launch -n 2 plait/examples/gpt2/demo.py --steps 50
    venv/bin/pip wheel ./plait 2>&1 | grep "apt-get install g++ .*libdnnl-dev .*python3-dev"'
}

way_clone() {
  new_debian make sudo
  git clone --quiet "$checkout" debian/tmp/plait
  in_debian bash -euc '
    useradd --create-home user
    echo "user ALL=(ALL) NOPASSWD: ALL" > /etc/sudoers.d/user
    chown -R user: /tmp/plait'
  local settings=()
  if command -v ccache > /dev/null && [[ -d $(ccache -k cache_dir) ]]; then
    # It only saves time: a hit still needs the compiler and every header.
    lent_cache=$(ccache -k cache_dir)
    settings=(CXX=g++ CCACHE_DIR=/media CCACHE_READONLY=1 CCACHE_NOSTATS=1 CCACHE_NOHASHDIR=1
              CCACHE_TEMPDIR=/tmp/ccache "CCACHE_BASEDIR=$(ccache -k base_dir)")
  fi
  for target in demo test; do
    in_debian runuser -u user -- env "${settings[@]}" make -C /tmp/plait "$target"
  done
}

the_wheel() {
  compgen -G "$checkout/dist/plait-*.whl" || { echo "There is no wheel; run: make wheel" >&2; exit 1; }
}

new_environment() {
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip install --quiet "$@"
}

run_demo() {
  cp -r "$checkout/examples" .
  venv/bin/plait launch -n 2 examples/gpt2/demo.py --steps 50
}

# With Python, and the given packages. It reaches the network as this machine does.
new_debian() {
  "$checkout/scripts/system-packages.sh" debian
  if [[ ${DEBIAN_BASE:-} ]]; then
    cp -a "$DEBIAN_BASE" debian
  else
    debootstrap --variant=minbase bookworm debian > /dev/null
  fi
  for file in /etc/{hosts,resolv.conf,pip.conf} /usr/local/share/ca-certificates; do
    [[ ! -e $file ]] || cp -rL --parents "$file" debian
  done
  in_debian apt-get update -qq
  in_debian env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends ca-certificates python3 "$@" > /dev/null
}

# In a plain chroot, a user could not make the namespaces that the tests of several machines need.
in_debian() {
  unshare --mount --pid --kill-child bash -euc '
    mount --bind debian debian
    cd debian
    mount -t proc proc proc
    mount --rbind /dev dev
    mount --rbind /sys sys
    [[ -z $0 ]] || mount --bind --read-only "$0" media
    pivot_root . mnt
    hash -r
    umount --lazy /mnt
    env -i HOME=/root LANG=C.UTF-8 PATH=/usr/sbin:/usr/bin "$@"
    exit' "${lent_cache:-}" "$@"
}

for way in "${@:-none}"; do
  declare -F "way_$way" > /dev/null || { sed -n '2,8s/^# \?//p' "$checkout/scripts/try-install.sh" >&2; exit 2; }
  if [[ $way == debian || $way == clone ]] && ((EUID != 0)); then
    echo "The way $way needs root; run: sudo $0 $way" >&2
    exit 2
  fi
done
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
for way; do
  echo "== $way"
  mkdir "$scratch/$way"
  cd "$scratch/$way"
  "way_$way"
done
echo "These ways work: $*"
