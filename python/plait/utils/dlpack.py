"""The DLPack functions, under the names that PyTorch and OneFlow give them."""

from plait._ops.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
