"""Reads boxes from YOLO text files: one for each image, with a line for each object."""

from collections.abc import Sequence
from pathlib import Path

from layers.error_context import error_location
from layers.errors import InputError
from search.config.yaml_parser import read_yaml
from search.data.boxes import BoxTable, parse_box_label
from search.data.class_numbering import clean_class_name
from search.data.file_listing import FileListing, read_text_file
from search.data.file_matching import pair_files
from search.data.layout import find_unannotated_items, list_images, list_split_directories
from search.data.source import DatasetSource

LABEL_SUFFIXES = frozenset([".txt"])
MAX_YOLO_FILE_BYTES = 2**22
_NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_MAX_OVERHANG = 0.05  # of a coordinate beyond [0, 1], which annotation tools write at an image's edge


def read_yolo(
    root: Path, label_root: Path, label_directories: list[Path], stated_classes: Sequence[str] | None
) -> DatasetSource:
    """Return the images under `root` with the boxes in `label_directories`, which are in `label_root`."""
    images = list_images(root)
    files = FileListing(label_root, LABEL_SUFFIXES)
    for directory in label_directories:
        for entry in files.iterate_files(directory):
            if entry.name not in _NAME_FILES:
                files.add_file(entry)
    pairs = pair_files(images, files)
    background_items = find_unannotated_items(images, pairs.item_splits)
    table = BoxTable(is_relative=True, item_splits=pairs.item_splits | background_items)
    table.names = _read_names([root, *label_directories, *(directory.parent for directory in label_directories)])
    for item, file_index in pairs.annotations.items():
        _read_label_file(Path(files.get_path(file_index)), item, table)
    notes = (
        [f"Images without a label file, and so without objects: {len(background_items):,}"] if background_items else []
    )
    return table.create_source(images, files.fingerprint, stated_classes, notes + pairs.notes)


def _read_label_file(path: Path, item: int, table: BoxTable) -> None:
    for line_number, line in enumerate(read_text_file(path, MAX_YOLO_FILE_BYTES).split("\n"), 1):
        if fields := line.partition("#")[0].split():
            try:
                table.add_box(item, _parse_corners(fields), parse_box_label(fields[0]))
            except InputError as error:
                raise InputError(str(error), location=f"{path}: line {line_number}") from None


def _parse_corners(fields: list[str]) -> tuple[float, ...]:
    try:
        x, y, width, height = values = [float(field) for field in fields[1:]]
    except ValueError:
        rule = "must be five numbers between spaces: the class, the centre's x and y, the width and the height"
        raise InputError(f"{rule}, got {' '.join(fields)!r:.80}.") from None
    if min(width, height) < 0 or not all(-_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG for value in values):
        raise InputError(f"the coordinates must be fractions of the image's sides, got {' '.join(fields[1:]):.80}.")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _read_names(directories: list[Path]) -> dict[int, str]:
    """Return the class names by label from the first file that has them, or none without such a file."""
    directories = [path for directory in directories for path in (directory, *list_split_directories(directory))]
    paths = [directory / name for name in _NAME_FILES for directory in directories]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        return {}
    if path.suffix not in (".yaml", ".yml"):
        lines = map(str.strip, read_text_file(path, MAX_YOLO_FILE_BYTES).split("\n"))
        return dict(enumerate(map(clean_class_name, filter(None, lines))))
    with error_location(str(path)):
        document, _ = read_yaml(path)
        names = document.get("names") if isinstance(document, dict) else None
        if not isinstance(names, list | dict):
            raise InputError(f"names must be a list, or a mapping from class numbers, got {names!r:.60}.")
        items = names.items() if isinstance(names, dict) else enumerate(names)
        return {parse_box_label(label): clean_class_name(label if name is None else name) for label, name in items}
