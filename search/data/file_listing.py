"""Lists the files under a directory, with a digest that changes whenever one of them does."""

import hashlib
import os
from array import array
from collections.abc import Iterator
from pathlib import Path

from layers.errors import InputError
from search.data.image_files import IMAGE_SUFFIXES

_IGNORED_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")


class FileListing:
    """Collects the files under `root` that have one of `suffixes`, and counts the others.

    The paths are in one buffer, since a million string objects would use more memory than the model.
    """

    def __init__(self, root: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> None:
        self.root = root
        self.skipped_count = 0
        self._suffixes = suffixes
        self._digest = hashlib.sha256(os.fsencode(root.resolve()))
        self._buffer = bytearray()
        self._offsets = array("q", [0])
        self._first_skipped_path = ""
        self._root_length = len(os.path.join(root, ""))  # noqa: PTH118

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def fingerprint(self) -> str:
        """A digest of the paths, sizes and modification times."""
        return self._digest.hexdigest()

    def get_relative_path(self, index: int) -> str:
        return os.fsdecode(bytes(self._buffer[self._offsets[index] : self._offsets[index + 1]]))

    def get_path(self, index: int) -> str:
        return os.path.join(self.root, self.get_relative_path(index))  # noqa: PTH118

    def describe_skipped_files(self) -> str:
        return describe_first(self._first_skipped_path, self.skipped_count)

    def add_directory(self, directory: os.DirEntry[str] | Path, excluded: frozenset[Path] = frozenset()) -> range:
        """Add the files of `iterate_files`, and return their indices."""
        start = len(self)
        for entry in self.iterate_files(directory, excluded):
            self.add_file(entry)
        return range(start, len(self))

    def iterate_files(
        self, directory: os.DirEntry[str] | Path, excluded: frozenset[Path] = frozenset()
    ) -> Iterator[os.DirEntry[str]]:
        """Yield the files in `directory` and its subdirectories, except those whose real path is in `excluded`."""
        real_path = Path(directory).resolve()
        if real_path in excluded:
            return
        for entry in list_entries(os.fspath(directory)):
            suffix = entry.name[entry.name.rfind(".") :]
            if entry.is_dir():
                yield from self.iterate_files(entry, excluded | {real_path})  # ends a cycle of symbolic links
            elif suffix.lower() not in self._suffixes:
                self.skip_file(entry)
            elif entry.is_file():
                yield entry
            else:
                raise InputError(f"{entry.path} is a broken link, or not a plain file.")

    def add_file(self, entry: os.DirEntry[str]) -> None:
        relative_path = os.fsencode(entry.path[self._root_length :])
        status = entry.stat()
        self._digest.update(b"%b %d %d %d\n" % (relative_path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        self._buffer += relative_path
        self._offsets.append(len(self._buffer))

    def skip_file(self, entry: os.DirEntry[str]) -> None:
        if not self.skipped_count:
            self._first_skipped_path = entry.path[self._root_length :]
        self.skipped_count += 1


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` that are not hidden, sorted by name."""
    with os.scandir(directory) as entries:
        visible_entries = [entry for entry in entries if not entry.name.startswith(_IGNORED_PREFIXES)]
    return sorted(visible_entries, key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    return [Path(entry.path) for entry in list_entries(directory) if entry.is_dir()]


def describe_first(first_name: str, count: int) -> str:
    """Return the name of the first of `count` items, and the number of the others."""
    return f"{first_name} and {count - 1:,} more" if count > 1 else first_name


def check_file_size(path: Path, max_bytes: int) -> None:
    size_bytes = path.stat().st_size
    if size_bytes > max_bytes:
        raise InputError(f"has {size_bytes:,} bytes, and the limit is {max_bytes:,}.", location=str(path))


def read_text_file(path: Path, max_bytes: int) -> str:
    check_file_size(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError("is not UTF-8 text. Save the file as UTF-8.", location=f"{path}: line {line_number}") from None
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}).", location=str(path)) from None
