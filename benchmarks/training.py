"""Compares a trial's training speed with a bare loop on one preloaded batch, and reports the peak memory.

    python -m benchmarks.training STUDY [KEY=VALUE ...]

It needs no Ray, and uses a GPU if the study would.
"""

import copy
import math
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
import typer

from layers.fitting.mixed_precision import mixed_precision
from search.config.loader import read_study
from search.execution.resources import select_device
from search.pipeline.preparation import prepare_baseline
from search.pipeline.resolution import resolve_study
from search.reporting.progress import Progress
from search.storage.run_directory import RunDirectory
from search.training.context import TrialContext
from search.training.trainer import Trainer, TrainingConfig

ROUND_COUNT = 7
_SECONDS_PER_ROUND = 1.5  # for the fastest loop
_WARMUP_STEPS = 5


def iterate_bare_steps(context: TrialContext) -> Iterator[None]:
    batch_size = context.config.train.batch
    model = copy.deepcopy(context.fitter.model).train()
    model.to(memory_format=torch.channels_last)
    images = context.train.read_images(slice(batch_size)).to(context.device, memory_format=torch.channels_last)
    labels = torch.from_numpy(context.train.read_rows("labels", slice(batch_size))).to(context.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    while True:
        with mixed_precision(context.device):
            outputs = model(images)
        F.cross_entropy(outputs.float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield None


def iterate_trial_steps(context: TrialContext) -> Iterator[int]:
    model = copy.deepcopy(context.fitter.model)
    config = TrainingConfig.from_config(context.config.train, 10**8, context.config.train.default_hyperparameters)
    return Trainer(model, context.train, context.task, config, 0, context.teacher).run_steps()


def time_steps(loop: Iterator[object], step_count: int) -> float:
    """Return the seconds that the loop's next `step_count` steps take."""
    start_time = time.perf_counter()
    for _ in range(step_count):
        next(loop)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def time_loops(loops: dict[str, Iterator[object]]) -> tuple[int, list[dict[str, float]]]:
    """Time the loops in interleaved rounds. Return the steps per round, and each round's seconds by loop."""
    min_step_seconds = math.inf
    for _ in range(2):
        for loop in loops.values():
            min_step_seconds = min(min_step_seconds, time_steps(loop, _WARMUP_STEPS) / _WARMUP_STEPS)
    step_count = max(3, round(_SECONDS_PER_ROUND / min_step_seconds))
    rounds = [{name: time_steps(loop, step_count) for name, loop in loops.items()} for _ in range(ROUND_COUNT)]
    return step_count, rounds


def main(study: Path, settings: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    with tempfile.TemporaryDirectory() as run_path:
        start_time = time.monotonic()
        resolved = resolve_study(read_study(study, settings or ()))
        directory = RunDirectory(Path(run_path))
        with directory.acquire_lock(resolved.identity):
            prepare_baseline(resolved, directory, Progress(directory, None, quiet=False))
        print(f"Ready in {time.monotonic() - start_time:.0f} s")
        device = select_device(resolved.study.settings.budget)
        context = TrialContext(directory, resolved.study.project, device=device)
        # Trials see the images in the same order, so only the first computes the teacher's outputs.
        step_count, rounds = time_loops(
            {
                "bare": iterate_bare_steps(context),
                "first": iterate_trial_steps(context),
                "later": iterate_trial_steps(context),
            }
        )
    bare_seconds = statistics.median(seconds["bare"] for seconds in rounds)
    images_per_second = step_count * context.config.train.batch / bare_seconds
    first_ratio = statistics.median(seconds["bare"] / seconds["first"] for seconds in rounds)
    later_ratio = statistics.median(seconds["bare"] / seconds["later"] for seconds in rounds)
    print(
        f"On {device}, a bare loop takes {images_per_second:,.0f} images a second. "
        f"A trial: {later_ratio:.0%}; the first: {first_ratio:.0%}"
    )
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
