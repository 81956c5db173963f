"""Rejects ONNX models that refer to external files."""

import re
from contextlib import suppress
from typing import Any

from layers.errors import GraphError

# The key by which an ONNX tensor names a file, after the last byte of its length. Searching the bytes comes first,
# because a deployment may lack the onnx package.
_EXTERNAL_DATA_KEY = re.compile(rb"location(?<=[\x00\x08]location)")


def check_self_contained(onnx_model: bytes) -> bytes:
    """Return the serialized `onnx_model`, or raise GraphError if one of its tensors may be in an external file."""
    if not _EXTERNAL_DATA_KEY.search(onnx_model):
        return onnx_model
    # A parameter may be named "location" too. The check fails closed: a model that cannot be parsed is rejected.
    with suppress(Exception):
        import onnx

        if not _has_external_data(onnx.load_from_string(onnx_model)):
            return onnx_model
    raise GraphError("an ONNX model must hold its own weights, and this one names a file for them")


def _has_external_data(message: Any) -> bool:
    """Search a protobuf message recursively, since attributes, branches and functions also hold tensors."""
    for field, value in message.ListFields():
        if not field.message_type:
            continue
        children = value if field.is_repeated else [value]
        if field.name == "external_data" or any(map(_has_external_data, children)):
            return True
    return False
