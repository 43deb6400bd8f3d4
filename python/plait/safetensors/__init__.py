"""Reading and writing safetensors files, for local and global tensors.

`open_file(path)[name].load_into(parameter)` makes each rank read only its own region, and
`save_file(module.state_dict(), path)` writes whole values from one rank.
"""

from plait.safetensors._read import StoredTensor, TensorFile, load_file, open_file, open_index
from plait.safetensors._write import save_file

__all__ = ["StoredTensor", "TensorFile", "load_file", "open_file", "open_index", "save_file"]
