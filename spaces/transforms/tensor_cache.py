"""Files of tensors that one process computes and others read."""

import os
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write the file atomically, even if two processes write it at once."""
    partial_path = path.with_suffix(f".{os.getpid()}.partial")
    save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, partial_path)
    partial_path.replace(path)
