"""DLPack, the protocol by which array libraries share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from plait import _C
from plait._device import DeviceLike, check_available
from plait._ops import primitives as prim

if TYPE_CHECKING:
    from plait._tensor import Tensor

_VERSION = 1, 0
_CPU = 1, 0  # DLPack's code for the device type, and the index.


def is_foreign(data: object) -> bool:
    """Whether it is an array of a library other than NumPy and plait."""
    return hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray | _C.TensorBase)


def from_dlpack(
    ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A local tensor on the memory of a DLPack capsule, or of an object that has `__dlpack__`.

    It has the array's strides, keeps its memory alive, and refuses writes if the array is
    read-only. Misaligned memory is copied, unless `copy` is False; with True, any is.
    """
    check_available("from_dlpack", device)
    if isinstance(ext_tensor, _C.TensorBase):
        _check_local("from_dlpack", ext_tensor)
        shared = ext_tensor.detach()
    elif not hasattr(ext_tensor, "__dlpack__"):
        shared = _C.from_capsule(ext_tensor)
    else:
        capsule = _capsule_of(ext_tensor)
        try:
            shared = _C.from_capsule(capsule)
        except ValueError as misaligned:
            if copy is False:
                raise BufferError(f"from_dlpack: {misaligned}") from None
            return _C.from_capsule(ext_tensor.__dlpack__(max_version=_VERSION, copy=True))
    return prim.clone(shared) if copy else shared


def _capsule_of(producer: Any) -> Any:
    try:
        return producer.__dlpack__(max_version=_VERSION)
    except TypeError:  # It is from before DLPack 1.
        return producer.__dlpack__()


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule on the memory of a local tensor, which one `from_dlpack` can use."""
    if not isinstance(tensor, _C.TensorBase):
        raise TypeError(f"to_dlpack: expected a tensor, not {type(tensor).__name__}")
    _check_local("to_dlpack", tensor)
    return export(tensor.detach())


def export(
    tensor: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule for another library's `from_dlpack`, versioned if `max_version` allows that."""
    _check_local("__dlpack__", tensor)
    if tensor.requires_grad:
        raise BufferError("__dlpack__: the tensor requires grad; export its detach()")
    if stream not in (None, -1):
        raise BufferError(f"__dlpack__: a CPU tensor takes no stream, but got {stream!r}")
    if dl_device is not None and tuple(dl_device) != device_of(tensor):
        raise BufferError(
            f"__dlpack__: the tensor is on DLPack's device {device_of(tensor)}, not {dl_device}"
        )
    is_versioned = max_version is not None and max_version[0] >= _VERSION[0]
    return _C.to_capsule(prim.clone(tensor) if copy else tensor, is_versioned)


def device_of(tensor: Tensor) -> tuple[int, int]:
    """DLPack's code for the type of the tensor's device, and the device's index."""
    return _CPU


def _check_local(op: str, tensor: _C.TensorBase) -> None:
    if tensor.is_global:
        raise BufferError(f"{op}: a global tensor is not in one memory; export its to_local()")
