"""Files that PyTorch writes or reads."""

import numpy as np
import pytest
import torch
from safetensors import torch as theirs

import plait as flow

KINDS = "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"
CODES = "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"


@pytest.mark.parametrize(("kind", "code"), list(zip(KINDS, CODES, strict=True)))
def test_every_8_bit_float_has_pytorchs_value(tmp_path, kind, code):
    header = b'{"x":{"dtype":"%b","shape":[256],"data_offsets":[0,256]}}' % code.encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(256)))
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{kind}")).float()
    np.testing.assert_array_equal(flow.load(tmp_path / "file")["x"].numpy(), expected.numpy())


def test_pytorch_loads_a_model_that_was_saved_with_checksums(tmp_path):
    ours, model = flow.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    flow.save(ours.state_dict(), tmp_path / "file")
    model.load_state_dict(theirs.load_file(tmp_path / "file"))
    assert model.weight.tolist() == ours.weight.tolist()
