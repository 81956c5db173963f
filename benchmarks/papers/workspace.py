"""The experiments' output directory: its decoded images and saved models, and training and scoring on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import layers
import spaces
from search.config.study import BudgetSection
from search.data.image_directory import read_image_directory
from search.data.materialization import materialize_dataset
from search.data.preprocessing import Preprocessing
from search.data.splits import Split, open_split
from search.data.splitting import split_dataset
from search.execution.resources import select_device
from search.storage.run_directory import BASELINE_FILE
from search.system.atomic import atomic_write, write_json
from search.training.scoring import compute_score
from search.training.standalone import InMemorySplit
from search.training.task import Task
from search.training.trainer import Trainer, TrainingConfig
from spaces.definition.plan import read_plan
from spaces.transforms.serialization import save_student

INPUT_SHAPE = (3, 32, 32)
DEFAULT_LEARNING_RATE = 0.05


@dataclass(frozen=True)
class Workspace:
    directory: Path
    scale: float = 1  # multiplies every training budget and resampling count

    def decode_images(self, image_directory: Path) -> None:
        preprocessing = Preprocessing(INPUT_SHAPE, (0.49, 0.48, 0.45), (0.25, 0.24, 0.26))
        source = split_dataset(read_image_directory(image_directory), None, None, 0)
        data_directory = self.directory / "data"
        materialize_dataset(source, preprocessing, data_directory, data_directory.exists(), lambda _: None)
        classes = {"classes": list(source.classes), "classifies": True}
        write_json(data_directory / BASELINE_FILE, preprocessing.to_stored().model_dump() | classes)

    def open_split(
        self, name: str, classes: Sequence[int] = (), images_per_class: int | None = None, seed: int = 0
    ) -> Split:
        """Return a split, or with `classes` a random sample of those classes, relabelled from 0."""
        split = open_split(self.directory / "data", name)
        if not classes:
            return split
        generator = np.random.default_rng(seed)
        labels = split.labels
        class_indices = [generator.permutation(np.flatnonzero(labels == label))[:images_per_class] for label in classes]
        arrays = {
            "pixels": split.read_rows("pixels", np.concatenate(class_indices)),
            "labels": np.repeat(np.arange(len(classes)), [len(indices) for indices in class_indices]),
        }
        return InMemorySplit(split.directory, name, split.inputs, arrays)

    def read_train_images(self, count: int = 64) -> Tensor:
        return self.open_split("train").read_images(slice(count))

    def iterate_training(
        self,
        model: nn.Module,
        image_count: int,
        seed: int,
        split: Split | None = None,
        *,
        augment: bool = True,
        anneal_sparsity: bool = True,
        learning_rate: float = DEFAULT_LEARNING_RATE,
        **options: Any,
    ) -> Iterator[float]:
        """Train `model`, and yield the completed fraction after each step. `options` are TrainingConfig's fields."""
        config = TrainingConfig(max(2, round(image_count * self.scale)), learning_rate, **options)
        model.to(select_device(BudgetSection()))
        task = Task(flip=augment, shift=augment)
        trainer = Trainer(model, split or self.open_split("train"), task, config, seed, anneal_sparsity=anneal_sparsity)
        for step in trainer.run_steps():
            yield step / trainer.total_steps
        model.cpu()

    def train_model(
        self, model: nn.Module, image_count: int, seed: int, split: Split | None = None, **options: Any
    ) -> None:
        for _ in self.iterate_training(model, image_count, seed, split, **options):
            pass

    def measure_accuracy(self, model: nn.Module, split: Split | None = None) -> float:
        """Return the accuracy of the compiled model on `split`, which defaults to the test split."""
        compiled = layers.compile(model, self.read_train_images(8))
        return compute_score(Task(), compiled, split or self.open_split("test"), 64, 1).accuracy

    def save_model(self, name: str, plan: Any, model: nn.Module) -> None:
        if (self.directory / name).exists():
            return
        with atomic_write(self.directory / name) as path:
            path.mkdir()
            save_student(path, read_plan(plan), model, INPUT_SHAPE)

    def load_model(self, name: str, architecture: nn.Module) -> nn.Module:
        return spaces.load(self.directory / name, architecture)
