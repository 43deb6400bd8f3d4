import subprocess

import pytest

from support.jobs import PLAIT

MOUNT = "mount -t tmpfs -o size=64m tmpfs /dev/shm"


def test_a_tensor_larger_than_dev_shm_is_summed(jobs):
    """Case L6."""
    container = ["unshare", "--mount", "--map-root-user", "sh", "-ec"]
    probe = subprocess.run([*container, MOUNT], capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        pytest.skip(f"a mount namespace cannot be made here: {probe.stderr}")
    jobs.write("""
        import shutil
        part = flow.full((24 << 20,), rank + 1.0)
        total = part.to_global(everyone, P).to_global(sbp=B).to_local()
        room = shutil.disk_usage("/dev/shm")
        print(total.min().item(), total.max().item(), room.total >> 20, room.used)
    """)
    job = jobs.start(*container, f'{MOUNT}; exec "$0" launch -n 4 train.py', PLAIT)
    assert job.status == 0, job.err
    assert job.out == "10.0 10.0 64 0\n" * 4
