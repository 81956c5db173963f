"""Parses a study's YAML, with limits on its size and with the line number of each key."""

import json
import re
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from layers.error_context import map_problems
from layers.errors import InputError, Problem

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # after aliases are expanded
MAX_DEPTH = 20
NAMED_SECTIONS = ("model", "data")  # `data: NAME` is short for `data: {name: NAME}`
_MAX_DIGITS = 30
_MAX_KEY_LENGTH = 100
_IMPLICIT_TYPES = {
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "~|null|Null|NULL|",
    "merge": "<<",
    "int": rf"[-+]?(0|[1-9][0-9_]{{0,{_MAX_DIGITS}}})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
}

LineNumbers = dict[str, int]  # by key, such as space[0].lcnn; 0 for a key that an override has set


class _Loader(yaml.SafeLoader):
    """Resolves only `_IMPLICIT_TYPES`. PyYAML reads 1e-3 as a string, `no` as false, 010 as 8 and 1:30 as 90."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012


for _tag, _pattern in _IMPLICIT_TYPES.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


class _Child(NamedTuple):
    node: yaml.Node
    line_number: int  # of its key in a mapping, or of the item in a sequence


def read_yaml(path: Path) -> tuple[Any, LineNumbers]:
    size_bytes = path.stat().st_size
    if size_bytes > MAX_BYTES:
        raise InputError(f"a study file holds at most {MAX_BYTES:,} bytes, and this has {size_bytes:,}.")
    return _parse_yaml(path.read_bytes())


def add_line_numbers(path: Path, line_numbers: LineNumbers) -> AbstractContextManager[None]:
    """Give each problem of an InputError the study's path, and the line of its key or of the key's nearest parent."""

    def locate_problem(problem: Problem) -> Problem:
        if problem.location:  # its key belongs to another file
            return Problem(str(problem), location=str(path))
        key = problem.key
        while key and key not in line_numbers:
            key = _get_parent_key(key)
        line_number = line_numbers.get(key) if key else None
        return replace(problem, location=f"{path}: line {line_number}" if line_number else str(path))

    return map_problems(locate_problem)


def apply_override(document: dict[str, Any], line_numbers: LineNumbers, override: str) -> None:
    """Apply an override such as `space[0].lcnn.sparsity=0.9`, whose value is YAML, to both arguments.

    `data=NAME` is short for `data.name=NAME`, and likewise for `model`.
    """
    key, equals_sign, text = override.partition("=")
    key = key.strip()
    is_mapping = re.match(r"\s*(\{|\w+:\s)", text)
    if key in NAMED_SECTIONS and not is_mapping:
        key = f"{key}.name"
        if not text.lstrip().startswith(("'", '"')):
            text = json.dumps(text.strip(), ensure_ascii=False)  # a directory may be named 2024 or [old]
    key_parts = key.replace("[", ".").replace("]", "").split(".")
    if not equals_sign or not key_parts[-1]:
        raise InputError(f"--set takes key=value, such as data.size=96, got {override}.")
    try:
        value, _ = _parse_yaml(text)
        _set_nested_value(document, key_parts, value)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"--set {override} does not fit the study ({error}).") from None
    for known_key in (*line_numbers, key):
        if re.match(rf"{re.escape(key)}\b", known_key):
            line_numbers[known_key] = 0


def _get_parent_key(key: str) -> str:
    return key[: max(0, key.rfind("."), key.rfind("["))]


def _set_nested_value(container: Any, key_parts: list[str], value: Any) -> None:
    *parents, last = key_parts
    for part in parents:
        container = container[int(part)] if isinstance(container, list) else container.setdefault(part, {})
    container[int(last) if isinstance(container, list) else last] = value


def _parse_yaml(text: bytes | str) -> tuple[Any, LineNumbers]:
    try:
        line_numbers = _collect_line_numbers(yaml.compose(text, _Loader))
        return yaml.load(text, _Loader), line_numbers
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        location = f"line {error.problem_mark.line + 1}" if error.problem_mark else "the file"
        if "'\\t'" in str(error.problem):  # PyYAML has no error type for it
            raise InputError(f"{location} has a tab, which YAML does not allow there. Use spaces.") from None
        raise InputError(f"{location} is not valid YAML, {error.problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"is not UTF-8 text ({str(error).splitlines()[0]}).") from None
    except ValueError as error:  # a scalar that does not match its explicit tag, such as `!!int many`
        raise InputError(f"is not valid YAML, {error}.") from None
    except RecursionError:
        raise InputError(f"nests more than {MAX_DEPTH} deep.") from None


def _collect_line_numbers(root: yaml.Node | None) -> LineNumbers:
    """Return the line of each key. Reject duplicate keys and unbounded alias expansion, which PyYAML allows."""
    line_numbers = LineNumbers()
    queue = [(root, "", 0)]  # grows during the loop, so that its length counts all values
    for node, key, depth in queue:
        if depth > MAX_DEPTH or len(queue) > MAX_VALUES:
            raise InputError(f"nests more than {MAX_DEPTH} deep, or expands to more than {MAX_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            _check_scalar(node)
        for suffix, child in _get_children(node).items():
            child_key = (key + suffix[:_MAX_KEY_LENGTH]).lstrip(".")
            line_numbers[child_key] = child.line_number
            queue.append((child.node, child_key, depth + 1))
    return line_numbers


def _check_scalar(node: yaml.ScalarNode) -> None:
    is_quoted = bool(node.style)
    if not is_quoted and re.search("(^|:)\N{NO-BREAK SPACE}", node.value):
        raise InputError(f"line {_get_line_number(node)} has a no-break space, which YAML reads as a letter.")


def _get_children(node: yaml.Node | None) -> dict[str, _Child]:
    """Return the children of a sequence or a mapping, by the suffix of their keys: `[0]` or `.name`."""
    children: dict[str, _Child] = {}
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            children[f"[{index}]"] = _Child(item, _get_line_number(item))
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            line_number = _get_line_number(key)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"line {line_number} has a key that is not a scalar.")
            if earlier := children.get(f".{key.value}"):
                raise InputError(f"line {line_number} repeats the key {key.value:.40} of line {earlier.line_number}.")
            children[f".{key.value}"] = _Child(value, line_number)
    return children


def _get_line_number(node: yaml.Node) -> int:
    return node.start_mark.line + 1
