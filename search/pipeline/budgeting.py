"""Estimates what each stage of a run costs on this machine, and fits the study's defaults to its time budget."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from layers.errors import InputError
from layers.fitting.mixed_precision import run_inference, run_mixed_precision
from layers.lowering.simulation import simulate
from layers.modules.memory_format import select_memory_format
from layers.modules.outputs import list_outputs
from layers.modules.state import copy_model
from layers.sparse_training.allocator import retain_freed_memory
from search.config.loader import Study
from search.config.study import StudyConfig
from search.data.materialization import estimate_decoding_seconds
from search.execution.resources import NodeResources, allocate_resources, count_local_slots, select_device
from search.execution.trial_memory import estimate_trial_memory
from search.models.initialization import INITIALIZERS
from search.pipeline.resolution import ResolvedStudy
from search.system.deadline import Deadline
from search.system.durations import format_duration
from search.system.processes import count_cores
from search.training.context import CALIBRATION_IMAGES, count_fit_images
from search.training.quantization import QAT_FRACTION
from spaces.analysis.complexity import count_parameters

TEACHER_FRACTION = 0.4  # of the budget, unless the study states teacher.images
TABLES_FRACTION = 0.35  # of the time that is left when the trials start
TABLES_FRACTION_WITH_DESCENT = 0.15  # which finds the sparsities without them

_MIN_TEACHER_IMAGES = 2048
_MIN_TRIAL_STEPS = 12
_TARGET_TRIAL_COUNT = 18  # first-rung trials that the default of train.images leaves time for
_PROBE_SECONDS = 0.4
_IMPORT_SECONDS = 10
_RAY_SECONDS = 15  # starting Ray and its first worker, loading the kernels and the ONNX exporter
_EXPORT_SECONDS_PER_LAYER = 0.15  # torch's ONNX exporter, for a layer with its norm and activation
_FIT_SECONDS_PER_PARAMETER = 1e-6
_STUDENT_SLOWDOWN = 1.3  # the teacher's outputs, the families' extra layers and the steps with simulated rounding
_PARALLEL_EFFICIENCY = 0.8
_MARGIN = 1.15  # on the budget that is advised, so that noise in the next estimate does not refuse it


@dataclass(frozen=True)
class CostEstimate:
    """Wall-clock seconds. A trial's costs are those on one worker."""

    startup_seconds: float  # imports, and the examination of the model and the images
    setup_seconds: float  # storing and measuring the dense models, and starting Ray
    decoding_seconds: float
    teacher_seconds: float  # its shortest allowed training
    trial_seconds_per_image: float
    trial_overhead_seconds: float  # fitting, calibration and storing
    min_trial_images: int
    finish_seconds: float
    worker_count: int

    @property
    def first_plan_seconds(self) -> float:
        """From the end of the teacher's training to the end of a run with one plan."""
        # Dense int8 may train with simulated rounding first.
        training_seconds = self.trial_seconds_per_image * self.min_trial_images * (1 + QAT_FRACTION)
        return self.setup_seconds + self.trial_overhead_seconds + training_seconds + self.finish_seconds

    @property
    def required_seconds(self) -> float:
        return self.startup_seconds + self.decoding_seconds + self.teacher_seconds + self.first_plan_seconds

    @property
    def minimum_seconds(self) -> int:
        """The least budget to advise: it trains one plan."""
        return 10 * math.ceil(_MARGIN * self.required_seconds / 10)


def estimate_costs(resolved: ResolvedStudy) -> CostEstimate:
    """Time a few passes of the model, and extrapolate them to each stage."""
    study = resolved.study
    parts = resolved.source.parts
    config = study.settings
    device = select_device(config.budget)
    core_count = min(count_cores(), config.budget.cpus or count_cores())
    memory = estimate_trial_memory(resolved.model, resolved.inputs.shape, config.train.batch)
    worker_count = min(config.budget.workers or min(4, count_local_slots(config.budget, memory)), core_count)
    local_budget = config.budget.model_copy(update={"cpus": None, "gpus": None, "workers": worker_count})
    allocation = allocate_resources(
        local_budget, [NodeResources(core_count, int(device.type == "cuda"))], "this machine"
    )
    forward, training, lowering = _probe_model(resolved.model, resolved.inputs.shape, config.train.batch, device)

    def get_speedup(thread_count: int) -> float:
        return 1 if device.type == "cuda" else 1 + _PARALLEL_EFFICIENCY * (min(thread_count, 8) - 1)

    scoring = forward / get_speedup(min(4, core_count))
    validation_seconds = len(parts["validation"]) * scoring
    # Calibration passes over its images several times, and each engine is timed for about 30 calls.
    storing_seconds = 3 * lowering + 6 * CALIBRATION_IMAGES * forward
    measuring_seconds = 1 + lowering + validation_seconds + 100 * config.target.batch * forward
    fit_image_count = min(len(parts["train"]), count_fit_images(resolved.inputs.shape))
    fit_seconds = 2 * fit_image_count * forward + _FIT_SECONDS_PER_PARAMETER * count_parameters(resolved.model)
    # A trial scores itself twice, to decide whether to train with rounding.
    overhead_seconds = storing_seconds + fit_seconds + 2 * len(parts["validation"]) * forward
    export_seconds = _EXPORT_SECONDS_PER_LAYER * len(resolved.layer_infos)
    return CostEstimate(
        startup_seconds=_IMPORT_SECONDS + resolved.seconds,
        setup_seconds=2 * (storing_seconds + measuring_seconds + validation_seconds) + export_seconds + _RAY_SECONDS,
        decoding_seconds=estimate_decoding_seconds(resolved.source, resolved.inputs),
        teacher_seconds=_get_min_teacher_images(resolved) * training / get_speedup(core_count),
        trial_seconds_per_image=_STUDENT_SLOWDOWN * training / get_speedup(allocation.cpus),
        trial_overhead_seconds=overhead_seconds / get_speedup(allocation.cpus),
        min_trial_images=_get_min_trial_images(study),
        finish_seconds=5 + measuring_seconds + 3 * len(parts["test"]) * scoring,
        worker_count=allocation.worker_count,
    )


