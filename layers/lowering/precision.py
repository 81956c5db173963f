"""Makes torch compute fp32 in full precision, whatever the user's code has configured."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def disable_reduced_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and bfloat16 arithmetic for fp32 operators on `device`.

    Only `fp32_precision` is used, since torch raises on reading `allow_tf32` once a program has set the former.
    """
    backends: Any = torch.backends
    if device.type == "cuda":
        operators = backends.cudnn.conv, backends.cuda.matmul
    else:
        operators = backends.mkldnn.conv, backends.mkldnn.matmul
    with ExitStack() as stack:
        for operator in operators:
            if operator.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
                operator.fp32_precision = "ieee"
        yield


@contextmanager
def reconcile_cudnn_precision() -> Iterator[None]:
    """Make `cudnn.allow_tf32` readable, as torch.export requires, in a program that has set `fp32_precision`."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        try:
            _ = cudnn.allow_tf32
        except RuntimeError:
            for operator in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            cudnn.allow_tf32 = True
        yield
