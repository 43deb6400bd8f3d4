"""DLPack, the protocol by which array libraries share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from plait import _C
from plait import ops as prim
from plait._device import DeviceLike, is_gpu

if TYPE_CHECKING:
    from plait._tensor import Tensor

_VERSION = 1, 0
_CPU, _CUDA = 1, 2  # DLPack's codes for the types of device.
_UNORDERED, _DEFAULT_STREAM = -1, 1


def is_foreign(data: object) -> bool:
    """Whether it is an array of a library other than NumPy and plait."""
    return hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray | _C.TensorBase)


def values_of(foreign: Any) -> Tensor:
    """`from_dlpack` of an array that is only to be read, even if its library tracks gradients."""
    return from_dlpack(foreign.detach() if getattr(foreign, "requires_grad", False) else foreign)


def from_dlpack(
    ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A local tensor on the memory of a DLPack capsule, or of an object that has `__dlpack__`.

    It has the array's strides, keeps its memory alive, and refuses writes if the array is
    read-only. Misaligned memory is copied, unless `copy` is False; with True, any is. So is an
    array that is not on `device`.
    """
    is_cuda = None if device is None else is_gpu("from_dlpack", device)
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
            shared = _C.from_capsule(ext_tensor.__dlpack__(max_version=_VERSION, copy=True))
            copy = None
    if is_cuda is not None and is_cuda != shared.is_cuda:
        if copy is False:
            raise BufferError(f"from_dlpack: the array is not on {device}, and may not be copied")
        return _C.to_device(shared, is_cuda)
    return prim.clone(shared) if copy else shared


def _capsule_of(producer: Any) -> Any:
    is_cuda = hasattr(producer, "__dlpack_device__") and producer.__dlpack_device__()[0] == _CUDA
    order = {"stream": _C.gpu_stream()} if is_cuda else {}
    try:
        return producer.__dlpack__(max_version=_VERSION, **order)
    except TypeError:  # It is from before DLPack 1.
        return producer.__dlpack__(**order)


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule on the memory of a local tensor, which one `from_dlpack` can use.

    A read-only tensor is refused, since a capsule from before DLPack 1 cannot be marked as such.
    """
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
    if tensor.is_cuda and stream is not None and (stream == 0 or stream < _UNORDERED):
        raise BufferError(f"__dlpack__: {stream} is no CUDA stream; the default one is 1")
    if not tensor.is_cuda and stream not in (None, _UNORDERED):
        raise BufferError(f"__dlpack__: a CPU tensor takes no stream, but got {stream!r}")
    if tensor.is_cuda and dl_device is not None and dl_device[0] == _CPU and copy is not False:
        tensor, copy = _C.to_device(tensor, False), False
    if dl_device is not None and tuple(dl_device) != device_of(tensor):
        raise BufferError(
            f"__dlpack__: the tensor is on DLPack's device {device_of(tensor)}, not {dl_device}"
        )
    is_versioned = max_version is not None and max_version[0] >= _VERSION[0]
    follower = (stream or _DEFAULT_STREAM) if tensor.is_cuda and stream != _UNORDERED else None
    return _C.to_capsule(prim.clone(tensor) if copy else tensor, is_versioned, follower)


def device_of(tensor: Tensor) -> tuple[int, int]:
    """DLPack's code for the type of the tensor's device, and the device's index."""
    return (_CUDA, _C.gpu_index()) if tensor.is_cuda else (_CPU, 0)


def _check_local(op: str, tensor: _C.TensorBase) -> None:
    if tensor.is_global:
        raise BufferError(f"{op}: a global tensor is not in one memory; export its to_local()")
