"""The files in a trial's directory."""

import io
import json
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from layers.family import Family
from layers.ir.graph import Graph
from layers.ir.output_structure import flatten_outputs, subsample_map
from layers.ir.serialization import GRAPH_FILE, write_graph
from layers.lowering.precision import disable_reduced_precision
from layers.modules.state import eval_mode
from search.storage.records import TrainingResult, TrainingSummary, TrialDetails, dump_record, parse_record
from search.storage.run_directory import TRAINING_RESULT_FILE
from search.storage.schemas import translate_read_errors
from search.training.gate_visualization import draw_gate_maps
from spaces.analysis.complexity import count_macs, count_parameters
from spaces.definition.plan import Plan
from spaces.transforms.replacement import find_family_layers
from spaces.transforms.serialization import save_student

_REFERENCE_IMAGES = 16


def save_trial(
    path: Path,
    plan: Plan,
    model: nn.Module,
    graph: Graph,
    images: Tensor,
    summary: TrainingSummary,
    head: str | None,
    original_shape: tuple[int, ...] | None = None,
) -> None:
    """Create the directory `path`. `images` are the first training images, at the plan's resolution.

    `original_shape` is that of the original's input, for which the model was normalized. By default it is the images'.
    """
    path.mkdir()
    save_student(path, plan, model, original_shape or tuple(images.shape[1:]), head)
    write_graph(graph, path)
    _save_reference_outputs(path, model, images[:_REFERENCE_IMAGES])
    macs = count_macs(model, images)
    layer_macs = {name: macs.by_module[name] for name in _list_layer_names(model)}
    layer_macs[""] = macs.total - sum(layer_macs.values())
    result = TrainingResult(
        **vars(summary),
        macs=macs.total,
        parameters=count_parameters(model),
        size_bytes=(path / GRAPH_FILE).stat().st_size,
        details=TrialDetails(dict(layer_macs), gates=draw_gate_maps(model, images, path)),
    )
    (path / TRAINING_RESULT_FILE).write_text(json.dumps(dump_record(result)))


def _save_reference_outputs(path: Path, model: nn.Module, images: Tensor) -> None:
    with eval_mode(model), disable_reduced_precision(images.device):  # exports are compared with them on a CPU
        outputs, _ = flatten_outputs(model(images.clone()))
    for index, output in enumerate(outputs):
        buffer = io.BytesIO()
        np.save(buffer, subsample_map(output).cpu().numpy())
        get_reference_path(path, index).write_bytes(buffer.getvalue())  # NumPy's own error does not name a full disk


def get_reference_path(trial_path: Path, output_index: int) -> Path:
    """Return the file with `subsample_map` of one output of a trained model, on the first training images."""
    return trial_path / f"reference{output_index or ''}.npy"


def read_training_result(trial_path: Path) -> TrainingResult:
    path = trial_path / TRAINING_RESULT_FILE
    with translate_read_errors(path):
        return parse_record(TrainingResult, json.loads(path.read_bytes()))


def _list_layer_names(model: nn.Module) -> list[str]:
    """Return the convolutions, linear layers and family layers, but not the parts of a family layer."""
    family_layers = find_family_layers(model)
    return [
        name
        for name, module in model.named_modules()
        if name and isinstance(module, nn.Conv2d | nn.Linear | Family) and name.rpartition(".")[0] not in family_layers
    ]
