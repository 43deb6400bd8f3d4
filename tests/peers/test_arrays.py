"""Sharing memory with PyTorch, whichever of the two libraries is imported first."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch" / "attention.py"

PROGRAM = """
import gc, threading
from torch.multiprocessing.reductions import StorageWeakRef

for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split():
    whole = (torch.arange(60).reshape(3, 4, 5) % 7).to(getattr(torch, name))
    for t in whole, whole.permute(2, 0, 1), whole[1:, ::2, 1::3], whole[0, 1, 2], \\
             whole[:1].expand(2, 4, 5):
        for x in plait.from_dlpack(t), plait.from_dlpack(torch.to_dlpack(t)), plait.as_tensor(t):
            assert (x.dtype.name, x.data_ptr(), x.stride()) == (name, t.data_ptr(), t.stride())
            assert x.clone().tolist() == t.tolist() == plait.tensor(t).tolist()
            for back in torch.from_dlpack(x), torch.from_dlpack(plait.to_dlpack(x)):
                assert (back.dtype, back.shape) == (t.dtype, t.shape)
                assert (back.data_ptr(), back.stride()) == (t.data_ptr(), t.stride())
assert torch.from_dlpack(plait.zeros(0, 3)).shape == plait.from_dlpack(torch.zeros(0, 3)).shape

# Writes show on the other side, and both libraries' threaded kernels work.
t = torch.randn(300, 300)
x = plait.from_dlpack(t)
x.mul_(2), t.add_(1)
torch.testing.assert_close(torch.from_dlpack(x @ x.T), t @ t.T, atol=1e-3, rtol=1e-4)

# Each side keeps the other's memory until it lets go, on whatever thread.
storage = StorageWeakRef(t.untyped_storage())
del t
assert not storage.expired()
del x
assert storage.expired()
gc.collect()
before = plait._C.memory_held()
lent = [torch.from_dlpack(plait.full((1 << 16,), 3.0))]
plait.zeros(1 << 16)
assert lent[0].eq(3).all()
thread = threading.Thread(target=lent.clear)
thread.start(), thread.join()
assert plait._C.memory_held() == before

try:
    plait.from_dlpack(torch.ones(2, requires_grad=True))
except BufferError as error:
    print("detach" in str(error))

# These outlive the interpreter.
torch.kept = torch.from_dlpack(plait.ones(4)), plait.to_dlpack(plait.ones(4))
plait.kept = plait.from_dlpack(torch.ones(4))
"""


@pytest.mark.parametrize("imports", ["plait, torch", "torch, plait"])
def test_tensors_are_shared_both_ways(imports):
    command = [sys.executable, "-c", f"import {imports}\n{PROGRAM}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


def test_the_example_moves_shards_inside_a_torchrun_job():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", EXAMPLE]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)
    assert job.returncode == 0, job.stderr
    assert "| rank 0 | rank 1 | rank 2 |" in job.stdout
    assert float(job.stdout.split()[-1]) < 1e-5
