"""Reads the files of an export directory, which is untrusted input."""

import json
from pathlib import Path
from typing import Any

from layers.errors import GraphError

EXPORT_FORMAT = 2
READABLE_FORMATS = (1, 2)  # format 1 lacks some keys of the manifest, which have defaults
MANIFEST_FILE = "manifest.json"


def get_export_file(directory: Path, name: str) -> Path:
    """Return the path of the file `name`. Raise GraphError if it is missing or resolves outside `directory`."""
    path = directory / name
    if not path.is_file():
        raise GraphError(f"{directory} is not an export: it has no {name}. `search export RUN --to DIR` writes one.")
    if not path.resolve().is_relative_to(directory.resolve()):
        raise GraphError(f"{path} is a link that leads out of its directory. Replace it with the file itself.")
    return path


def read_raw_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest as parsed JSON, with only the keys validated that `layers.load` needs."""
    path = get_export_file(directory, MANIFEST_FILE)
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
        if version in READABLE_FORMATS and not isinstance(manifest["measured"]["engine"], str):
            raise TypeError("measured.engine must be a string")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise GraphError(f"{path} is damaged: {error!r}") from None
    if version not in READABLE_FORMATS:
        raise GraphError(f"{directory} has format {version!r}, and this ConvSearch reads {EXPORT_FORMAT}. Upgrade it.")
    return dict(manifest)
