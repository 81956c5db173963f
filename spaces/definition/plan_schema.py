"""The schema of plan.json as a typed dict, for readers that must not import torch."""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic validates typing's own only from Python 3.12


class PlanDict(TypedDict):
    format: NotRequired[int]
    precision: str
    layers: dict[str, dict[str, Any]]  # by layer name: `family`, that family's options, and optionally `width`
    arguments: NotRequired[dict[str, Any]]  # of the model, where they differ from the original's
    resolution: NotRequired[list[int]]  # the input's height and width, where they are below the original's
