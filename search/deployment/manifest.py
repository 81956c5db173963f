"""Reads an export's manifest."""

from pathlib import Path

from layers.ir.export_directory import MANIFEST_FILE, read_raw_manifest
from search.data.preprocessing import Preprocessing
from search.storage.schemas import ExportManifest, translate_read_errors


def read_manifest(directory: Path) -> tuple[ExportManifest, Preprocessing]:
    """Return the validated manifest, and the preprocessing that it describes."""
    content = read_raw_manifest(directory)
    with translate_read_errors(directory / MANIFEST_FILE):
        manifest = ExportManifest.model_validate(content)
    return manifest, Preprocessing.from_stored(manifest.input)
