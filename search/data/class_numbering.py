"""Names and numbers the classes of boxes and of multi-label targets."""

from collections.abc import Mapping, Sequence

from layers.errors import InputError
from search.data.image_directory import normalize_class_name

_MAX_LISTED_CLASSES = 8


def clean_class_name(name: object) -> str:
    """Return a name from an annotation file in Unicode form NFC, with one plain space between its words."""
    return " ".join(normalize_class_name(name).split())


def find_stated_labels(names: Mapping[int, str], stated_classes: Sequence[str]) -> dict[int, int]:
    """Return the index in `stated_classes` for each label of `names`. Names that are all numbers are such indices."""
    indices = {clean_class_name(name): index for index, name in enumerate(stated_classes)}
    missing_names = [name for name in names.values() if name not in indices]
    if not missing_names:
        return {label: indices[name] for label, name in names.items()}
    numbers = {str(index): index for index in range(len(stated_classes))}
    if all(name in numbers for name in names.values()):
        return {label: numbers[name] for label, name in names.items()}
    if all(name.isdecimal() for name in missing_names):
        missing_names = [name for name in missing_names if name not in numbers] or missing_names
    listed_names = ", ".join(missing_names[:_MAX_LISTED_CLASSES])
    raise InputError(f"data.classes must hold every class of the data, and lacks {listed_names}.")
