"""Seeded random mutations of YAML, JSON, SQLite, safetensors and ONNX files."""

import json
import sqlite3
import struct
from contextlib import closing

import yaml

_EDGE_VALUES = [
    *(None, True, 0, -1, 1, 2, 3, 64, 0.5, -0.5, 2**31, 10**30, 1e308, float("nan"), float("inf")),
    *("", "x", "50%", "1e999", "../x", "\x00", "\x1b[2J", "\ud800"),
    *([], [[]], [0], [1, 2, 3], ["x"]),
    *({}, {"x": 1}, {"min": 1, "max": 0}, {"min": 1, "max": 10**9}),
]


def mutate_file(path, random):
    content = path.read_bytes()
    if random.random() < 0.25 or path.suffix == ".onnx":
        path.write_bytes(_mutate_bytes(content, random))
    elif path.suffix == ".db":
        _mutate_database(path, random)
    elif path.suffix == ".safetensors":
        path.write_bytes(_mutate_safetensors_metadata(content, random))
    elif path.suffix == ".yaml":
        path.write_text(yaml.safe_dump(_mutate_tree(yaml.safe_load(content), random)))
    else:
        path.write_text(json.dumps(_mutate_tree(json.loads(content), random)))


def _iterate_entries(tree):
    """Yield (container, key) for every value in nested dicts and lists."""
    if isinstance(tree, dict):
        keys = list(tree)
    elif isinstance(tree, list):
        keys = range(len(tree))
    else:
        return
    for key in keys:
        yield tree, key
        yield from _iterate_entries(tree[key])


def _mutate_tree(tree, random):
    """Delete, shift or replace up to three values. The whole tree may be replaced."""
    root = [tree]
    for _ in range(random.choice([1, 1, 2, 3])):
        entries = list(_iterate_entries(root))
        container, key = random.choice(entries)
        other_container, other_key = random.choice(entries)
        draw = random.random()
        if draw < 0.15 and container is not root:
            del container[key]
        elif draw < 0.4 and type(container[key]) is int:
            container[key] += random.choice([-2, -1, 1, 2, 16])
        else:
            replacement = other_container[other_key] if draw < 0.55 else random.choice(_EDGE_VALUES)
            container[key] = json.loads(json.dumps(replacement))
    return root[0]


def _mutate_bytes(content, random):
    start = random.randrange(len(content))
    end = random.choice([start, start + 1, start + 8, len(content)])
    replacements = [random.randbytes(end - start), random.randbytes(1), b"", b"[" * 5000, content[:start][-40:]]
    return content[:start] + random.choice(replacements) + content[end:]


def _mutate_database(path, random):
    with closing(sqlite3.connect(path)) as database, database:
        table = random.choice(["trial_user_attributes"] * 4 + ["study_user_attributes"])
        row_id, text = random.choice(database.execute(f"SELECT rowid, value_json FROM {table}").fetchall())
        mutated_text = json.dumps(_mutate_tree(json.loads(text), random))
        database.execute(f"UPDATE {table} SET value_json = ? WHERE rowid = ?", (mutated_text, row_id))


def _mutate_safetensors_metadata(content, random):
    header_end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.loads(content[8:header_end])
    metadata = _mutate_tree({key: json.loads(text) for key, text in header["__metadata__"].items()}, random)
    if isinstance(metadata, dict):
        metadata = {key: json.dumps(value) for key, value in metadata.items()}
    header["__metadata__"] = metadata
    header_bytes = json.dumps(header).encode()
    return struct.pack("<Q", len(header_bytes)) + header_bytes + content[header_end:]
