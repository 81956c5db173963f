"""Segmentation, detection by distillation alone, and classification without labels, on Oxford-IIIT Pet.

python -m benchmarks.pets_tasks PETS OUTPUT [--minutes 30] [--tasks segmentation detection labelled unlabelled]

PETS has images/{train,test}/BREED/, masks/{train,test}/ and head_boxes.csv. The originals and the runs stay in OUTPUT,
and a repeated command resumes. The classifier is the one in OUTPUT/classifier.safetensors, which is trained if missing.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from search.studies.detect import compute_loss

import search
from benchmarks import pets_models, pets_teachers
from search.storage.results import Results

MAX_DROPS = {"segmentation": 1, "detection": 2}
TASKS = (*MAX_DROPS, "labelled", "unlabelled")
_CLASSIFIER = "timm/resnet18.a1_in1k"
_NORMALIZATION = {"mean": pets_teachers.MEAN, "std": pets_teachers.STD}


def create_segmentation_study(pets: Path, directory: Path) -> dict[str, Any]:
    weights = directory / "unet.pt"
    if not weights.exists():
        model = pets_models.UNet(pretrained=True)
        items = pets_teachers.list_masks(pets)
        pets_teachers.train_model(model, items, pets_teachers.read_mask, pets_teachers.compute_mask_loss, 128, 4800)
        torch.save(model.state_dict(), weights)
    masks = {"masks": pets / "masks", "classes": {1: "animal", 2: "background"}, "ignore_index": 3}
    return {
        "model": {"name": f"{pets_models.__file__}:UNet", "weights": weights},
        "data": {"name": pets / "images", "size": 128} | masks | _NORMALIZATION,
    }


def create_detection_study(pets: Path, directory: Path) -> dict[str, Any]:
    splits = pets_teachers.split_head_boxes(pets)
    weights = directory / "detector.pt"
    if not weights.exists():
        model = pets_models.build_detector(pretrained=True)
        pets_teachers.train_model(model, splits["train"], pets_teachers.read_boxes, compute_loss, 160, 6400)
        torch.save(model.state_dict(), weights)
    boxes = {split: directory / f"heads-{split}.json" for split in splits}
    for split, path in boxes.items():
        if not path.exists():
            path.write_text(json.dumps(_convert_to_coco(splits[split], pets / "images/train")))
    return {
        "model": {"name": f"{pets_models.__file__}:build_detector", "weights": weights},
        "data": {"name": pets / "images/train", "boxes": boxes, "size": 160} | _NORMALIZATION,
        "task": {"postprocess": f"{pets_models.__file__}:postprocess", "accuracy": "map50"},
    }


def _convert_to_coco(items: list[pets_teachers.Item], root: Path) -> dict[str, Any]:
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, (path, objects) in enumerate(items):
        with Image.open(path) as image:
            size = {"width": image.width, "height": image.height}
        images.append({"id": image_id, "file_name": str(path.relative_to(root))} | size)
        for label, (left, top, right, bottom) in objects:
            box = [left, top, right - left, bottom - top]
            annotations.append({"id": len(annotations), "image_id": image_id, "category_id": label, "bbox": box})
    categories = [{"id": index, "name": name} for index, name in enumerate(pets_teachers.HEAD_CLASSES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def create_classification_study(pets: Path, directory: Path, has_labels: bool) -> dict[str, Any]:
    weights = directory / "classifier.safetensors"
    data = {"name": pets / "images", "size": 160}
    if not weights.exists():
        teacher = {"images": 3200, "learning_rate": 0.005}
        results = search.run({"model": _CLASSIFIER, "data": data, "teacher": teacher}, directory / "teacher", trials=1)
        shutil.copyfile(results.directory.original / "model.safetensors", weights)
    inputs = {"interpolation": "bilinear", "crop": 1, "crop_mode": "squash", "channel_order": "rgb"} | _NORMALIZATION
    return {
        "model": {"name": _CLASSIFIER, "arguments": {"num_classes": 37}, "weights": weights},
        "data": data | inputs | {"labels": has_labels},
        # One plan and a fixed amount of training, so that only the labels differ.
        "space": [{"layers": "layer*.conv*", "lcnn": {"dictionary": "100%", "sparsity": 0.75}}],
        "train": {"images": 1600, "rungs": 1},
        "target": {"precision": "int8"},
        "planner": False,
    }


def describe_results(results: Results) -> list[str]:
    return [
        f"  trial {point.trial}: {point.speedup_over_int8 or 0:.2f}x dense int8, {point.latency_ms:.2f} ms, "
        f"drop {point.drop:.1f}, test {point.format_score(point.test_accuracy)}, test drop {point.test_drop:.1f} "
        f"± {point.test_drop_margin or 0:.1f}, {point.train_images:,} images"
        for point in results.trials
        if point.test_drop is not None
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pets", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments = parser.parse_args()
    pets, directory = arguments.pets.resolve(), arguments.output.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    for task in arguments.tasks:
        if task in MAX_DROPS:
            create_study = create_segmentation_study if task == "segmentation" else create_detection_study
            limits = {"time": 60 * arguments.minutes, "max_drop": MAX_DROPS[task]}
            results = search.run(create_study(pets, directory), directory / task, **limits)
        else:
            study = create_classification_study(pets, directory, has_labels=task == "labelled")
            results = search.run(study, directory / task, trials=1)
        print(task, *describe_results(results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
