"""Extracts the examples from the README and docs/, and creates small versions of the files that they reference."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from search.studies import detect, segment

import spaces
from tests.soak.readers import unpack_sample

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_MODEL_CODE = """
import spaces

def build(width=4, depth=4):
    return spaces.network("cifar/resnet8" if depth == 4 else "cifar/resnet14", 2, width=width)

from search.studies.detect import build_model as build_detector
from search.studies.segment import UNet as build_segmenter
"""
_TASK_CODE = """
from torch.nn.functional import cross_entropy as loss
from search.studies.detect import postprocess

def metric(outputs, targets):
    return loss(outputs, targets)
"""


def find_examples(language):
    """Return the code blocks of `language`, by page name and index."""
    examples = {}
    for page in PAGES:
        blocks = re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        for index, block in enumerate(blocks):
            examples[f"{page.stem}-{index}"] = block
    return examples


def populate_directory(directory):
    """Create the runs, exports, images and code that the examples reference, and return `directory`."""
    unpack_sample(directory)
    for source, destination in [
        ("run", "runs/resnet18"),
        ("run/trials/0", "dense"),
        ("export", "exported"),
        ("export", "exported-resnet10"),
    ]:
        shutil.copytree(directory / source, directory / destination)
    stripes = np.load(directory / "stripes.npz")
    for index, (image, label) in enumerate(zip(stripes["train_images"], stripes["train_labels"], strict=True)):
        (directory / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((32, 32)).save(directory / f"photos/{label}/{index}.jpg")
    for name in ("more-photos", "new-classes"):
        shutil.copytree(directory / "photos", directory / name)
    shutil.copy(directory / "photos/0/0.jpg", directory / "photo.jpg")
    (directory / "my_model.py").write_text(_MODEL_CODE)
    (directory / "my_task.py").write_text(_TASK_CODE)
    model = spaces.load(directory / "dense", spaces.network("cifar/resnet8", 2, width=4))
    torch.save(model.state_dict(), directory / "best.pt")
    _write_task_files(directory)
    return directory


def _write_task_files(directory):
    shutil.copytree(directory / "photos/0", directory / "loose-photos")
    boxes = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "box"}, {"id": 1, "name": "disc"}]}
    for index, path in enumerate(sorted(directory.glob("photos/*/*.jpg"))):
        name = path.relative_to(directory / "photos")
        (directory / "photo-masks" / name.parent).mkdir(parents=True, exist_ok=True)
        mask = np.asarray(Image.open(path).convert("L")) // 86
        Image.fromarray(mask).save(directory / "photo-masks" / name.with_suffix(".png"))
        boxes["images"].append({"id": index, "file_name": str(name), "width": 32, "height": 32})
        boxes["annotations"].append({"id": index, "image_id": index, "category_id": index % 2, "bbox": [4, 4, 16, 16]})
    (directory / "boxes.json").write_text(json.dumps(boxes))
    torch.save(segment.UNet().state_dict(), directory / "segmenter.pt")
    torch.save(detect.build_model().state_dict(), directory / "detector.pt")


def write_study(example, directory):
    """Write a YAML example as a complete study, with the required keys that it omits, and return its path."""
    study = {"model": {"name": "cifar/resnet14"}, "data": "photos"} | yaml.safe_load(example)
    if "source" in study.get("train", {}):  # the sample export has one architecture and one dictionary size
        study["model"] |= {"name": "cifar/resnet8", "arguments": {"width": 4}}
        if study["train"]["start"] == "scratch":
            study["space"] = [{"layers": "layer*.conv*", "lcnn": {}}]
    path = directory / "example.yaml"
    path.write_text(yaml.safe_dump(study))
    return path
