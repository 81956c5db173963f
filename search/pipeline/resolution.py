"""Combines a study's model, data and search space, and reports their errors before any long work."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from layers.error_context import error_key
from layers.errors import InputError, StorageError
from layers.modules.normalization import normalize_model
from search.baseline.inference import infer_baseline
from search.baseline.records import Baseline, Decision, StatusCallback
from search.baseline.restoration import restore_baseline
from search.config.loader import Study
from search.config.model_factory import build_model, needs_pretrained_weights
from search.config.stored_objects import compute_model_file_digest
from search.config.user_code import is_code_reference
from search.data.preprocessing import Preprocessing
from search.data.registry import open_datasets, open_source
from search.data.source import DatasetSource, describe_source
from search.deployment.manifest import read_manifest
from search.models.initialization import INITIALIZERS, create_initializer, find_source_export
from search.pipeline.space_building import add_architecture_search, build_space, check_source_export
from search.storage.run_identity import MUTABLE_KEYS
from search.storage.schemas import BaselineConfig
from search.system.cache import compute_digest, compute_file_digest
from search.training.task import Task
from spaces.analysis.head import count_outputs, find_head, resize_head
from spaces.analysis.layer_info import LayerInfo, inspect_layers
from spaces.definition.default_rules import derive_default_rules
from spaces.definition.plan import PLAN_FILE, read_plan
from spaces.definition.rules import convert_plan_to_rules, read_rules
from spaces.definition.space import Space
from spaces.transforms.serialization import WEIGHTS_FILE


@dataclass(frozen=True)
class ResolvedStudy:
    study: Study  # with the default space, if it states none
    source: DatasetSource
    inputs: Preprocessing
    task: Task
    model: nn.Module  # normalized, with the user's weights; published ones may still have to be downloaded
    head: str | None
    layer_infos: dict[str, LayerInfo]
    space: Space
    baseline: BaselineConfig  # the content of data/inputs.json
    decisions: tuple[Decision, ...]  # empty for a prepared run
    notes: tuple[str, ...]
    error: InputError | None  # why the weights cannot be used: `check` prints it, and `run` raises it
    needs_download: bool
    seconds: float  # the duration of `resolve_study`

    @property
    def is_trained(self) -> bool:
        return self.baseline.trained

    @property
    def identity(self) -> dict[str, Any]:
        """What must be equal for trials to be comparable, besides the images. It omits the budget and the sampler."""
        config = self.study.settings
        project = self.study.project
        file_digests = project.compute_import_digests()
        for name in (*config.model.files, config.model.weights):
            if name:
                file_digests[name] = compute_model_file_digest(project.resolve_path(name))
        export = find_source_export(self.study)
        return config.model_dump(mode="json", exclude=set(MUTABLE_KEYS)) | {
            "files": file_digests,
            "classes": compute_digest(self.source.classes),
            "source": compute_file_digest(export / WEIGHTS_FILE) if export else None,
        }


def resolve_study(
    study: Study, stored: BaselineConfig | None = None, report: StatusCallback | None = None
) -> ResolvedStudy:
    """Resolve a study. With `stored`, the inputs.json of a prepared run, nothing is inferred or downloaded."""
    start_time = time.monotonic()
    start_cpu_time = time.process_time()
    config = study.settings
    report = report or _ignore_status
    with study.locate_errors():
        _check_model_files(study)
        baseline = _resolve_baseline(study, stored, report)
        model = baseline.model
        shape = baseline.inputs.shape
        report(f"Reading the layers: {config.model.name}")
        layer_infos = inspect_layers(model, torch.zeros(1, *shape))
        study = _add_default_space(study, layer_infos)
        space = _build_search_space(study, model, shape)
    return ResolvedStudy(
        study=study,
        source=baseline.source,
        inputs=baseline.inputs,
        task=Task.from_baseline(config, study.project, baseline.config),
        model=model,
        head=find_head(model, shape),
        layer_infos=layer_infos,
        space=space,
        baseline=baseline.config,
        decisions=baseline.decisions,
        notes=(*describe_source(baseline.source), *baseline.notes),
        error=baseline.error,
        needs_download=baseline.needs_download,
        # The CPU time excludes other programs' load.
        seconds=min(time.monotonic() - start_time, time.process_time() - start_cpu_time),
    )


def load_baseline_model(resolved: ResolvedStudy) -> nn.Module:
    """Return the model that a new run starts from, or raise if its weights may be neither used nor retrained."""
    if resolved.error:
        raise resolved.error
    if not resolved.needs_download:
        return resolved.model
    shape = resolved.inputs.shape
    model = build_model(resolved.study.settings, resolved.study.project, download=True)
    if head := find_head(model, shape):
        resize_head(model, head, count_outputs(resolved.model, shape), reinitialize=True)
    return normalize_model(model, shape)


def _ignore_status(_text: str) -> None:
    pass


def _check_model_files(study: Study) -> None:
    for name in study.settings.model.files:
        path = study.project.resolve_path(name)
        if not path.is_file():
            raise InputError(f"there is no file {path}.", key="model.files")


def _open_source(study: Study, report: StatusCallback) -> DatasetSource:
    data, task = study.settings.data, study.settings.task
    report(f"Listing the images: {data.name}")
    # In a regression the targets keep the form that the user gave them, even if they look like masks.
    is_regression = task.type == "regression" if task.type else bool(task.loss and task.metric)
    options: dict[str, Any] = {
        "has_custom_loss": is_regression,
        "report": lambda fraction: report(f"Reading the targets: {fraction:.0%}"),
    }
    with error_key("data.name"):
        if study.datasets:
            return open_datasets(study.datasets, data, study.project, **options)
        return open_source(data, study.project, **options)


def _resolve_baseline(study: Study, stored: BaselineConfig | None, report: StatusCallback) -> Baseline:
    raw_source = _open_source(study, report)
    if stored is not None:
        return restore_baseline(study, raw_source, stored, report)
    return infer_baseline(study, raw_source, _read_export_inputs(study), report)


def _find_adapted_export(study: Study) -> Path | None:
    """Return the export whose plan and weights the trials start from, if the start mode has one."""
    return find_source_export(study) if INITIALIZERS[study.settings.train.start].adapts_export else None


def _read_export_inputs(study: Study) -> Preprocessing | None:
    """Return the preprocessing of the export that the study adapts, if there is one."""
    export = _find_adapted_export(study)
    if export is None:
        return None
    try:
        with error_key("train.source"):
            _, inputs = read_manifest(export)
    except StorageError as error:
        raise InputError(str(error), key="train.source") from None
    return replace(inputs, decoded_size=None)  # the new images are decoded at the size that the export takes


def _add_default_space(study: Study, layer_infos: dict[str, LayerInfo]) -> Study:
    """Return the study with a space: the plan of the export that it adapts, or rules derived from the layers.

    A study that states a space, or that searches the model's arguments, is returned unchanged.
    """
    config = study.settings
    export = _find_adapted_export(study)
    if export:
        _check_adaptation(study)
    if config.space or config.model.distributions:
        return study
    if export:
        rules = convert_plan_to_rules(read_plan(export / PLAN_FILE))
        if not rules:
            raise InputError("is a dense model. Fine-tune one through model.weights instead.", key="train.source")
    else:
        rules = derive_default_rules(layer_infos)
        if not rules:
            raise InputError(f"{config.model.name} has no Conv2d layer.", key="model.name")
    return replace(study, settings=config.model_copy(update={"space": rules}), rules=read_rules(rules))


def _check_adaptation(study: Study) -> None:
    config = study.settings
    if config.space:
        raise InputError("must be left out in few-shot learning, where the plan is that of train.source.", key="space")
    if config.target.resolution:
        raise InputError(
            "must be left out in few-shot learning, where the input size is that of train.source.",
            key="target.resolution",
        )
    if not (config.model.weights or needs_pretrained_weights(config) or is_code_reference(config.model.name)):
        raise InputError(
            "is required in few-shot learning, for the dense model that it is compared with. "
            "An export of trial 0 holds them, as model.safetensors.",
            key="model.weights",
        )


def _build_search_space(study: Study, model: nn.Module, shape: tuple[int, ...]) -> Space:
    """Return the space of the layers and of the model's arguments, and check that `train.source` fits it."""
    export = find_source_export(study)
    initializer = create_initializer(study.settings, study.project, shape, count_outputs(model, shape), export)
    space = add_architecture_search(build_space(study, model, shape), study, initializer)
    if export:
        check_source_export(space, initializer)
    return space
