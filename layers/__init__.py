"""The three layer families, and the engine that runs a network made of them.

Importing this package imports neither torch nor Numba; each function imports what it needs.
"""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layers.native.interface import LIBRARY_ENGINE

if TYPE_CHECKING:
    from torch import nn

    from layers.backends.registry import Runner
    from layers.engine.model import Model

# Both libraries report usage unless these are set before their first import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

__all__ = ["compile", "load"]


def compile(model: "nn.Module", images: Any, threads: int = 1, precision: str = "fp32") -> "Model":
    """Compile a torch module, as it is in eval mode, for the engine.

    `images` is a batch of real, normalised inputs. It fixes the input size, gives the density of each gate
    and, for `precision="int8"`, calibrates the activations and finds the layers that must stay in fp32. An invalid
    argument raises InputError, a ValueError.
    """
    from layers.engine.model import Model
    from layers.lowering.simulation import convert_images, simulate
    from layers.modules.normalization import normalize_model

    images = convert_images(images)
    simulation = simulate(normalize_model(model, tuple(images.shape[1:])), images, precision)
    reason = simulation.lowered.tracing_error
    if reason:
        warnings.warn(f"torch.fx cannot follow this model, so all of it runs in ONNX Runtime: {reason}", stacklevel=2)
    graph = simulation.build_graph()
    if not reason and graph.precision != precision:
        warnings.warn("no layer of this model keeps its accuracy in int8, so all of it runs in fp32", stacklevel=2)
    return Model(graph, threads)


def load(folder: str | os.PathLike[str], threads: int = 1, engine: str | None = None) -> "Runner":
    """Open the export in the directory `folder`, without importing torch, Ray or Optuna.

    It runs on the engine that was fastest in its study, unless `engine` names convsearch, onnxruntime or openvino.
    With `engine="library"`, `folder` is the output of `search compile` or its shared library. That runs the machine
    code in the file, and needs only NumPy.
    """
    if engine == LIBRARY_ENGINE:
        from layers.native.loader import LibraryModel

        return LibraryModel(Path(folder), threads)
    from layers.loader import open_export

    return open_export(Path(folder), threads, engine)
