"""A CUDA device without a GPU, made of torch's fake tensors.

A fake tensor has a device, a shape and strides, and its mode rejects an operator that mixes devices. It has no values,
which the trainer's set-up reads. So each operator also runs on the CPU, in a buffer attached to the fake storage.
Autograd's engine would ask the driver for CUDA's streams, so torch's C++ code is told that the device is `meta`.
"""

import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
META = torch.device("meta")
FREE_BYTES = 8 * 2**30

aten = torch.ops.aten
_ROOT = Path(__file__).parents[1]
_INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class FakeGpu(TorchDispatchMode):
    """Runs the operators of the fake device, and records those that make the host wait for a real one."""

    def __init__(self):
        super().__init__()
        self.synchronizations = []  # each is an operator, and the line that called it
        self.uploaded_bytes = 0
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default:
            return META
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device = kwargs.get("device")
        is_on_device = any(isinstance(tensor, FakeTensor) for tensor in tensors)
        if not is_on_device and not (device and device != CPU):
            return operator(*args, **kwargs)
        if operator.namespace == "prim" or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if self._check_operator(operator, args, kwargs, tensors):
            self.synchronizations.append(f"{operator} at {_find_caller()}")
        host_args, host_kwargs = tree_map(_convert_to_host, (args, kwargs))
        result = operator(*host_args, **host_kwargs)
        if device == CPU:
            return result
        arguments = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), tree_leaves((args, kwargs)), strict=True))

        def convert_result(value):
            if not isinstance(value, torch.Tensor):
                return value
            return arguments[id(value)] if id(value) in arguments else self._create_tensor(value)

        return tree_map(convert_result, result)

    def _check_operator(self, operator, args, kwargs, tensors):
        """Raise if the operator mixes devices, and return whether it synchronizes."""
        if operator is aten._to_copy.default:
            is_upload = kwargs.get("device", args[0].device) != CPU
            return self._check_copy(args[0], is_upload, kwargs.get("non_blocking"))
        if operator is aten.copy_.default:
            return self._check_copy(args[1], args[0].is_cuda, any(args[2:]) or kwargs.get("non_blocking"))
        if operator.overloadpacket in _INDEXING_OPERATORS and args[0].is_cuda:
            # Indices may be on the host, and are then copied. A mask's count of ones is read.
            has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
            return has_mask or any(tensor.is_cpu for tensor in tensors)
        if tensors:
            FakeTensor._find_common_device(operator, [self._convert_to_fake(tensor) for tensor in tensors])
        return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))

    def _check_copy(self, source, is_target_on_device, is_non_blocking):
        """Return whether a copy synchronizes. Across devices, only one from pinned memory does not."""
        if source.is_cuda:
            return not is_target_on_device
        self.uploaded_bytes += source.nbytes
        return not (is_non_blocking and hasattr(source.untyped_storage(), "is_fake_pinned"))

    def _convert_to_fake(self, tensor):
        if isinstance(tensor, FakeTensor):
            return tensor
        return FakeTensor(self.fake_mode, torch.empty(tensor.shape, device="meta"), tensor.device)

    def _create_tensor(self, values):
        meta = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device="meta")
        tensor = FakeTensor(self.fake_mode, meta, CUDA)
        tensor.untyped_storage().buffer = values.untyped_storage()
        return tensor


@contextmanager
def use_fake_gpu():
    """Make CUDA usable for the block, and yield its FakeGpu."""
    gpu = FakeGpu()
    create_generator = torch.Generator
    with gpu.fake_mode:  # registers a device guard that needs no driver
        pass
    with ExitStack() as stack:
        replacements = {
            "torch.cuda._lazy_init": lambda: None,
            "torch.cuda.default_generators": (create_generator(),),
            "torch.cuda.get_rng_state": lambda device: None,
            "torch.cuda.set_rng_state": lambda state, device: None,
            "torch.cuda.is_bf16_supported": lambda including_emulation=True: False,
            "torch.cuda.mem_get_info": lambda device: (FREE_BYTES, FREE_BYTES),
            "torch.Generator": lambda device="cpu": create_generator(),
            "torch.Tensor.pin_memory": _pin_memory,
        }
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        attributes = {
            "is_cuda": True,
            "is_meta": False,
            "to": _convert_tensor,
            "tolist": lambda tensor: tensor.cpu().tolist(),
            "__deepcopy__": _copy_tensor,
            "__getitem__": lambda tensor, key: torch.Tensor.__getitem__(tensor, _convert_key(key)),
            "__setitem__": lambda tensor, key, value: torch.Tensor.__setitem__(tensor, _convert_key(key), value),
        }
        stack.enter_context(patch.multiple(FakeTensor, **attributes))
        # With this, `torch.tensor(..., device=...)` copies through an operator.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(gpu)


def _convert_to_host(value):
    """Return a fake tensor's values as a view of its buffer, and the CPU in place of a device."""
    if isinstance(value, FakeTensor):
        buffer = value.untyped_storage().buffer
        return torch.empty(0, dtype=value.dtype).set_(buffer, value.storage_offset(), value.shape, value.stride())
    return CPU if isinstance(value, torch.device) else value


def _pin_memory(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().is_fake_pinned = True
    return pinned


def _convert_tensor(tensor, *args, **kwargs):
    """Call `Tensor.to`, which must not copy a tensor that is already on the device."""
    args = [META if isinstance(value, torch.device) and value != CPU else value for value in args]
    return torch.Tensor.to(tensor, *args, **kwargs)


def _convert_key(key):
    """Convert an index's lists to tensors on the host. On `meta`, torch would drop their values."""
    if isinstance(key, tuple):
        return tuple(map(_convert_key, key))
    return torch.tensor(key, dtype=torch.long) if isinstance(key, list) else key


def _copy_tensor(tensor, memo):
    copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


def _find_caller():
    """Return the innermost line of the project that led here."""
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename)
        if frame.filename != __file__ and path.is_relative_to(_ROOT) and "site-packages" not in path.parts:
            return f"{path.relative_to(_ROOT)}:{frame.lineno}"
    return "an unknown line"