def fit_to_budget(resolved: ResolvedStudy, costs: CostEstimate, deadline: Deadline) -> StudyConfig:
    """Return the settings with a default `train.images` that suits the time budget, or refuse a budget too small."""
    config = resolved.study.settings
    budget_seconds = deadline.get_fraction(1)
    if budget_seconds < costs.required_seconds:
        raise InputError(
            f"must be at least {format_duration(costs.minimum_seconds)} to train one plan on this "
            f"machine, got {format_duration(budget_seconds)}. {describe_costs(costs)} A lower data.size, data.limit, "
            "data.validation, teacher.images or train.images needs less.",
            key="budget.time",
        )
    if "train.images" in resolved.study.stated_keys:
        return config
    teacher_seconds = get_teacher_seconds(resolved, costs, deadline)
    if costs.teacher_seconds:
        teacher_seconds = min(
            teacher_seconds, costs.teacher_seconds * config.teacher.images / _get_min_teacher_images(resolved)
        )
    fixed_seconds = costs.decoding_seconds + costs.setup_seconds + costs.finish_seconds
    search_seconds = deadline.remaining_seconds - fixed_seconds - teacher_seconds
    trial_seconds = search_seconds * costs.worker_count / min(_TARGET_TRIAL_COUNT, config.budget.trials + 1)
    # Where the overhead dominates, shorter training would save little.
    training_seconds = max(trial_seconds - costs.trial_overhead_seconds, trial_seconds / 2)
    step_count = int(training_seconds / costs.trial_seconds_per_image / config.train.batch)
    images = min(config.train.images, max(costs.min_trial_images, step_count * config.train.batch))
    return config.model_copy(update={"train": config.train.model_copy(update={"images": images})})


def get_teacher_seconds(resolved: ResolvedStudy, costs: CostEstimate, deadline: Deadline) -> float:
    """Return the longest that the original may train: its share, within what leaves time for one plan."""
    if not costs.teacher_seconds:
        return 0
    spare_seconds = deadline.remaining_seconds - costs.decoding_seconds - costs.first_plan_seconds
    if "teacher.images" not in resolved.study.stated_keys:
        spare_seconds = min(spare_seconds, deadline.get_fraction(TEACHER_FRACTION))
    return max(costs.teacher_seconds, spare_seconds)


def describe_costs(costs: CostEstimate) -> str:
    """Return a sentence that splits the least budget by stage."""
    training_seconds = costs.trial_seconds_per_image * costs.min_trial_images
    stages = {
        "decoding": costs.decoding_seconds,
        "training the original": costs.teacher_seconds,
        "one trial": costs.trial_overhead_seconds + training_seconds,
        "set-up and scoring": costs.startup_seconds + costs.setup_seconds + costs.finish_seconds,
    }
    listed = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in stages.items() if seconds >= 1)
    return f"Estimated: {listed}."


def _get_min_trial_images(study: Study) -> int:
    train = study.settings.train
    if "train.images" in study.stated_keys:
        return train.rung_images[0]
    return min(train.rung_images[0], _MIN_TRIAL_STEPS * train.batch)


def _get_min_teacher_images(resolved: ResolvedStudy) -> int:
    study = resolved.study
    if resolved.is_trained:
        return 0
    if INITIALIZERS[study.settings.train.start].trains_original_as_trial(study.settings):
        return _get_min_trial_images(study)
    if "teacher.images" in study.stated_keys:
        return study.settings.teacher.images
    return _MIN_TEACHER_IMAGES


def _probe_model(
    original: nn.Module, shape: tuple[int, ...], batch_size: int, device: torch.device
) -> tuple[float, float, float]:
    """Return one thread's seconds to infer on an image, to train on an image, and to lower the model."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), retain_freed_memory():
            model = copy_model(original).cpu()
            image = torch.randn(1, *shape)
            lowering = _measure_seconds(lambda: simulate(model, image).build_graph(), torch.device("cpu"))
            forward = _measure_per_image(lambda images: run_inference(model, images), image, batch_size)
            memory_format = select_memory_format(model.to(device), shape)

            def run_training_step(images: torch.Tensor) -> None:
                outputs = list_outputs(run_mixed_precision(model, images.to(memory_format=memory_format)))
                torch.stack([output.sum() for output in outputs]).sum().backward()

            model.train()
            return forward, _measure_per_image(run_training_step, image.to(device), batch_size), lowering
    finally:
        torch.set_num_threads(thread_count)


def _measure_per_image(function: Callable[[torch.Tensor], object], image: torch.Tensor, batch_size: int) -> float:
    """Time the largest batch, up to `batch_size`, that fits the probe's time. Small batches cost more per image."""

    def measure_batch(image_count: int) -> float:
        images = torch.randn(image_count, *image.shape[1:], device=image.device)
        return _measure_seconds(lambda: function(images), image.device) / image_count

    measure_batch(2)  # builds the library's kernels
    first = measure_batch(2)
    image_count = min(batch_size, int(_PROBE_SECONDS / first))
    if image_count <= 2:
        return first
    return min(measure_batch(image_count), measure_batch(image_count))


def _measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    # CPU time, so that another program's passing load does not refuse a study.
    get_time = time.monotonic if device.type == "cuda" else time.thread_time
    start = get_time()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return max(get_time() - start, 1e-6)
