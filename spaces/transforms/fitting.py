"""Fits the layers of a plan to a trained network."""

import hashlib
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from layers.error_context import error_key, error_location
from layers.families import BLOCK_SIZES, FAMILIES, tie_family_weights
from layers.fitting.calibration import CalibrationData
from layers.fitting.effort import QUICK, FitEffort
from layers.fitting.mixed_precision import observe_layers
from layers.modules.normalization import normalize_model
from layers.modules.state import get_device
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.plan import Plan
from spaces.transforms.calibration_images import CalibrationImages, MapBuffer
from spaces.transforms.channel_pruning import ChannelPruner
from spaces.transforms.filter_importance import measure_filter_importance
from spaces.transforms.norm_correction import NormCorrector
from spaces.transforms.replacement import build_student, find_family_layers, get_channel_counts, get_layer_seed
from spaces.transforms.sequential_fit import SequentialFitter, trace_for_fit
from spaces.transforms.tensor_cache import save_tensors

_IMAGES_PER_READ = 128


class LayerFitter:
    """Fits plans to one trained model on real images. It caches each layer's calibration data for later plans."""

    def __init__(self, model: nn.Module, images: Any, cache_directory: Path | None = None) -> None:
        """`cache_directory` holds this model's layer fits, and may be shared between processes."""
        self.images = torch.as_tensor(images, device=get_device(model)).to(memory_format=torch.contiguous_format)
        self.model = normalize_model(model, tuple(self.images.shape[1:]))
        self.layer_infos = inspect_layers(self.model, self.images)
        self._cache_directory = cache_directory
        self._calibrations: dict[FitEffort, dict[str, CalibrationData]] = defaultdict(dict)

    @cached_property
    def channel_pruner(self) -> ChannelPruner:
        cache_file = self._cache_directory / "channels.safetensors" if self._cache_directory else None
        return ChannelPruner(self.model, self.images, cache_file)

    @cached_property
    def _norm_corrector(self) -> NormCorrector:
        return NormCorrector(self.model, self.images)

    @cached_property
    def _importance(self) -> dict[str, Tensor]:
        return measure_filter_importance(self.model, self.layer_infos, self.images)

    def apply(self, plan: Plan, seed: int = 0, effort: FitEffort = QUICK) -> nn.Module:
        """Return the plan's student, with its channels pruned, its layers fitted and its batch norms corrected."""
        if plan.widths:
            pruned = self.channel_pruner.prune(get_channel_counts(self.channel_pruner.channel_groups, plan))
            if not plan.layers:
                return pruned
            return LayerFitter(pruned, self.images).apply(replace(plan, widths={}), seed, effort)
        student = self._build_student(plan)
        if not plan.layers:
            return student
        sequential_names, upstream_modules = self._fit_sequentially(student, plan, seed, effort)
        others = {name: config for name, config in plan.layers.items() if name not in sequential_names}
        self._fit_independently(student, replace(plan, layers=others), seed, effort)
        self._norm_corrector.correct_norms(student, upstream_modules)
        return student

    def fit_layers(self, plan: Plan, seed: int = 0, update_cache: bool = False) -> nn.Module:
        """Return a student whose layers each have an independent `QUICK` fit. With `update_cache`, store new fits."""
        student = self._build_student(plan)
        self._fit_independently(student, plan, seed, QUICK, update_cache)
        return student

    def _build_student(self, plan: Plan) -> nn.Module:
        student = build_student(self.model, plan, tuple(self.images.shape[1:]))
        for name, config in plan.layers.items():
            with error_location("plan"), error_key(f"layers.{name}"):
                FAMILIES[config.family].check_fit(self.layer_infos[name].conv, config.options)
        return student

    def _fit_sequentially(
        self, student: nn.Module, plan: Plan, seed: int, effort: FitEffort
    ) -> tuple[list[str], set[str]]:
        """Fit the layers that can be fitted in sequence. Return their names, and the modules that the fits rely on."""
        # A gate is open after its fit, so the layers after it see the dense layer's outputs.
        names = [name for name, config in plan.layers.items() if FAMILIES[config.family].HAS_MEASURED_SENSITIVITY]
        traced = trace_for_fit(self.model, self.images) if effort.is_sequential and names else None
        if traced is None:
            return [], set()
        fitter = SequentialFitter(traced, self.layer_infos, names, CalibrationImages(self.images, effort))
        layers = find_family_layers(student)
        for name in fitter.names:
            layer = layers[name]
            layer_seed = get_layer_seed(layer, name, seed)
            layer.fit(fitter.collect_calibration(name, self._importance[name]), BLOCK_SIZES[plan.precision], layer_seed)
            fitter.replace_layer(name, layer)
        return fitter.names, fitter.list_upstream_modules()

    def _fit_independently(
        self, student: nn.Module, plan: Plan, seed: int, effort: FitEffort, update_cache: bool = False
    ) -> None:
        """Fit the plan's layers in `student`, each on the original's inputs to that layer."""
        cache_files = {name: self._get_cache_file(name, plan, seed, effort) for name in plan.layers}
        uncached = [name for name, file in cache_files.items() if not (file and file.exists())]
        calibrations = self._calibrations[effort]
        calibrations |= self._collect_calibrations([name for name in uncached if name not in calibrations], effort)
        layers = find_family_layers(student)
        for name, cache_file in cache_files.items():
            layer = layers[name]
            if cache_file and name not in uncached:
                layer.load_state_dict(load_file(cache_file))
                continue
            calibration = calibrations[name] if effort == QUICK else calibrations.pop(name)  # the others are large
            layer.fit(calibration, BLOCK_SIZES[plan.precision], get_layer_seed(layer, name, seed))
            if cache_file and update_cache:
                save_tensors(layer.state_dict(), cache_file)
        tie_family_weights(student)

    def _get_cache_file(self, name: str, plan: Plan, seed: int, effort: FitEffort) -> Path | None:
        if not self._cache_directory:
            return None
        config = plan.layers[name]
        ignored = FAMILIES[config.family].TRAINING_ONLY
        options = {option: value for option, value in config.options.model_dump().items() if option not in ignored}
        key = repr((name, config.family, options, plan.precision, seed, effort))
        return self._cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.safetensors"

    def _collect_calibrations(self, names: list[str], effort: FitEffort) -> dict[str, CalibrationData]:
        if not names:
            return {}
        images = CalibrationImages(self.images, effort)
        image_counts = {name: images.count_for_layer(self.layer_infos[name]) for name in names}
        inputs, outputs = self._record_layers(images, image_counts)
        calibrations = {}
        for name in names:
            info = self.layer_infos[name]
            collect_norm_inputs = None
            if info.norm_before:
                collect_norm_inputs = partial(self._collect_input, images, info.norm_before, image_counts[name])
            calibrations[name] = CalibrationData(
                info.conv, inputs[name], outputs[name], self._importance[name], effort, collect_norm_inputs
            )
        return calibrations

    def _collect_input(self, images: CalibrationImages, name: str, image_count: int) -> Tensor:
        inputs, _ = self._record_layers(images, {name: image_count})
        return inputs[name]

    def _record_layers(
        self, images: CalibrationImages, image_counts: dict[str, int]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the named modules' inputs and their outputs, each on that many images."""
        names = {self.model.get_submodule(name): name for name in image_counts}
        inputs = {name: MapBuffer(image_counts[name], module) for module, name in names.items()}
        outputs = {name: MapBuffer(image_counts[name], module) for module, name in names.items()}

        def record_call(module: Any, arguments: Any, output: Tensor) -> None:
            inputs[names[module]].append(arguments[0])
            outputs[names[module]].append(output)

        total_count = max(image_counts.values())
        for start in range(0, total_count, _IMAGES_PER_READ):
            batch = images.read(start, min(total_count, start + _IMAGES_PER_READ))
            observe_layers(self.model, batch, names, record_call)
        return {name: inputs[name].maps for name in image_counts}, {name: outputs[name].maps for name in image_counts}
