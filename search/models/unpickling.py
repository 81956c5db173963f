"""Reads the files of torch.save as plain data. No name in a file is imported, so none of its code can run.

Tensors, NumPy scalars and built-in containers are rebuilt here. Any other object becomes a `PickledObject`.
"""

import pickle
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
    "UntypedStorage": torch.uint8,
}


class PickledObject(dict[Any, Any]):
    """An instance of an unknown class. Its items and attributes are the dict's items."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "PickledObject":
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __init__(self, *arguments: Any, **_: Any) -> None:
        if len(arguments) == 1 and isinstance(arguments[0], dict):
            self.update(arguments[0])

    def __setstate__(self, state: Any) -> None:
        self.state = state
        if isinstance(state, dict):
            self.update(state | self)

    def __call__(self, *arguments: Any) -> "PickledObject":
        return PickledObject(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, _: Iterable[Any]) -> None:
        """Discard the elements of a list subclass."""


def load_torch_file(path: Path) -> Any:
    """Return the contents of a file in torch's zip format or its legacy format."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        return _load_zip(file) if is_zip else _load_legacy(file, path.stat().st_size)


def read_numpy_array(value: Any) -> list[Any] | None:
    """Return the elements of a pickled NumPy array, or None if `value` is something else."""
    if not isinstance(value, PickledObject):
        return None
    match type(value).__name__, value.state, value.arguments:
        case "_reconstruct", (_, _, _, _, list() as elements), _:
            return elements
        case ("_reconstruct", (_, _, dtype, _, bytes() as data), _) | ("_frombuffer", _, (data, dtype, _, _)):
            return list(np.frombuffer(data, dtype.arguments[0]).tolist())
    return None


def _load_zip(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/constants.pkl" in archive.namelist():
            raise pickle.UnpicklingError("it is a TorchScript archive")
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise pickle.UnpicklingError("it was saved on a big-endian machine")

        def read_storage(key: str, dtype: torch.dtype, _: int) -> Tensor:
            data = bytearray(archive.read(f"{root}/data/{key}"))
            return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

        with archive.open(f"{root}/data.pkl") as stream:
            return _DataUnpickler(stream, read_storage).load()


def _load_legacy(file: IO[bytes], file_size: int) -> Any:
    """Read three header pickles, the contents, a list of storage keys, and each storage after its 8-byte length."""
    storages: dict[str, Tensor] = {}

    def allocate_storage(key: str, dtype: torch.dtype, element_count: int) -> Tensor:
        if element_count * dtype.itemsize > file_size:
            raise EOFError("a tensor is larger than the file")
        storages[key] = torch.empty(element_count, dtype=dtype)
        return storages[key]

    def load_next() -> Any:
        return _DataUnpickler(file, allocate_storage).load()

    if load_next() != _LEGACY_MAGIC_NUMBER:
        raise pickle.UnpicklingError("it was not written by torch.save")
    load_next()  # the format's version
    load_next()  # the machine's type sizes
    contents = load_next()
    for key in load_next():
        file.read(8)
        buffer = storages[key].view(torch.uint8).numpy()
        if file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise EOFError("the file is truncated")
    return contents


def _rebuild_tensor(storage: Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    return storage.as_strided(size, stride, offset)


def _rebuild_numpy_scalar(dtype: PickledObject, data: Any = b"") -> Any:
    if not isinstance(data, bytes) or not data:
        return data or ""
    return np.frombuffer(data, dtype.arguments[0])[0].item()


def _rebuild_ordered_dict(items: Iterable[Any] = ()) -> PickledObject:
    return PickledObject(dict(items))


def _get_first_argument(value: Any = (), *_: Any) -> Any:
    return value


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch", "_rebuild_tensor"): _rebuild_tensor,
    ("torch", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch", "_rebuild_parameter"): _get_first_argument,
    ("torch", "_rebuild_parameter_with_state"): _get_first_argument,
    ("torch", "_rebuild_device_tensor_from_cpu_tensor"): _get_first_argument,
    ("torch", "_rebuild_from_type_v2"): lambda builder, _type, arguments, _state: builder(*arguments),
    ("collections", "OrderedDict"): _rebuild_ordered_dict,
    ("numpy", "scalar"): _rebuild_numpy_scalar,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # bytes, in pickle protocol 2
    ("builtins", "set"): _get_first_argument,
    ("__builtin__", "set"): _get_first_argument,
}


class _DataUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read_storage: Callable[[str, torch.dtype, int], Tensor]) -> None:
        super().__init__(file, encoding="latin1")
        self._read_storage = read_storage
        self._storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what is returned, so each result is a new object.
        if builder := _BUILDERS.get((module.partition(".")[0], name)):
            return lambda *arguments: builder(*arguments)
        return type(name, (PickledObject,), {})

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # the legacy format stores a module's class with its source code
            return identifier[1]
        _, storage_class, key, _, element_count, *_ = identifier
        if key not in self._storages:
            self._storages[key] = self._read_storage(key, _STORAGE_DTYPES[storage_class.__name__], element_count)
        return self._storages[key]
