"""Runs a tiny study and an export of each well-known architecture, through the command line. Too slow for the tests.

python -m benchmarks.architectures [MODEL ...] [--out runs/architectures]
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import search

MODELS = [
    *(f"torchvision/{name}" for name in ("resnet18", "alexnet", "vgg11", "densenet121", "mobilenet_v2")),
    *(f"timm/{name}" for name in ("resnet34", "resnet50", "efficientnet_b0", "regnety_002", "convnext_atto")),
]


def run_and_export(model_name: str, directory: Path) -> str:
    """Run the study and the export in `directory`, and return a one-line summary."""
    image_size = 64 if "alexnet" in model_name else 32
    study = {
        "model": {"name": model_name, "pretrained": False},
        "data": {"name": "fashion-sample", "size": image_size, "validation": 100, "limit": 256},
        "teacher": {"images": 512},
        "train": {"images": 128, "rungs": 1},
        "budget": {"trials": 5, "workers": 1},
    }
    directory.mkdir(parents=True)
    (directory / "study.yaml").write_text(json.dumps(study))
    for arguments in (["run", "study.yaml"], ["export", "runs/study", "--to", "exported", "--trial", "4"]):
        command = [str(Path(sys.executable).with_name("search")), *arguments]
        log_path = directory / f"{arguments[0]}.log"
        with log_path.open("w") as log:
            exit_code = subprocess.call(command, cwd=directory, stdout=log, stderr=log)
        if exit_code != 0:
            return f"FAILED, see {log_path}"
    results = search.front(directory / "runs" / "study")
    max_speedup = max(point.speedup for point in results.trials)
    failures = "".join(f"; FAILED: {cause}" for cause in results.failures.values())
    return f"{len(results.trials)} points, up to {max_speedup:.1f}x{failures}"


def main(models: Annotated[list[str] | None, typer.Argument()] = None, out: Path = Path("runs/architectures")) -> None:
    for model_name in models or MODELS:
        start_time = time.monotonic()
        summary = run_and_export(model_name, out / model_name)
        print(f"{model_name:28}{time.monotonic() - start_time:4.0f} s  {summary}", flush=True)


if __name__ == "__main__":
    typer.run(main)
