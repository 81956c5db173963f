"""The training loop, for the original and for trials alike."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layers.family import Family
from layers.fitting.global_pruning import GlobalPruner, PrunableWeight
from layers.fitting.mixed_precision import run_mixed_precision
from layers.modules.memory_format import select_memory_format
from layers.modules.outputs import list_outputs
from layers.modules.state import get_device
from layers.sparse_training.allocator import retain_freed_memory
from layers.sparse_training.context import SparseTraining
from search.config.study import TrainSection
from search.data.splits import Split
from search.models.initialization import INITIALIZERS
from search.storage.records import PruningSpec
from search.training.batch_norms import control_norm_momentum, freeze_batch_norms, reset_constant_channels
from search.training.dataloader import Batch, iterate_batches
from search.training.echoing import echo_batches
from search.training.feature_distillation import FeatureDistiller, find_shared_stages
from search.training.optimizers import create_optimizers
from search.training.task import Task
from search.training.teacher_cache import TeacherCache
from spaces.analysis.head import find_head
from spaces.transforms.replacement import find_family_layers
from spaces.transforms.resizing import resize_images

_CONSTANT_PROBE_IMAGES = 32
_WARMUP_FRACTION = 0.05
_LOSS_CHECK_INTERVAL = 16  # steps
_ANNEALING_FRACTION = 0.5  # of the schedule, in which lookups are pruned and gates close
_PRUNING_ROUND_COUNT = 6
_AVERAGING_START = 0.7  # of the steps, after which batch norms forget their earlier statistics


class TrainingDivergedError(ArithmeticError):
    """The loss is not finite."""


@dataclass(frozen=True)
class TrainingConfig:
    image_count: int
    learning_rate: float
    batch_size: int = 64
    distillation: float = 0.0  # the teacher's fraction of the loss
    temperature: float = 2.0
    optimizer: str = "adamw"
    schedule: str = "linear"
    weight_decay: float = 0.0
    feature_weight: float = 0.0  # of the error in the stages' maps; above zero, the teacher runs on each batch
    echo_factor: int = 1  # the steps for each batch that the teacher runs on
    old_rate: float | None = None  # in few-shot learning: the fraction of the learning rate for all but the head

    @classmethod
    def from_config(cls, train: TrainSection, image_count: int, hyperparameters: dict[str, float]) -> Self:
        searched: dict[str, Any] = hyperparameters
        return cls(
            image_count,
            batch_size=train.batch,
            optimizer=train.optimiser,
            schedule=train.schedule,
            weight_decay=train.weight_decay,
            feature_weight=train.features,
            echo_factor=train.echo,
            old_rate=train.old_rate if INITIALIZERS[train.start].adapts_export else None,
            **searched,
        )

    @property
    def step_count(self) -> int:
        return math.ceil(self.image_count / self.batch_size)

    @property
    def is_few_shot(self) -> bool:
        return self.old_rate is not None

    def get_learning_rate(self, progress: float) -> float:
        """Return the rate at that fraction of the schedule."""
        if self.schedule == "steps":  # the LCCL paper's
            decay_count = sum(progress >= milestone for milestone in (0.45, 0.7, 0.9))
            if progress < 0.03:
                decay_count += 1
            return self.learning_rate * 0.1**decay_count
        return self.learning_rate * min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))


@dataclass(frozen=True)
class _Batch:
    images: Tensor
    targets: Any
    teacher_outputs: Any  # None without a teacher
    teacher_maps: list[Tensor]

    def get_size_bytes(self) -> int:
        return sum(
            tensor.nbytes
            for tensor in list_outputs([self.images, self.targets, self.teacher_outputs, self.teacher_maps])
        )


class Trainer:
    """One schedule, which may be run in parts."""

    def __init__(
        self,
        model: nn.Module,
        split: Split,
        task: Task,
        config: TrainingConfig,
        seed: int,
        teacher: TeacherCache | None = None,
        block_size: int = 1,
        anneal_sparsity: bool = True,
        pruning: PruningSpec | None = None,
        student_size: tuple[int, int] | None = None,
    ) -> None:
        """Without `anneal_sparsity`, lookups and gates stay as sparse as an earlier training left them."""
        self.model = model
        self.config = config
        self.step = 0
        self.total_steps = config.step_count  # a caller with a time limit may change it between steps
        self._split = split
        self._student_size = student_size
        self._task = task
        self._is_imitation = task.loss is None or not split.has_targets
        self._teacher = teacher if config.distillation or self._is_imitation else None
        self._anneal_sparsity = anneal_sparsity
        self._device = get_device(model)
        self._memory_format = select_memory_format(model, split.inputs.shape)
        self._family_layers = list(find_family_layers(model).values())
        self._step_callbacks = [layer.create_step_hook(block_size) for layer in self._family_layers]
        self._sparse_training = SparseTraining(
            sparse for layer in self._family_layers if (sparse := layer.get_sparse_layer())
        )
        rate_factors = _get_few_shot_rate_factors(model, config, split.inputs.shape)
        self._optimizers = create_optimizers(model, config.optimizer, config.weight_decay, rate_factors)
        self._pruner = _create_pruner(model, pruning, block_size) if pruning and pruning.saved_cost else None
        self._distiller = None
        if self._teacher:
            compares_maps = config.feature_weight > 0 and not student_size
            names = find_shared_stages(self._teacher.model, model, split.inputs.shape) if compares_maps else []
            # Stored outputs are of the plain images, and filling their cache would synchronize a GPU.
            needs_live_teacher = self._is_imitation or not self._teacher.stores_outputs or self._device.type != "cpu"
            if names or needs_live_teacher:
                self._distiller = FeatureDistiller(self._teacher.model, model, names)
        batches = iterate_batches(split, config.batch_size, task, seed, self._device)
        self._batches = _add_teacher_targets(batches, self._teacher, self._distiller)
        if self._distiller and self._device.type == "cpu":
            self._batches = echo_batches(self._batches, config.echo_factor, _Batch.get_size_bytes, seed)

    def train(self, until: float = 1, qat_model: nn.Module | None = None) -> None:
        """Call `run_steps` to its end."""
        for _ in self.run_steps(until, qat_model):
            pass

    def run_steps(self, until: float = 1, qat_model: nn.Module | None = None) -> Iterator[int]:
        """Train up to a fraction of the schedule, and yield each step's number.

        `qat_model` simulates the model's rounding. It runs in float32, since bfloat16 has fewer digits than int8.
        """
        self._set_training_mode()
        if self.config.is_few_shot:
            freeze_batch_norms(self.model)  # a few examples would spoil their statistics
        with retain_freed_memory(), self._sparse_training, control_norm_momentum(self.model) as set_momentum:
            while self.step < (last_step := round(until * self.total_steps)):
                set_momentum(self.step - int(_AVERAGING_START * last_step))
                loss = self._compute_loss(qat_model)
                # Reading the loss synchronizes a GPU, and one that is not finite stays so.
                is_checked = self.step % _LOSS_CHECK_INTERVAL == 0 or self.step + 1 == last_step
                if is_checked and not loss.isfinite():
                    raise TrainingDivergedError(
                        f"the loss became {loss.item()} by step {self.step + 1}; try a lower learning rate"
                    )
                loss.backward()
                self._update_weights()
                yield self.step
        self.model.eval()
        if self.step and qat_model is None and not self.config.is_few_shot:
            images = self._split.read_images(slice(_CONSTANT_PROBE_IMAGES))
            reset_constant_channels(self.model, resize_images(images.to(self._device), self._student_size))

    def _set_training_mode(self) -> None:
        """Keep a model with several outputs on its inference path, where a detector's head has another for training."""
        self.model.train()
        if self._task.layout.structure != 0:
            for module in self.model.modules():
                if next(module.children(), None) is not None and not isinstance(module, Family | _BatchNorm):
                    module.training = False

    def _compute_loss(self, qat_model: nn.Module | None) -> Tensor:
        """Return the loss of the next batch, with the families' penalties."""
        batch = next(self._batches)
        # A copy, since a model may change its input in place.
        images = resize_images(batch.images, self._student_size).clone(memory_format=self._memory_format)
        with self._distiller.record_student_maps() if self._distiller else nullcontext():
            outputs = run_mixed_precision(self.model, images) if qat_model is None else qat_model(images)
        if batch.teacher_outputs is None:
            loss = self._task.compute_loss(outputs, batch.targets)
        else:
            loss = self._task.compute_distillation_loss(outputs, batch.teacher_outputs, self.config.temperature)
            if not self._is_imitation:
                target_loss = self._task.compute_loss(outputs, batch.targets)
                loss = target_loss + self.config.distillation * (loss - target_loss)
        if self._distiller:
            loss = loss + self.config.feature_weight * self._distiller.compute_error(batch.teacher_maps)
        for layer in self._family_layers:
            penalty = layer.compute_penalty()
            if penalty is not None:
                loss = loss + penalty
        return loss

    def _update_weights(self) -> None:
        learning_rate = self.config.get_learning_rate((self.step + 0.5) / self.total_steps)
        if self._pruner and self._count_pruning_rounds(self.step) < _PRUNING_ROUND_COUNT:
            self._pruner.record_gradients()
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group["lr_scale"]
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        for callback in self._step_callbacks:
            callback(self._get_annealing_progress(self.step), self._get_annealing_progress(self.step - 1))
        round_count = self._count_pruning_rounds(self.step)
        is_new_round = round_count > self._count_pruning_rounds(self.step - 1)
        if self._pruner:
            self._pruner.apply_masks()
            if is_new_round:
                self._pruner.prune(round_count / _PRUNING_ROUND_COUNT)
        if is_new_round:
            self._sparse_training.refresh()

    def _count_pruning_rounds(self, step: int) -> int:
        """Return the rounds of learned pruning that are due after `step` steps."""
        return int(_PRUNING_ROUND_COUNT * min(1, step / self.total_steps / _ANNEALING_FRACTION))

    def _get_annealing_progress(self, step: int) -> float:
        return min(1, step / self.total_steps / _ANNEALING_FRACTION) if self._anneal_sparsity else 1


def _add_teacher_targets(
    batches: Iterator[Batch], teacher: TeacherCache | None, distiller: FeatureDistiller | None
) -> Iterator[_Batch]:
    for indices, images, targets in batches:
        if distiller:
            yield _Batch(images, targets, *distiller.run_teacher(images))
        else:
            yield _Batch(images, targets, teacher(indices) if teacher else None, [])


def _get_few_shot_rate_factors(model: nn.Module, config: TrainingConfig, shape: tuple[int, ...]) -> dict[Tensor, float]:
    if config.old_rate is None:
        return {}
    new_parameters = set(model.get_submodule(find_head(model, shape) or "").parameters())
    return {parameter: config.old_rate for parameter in model.parameters() if parameter not in new_parameters}


def _create_pruner(model: nn.Module, pruning: PruningSpec, block_size: int) -> GlobalPruner:
    layers = find_family_layers(model)
    weights = [
        PrunableWeight(sparse.weight, bounds.block_cost, bounds.max_sparsity)
        for name, bounds in pruning.layers.items()
        if (sparse := layers[name].get_sparse_layer())
    ]
    return GlobalPruner(weights, block_size, pruning.saved_cost)
