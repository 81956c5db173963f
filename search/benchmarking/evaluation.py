"""Scores a compiled model on a run's validation or test split."""

import logging
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from layers.backends.registry import NATIVE_ENGINE, Runner
from layers.engine.model import Model
from layers.ir.output_structure import concatenate_outputs, flatten_outputs
from search.benchmarking.engine_process import MAX_CONCURRENT_CALLS, EngineCrashError
from search.benchmarking.isolated_runner import IsolatedRunner
from search.config.study import StudyConfig
from search.config.user_code import UserProject
from search.data.splits import Split, open_split
from search.storage.run_directory import RunDirectory
from search.system.processes import count_cores
from search.training.scoring import Score, compute_score
from search.training.task import Task

logger = logging.getLogger(__name__)

_SCORING_BATCH_SIZE = 16
_MIN_BATCHED_IMAGE_COUNT = 512  # fewer do not repay compiling for another batch size
_MAX_BATCHED_PIXEL_COUNT = 96 * 96  # of one image; with small maps, reading the weights dominates a call


class Evaluator:
    def __init__(
        self,
        directory: RunDirectory,
        config: StudyConfig,
        project: UserProject | None,
        get_baseline_runner: Callable[[], Runner],
    ) -> None:
        """A user's metric needs `project`, and is reported relative to its value for the baseline runner."""
        self._directory = directory
        self._config = config
        self._project = project
        self._get_baseline_runner = get_baseline_runner
        self.can_score = project is not None or not (config.task.metric or config.task.postprocess)

    @cached_property
    def task(self) -> Task:
        return Task.from_baseline(self._config, self._project, self._directory.read_baseline_config())

    def score_runner(self, runner: Runner, split_name: str, resample: bool = False) -> Score:
        """Return the score on a split. `resample` gives a metric a margin, at the cost of more calls."""
        return self._compute_score(runner, split_name, self._baseline_metric, resample)

    @cached_property
    def _baseline_metric(self) -> float | None:
        if not self.task.user_metric:
            return None
        return self._compute_score(self._get_baseline_runner(), "validation", None, resample=False).metric

    def _compute_score(self, runner: Runner, split_name: str, baseline_metric: float | None, resample: bool) -> Score:
        target = self._config.target
        thread_count = max(1, min(MAX_CONCURRENT_CALLS, count_cores() // target.threads))
        split = open_split(self._directory.data, split_name).with_runner_size(runner)
        batch_size = _select_batch_size(runner, split, target.batch)
        return compute_score(self.task, runner, split, batch_size, thread_count, baseline_metric, resample)


def _select_batch_size(runner: Runner, split: Split, timed_batch_size: int) -> int:
    """Return a larger batch size where that is faster and gives bit-identical outputs, and otherwise the timed one."""
    batch_size = _SCORING_BATCH_SIZE // timed_batch_size * timed_batch_size
    is_small = math.prod(split.inputs.shape[1:]) <= _MAX_BATCHED_PIXEL_COUNT
    # The native engine runs a batch one image at a time.
    is_native = runner.engine == NATIVE_ENGINE if isinstance(runner, IsolatedRunner) else isinstance(runner, Model)
    if is_native or not is_small or batch_size <= timed_batch_size or len(split) < _MIN_BATCHED_IMAGE_COUNT:
        return timed_batch_size
    images = split.read_images(slice(batch_size)).numpy()
    batches = [runner(batch) for batch in np.split(images, batch_size // timed_batch_size)]
    expected, _ = flatten_outputs(concatenate_outputs(batches, np.concatenate))
    try:
        is_identical = all(map(np.array_equal, flatten_outputs(runner(images))[0], expected))
        return batch_size if is_identical else timed_batch_size
    except EngineCrashError:
        raise
    except Exception as error:  # a model may take only one batch size, and the engines share no exception class
        logger.info("Scoring at batch size %d, since %d raised %r", timed_batch_size, batch_size, error)
        return timed_batch_size
