"""A plan: one point of a space, as JSON that a person can edit. Layers that it omits stay dense."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from layers.error_context import error_key, error_location
from layers.errors import InputError
from layers.families import DENSE, FAMILIES
from layers.options import Size, StrictModel, suggest_match
from spaces.definition.plan_schema import PlanDict
from spaces.definition.resolution import ImageSize, parse_image_size

PLAN_FORMAT = 1
PLAN_FILE = "plan.json"


@dataclass(frozen=True)
class LayerConfig:
    family: str
    options: StrictModel


@dataclass(frozen=True)
class Plan:
    precision: str = "fp32"
    layers: dict[str, LayerConfig] = field(default_factory=dict)
    widths: dict[str, int | str] = field(default_factory=dict)  # output channels, of the layers that are pruned
    arguments: dict[str, Any] = field(default_factory=dict)  # of the model, where they differ from the original's
    resolution: ImageSize | None = None  # of the input, where it is below the original's

    def as_dict(self) -> PlanDict:
        layers = {name: {"family": config.family} | config.options.model_dump() for name, config in self.layers.items()}
        for name, width in self.widths.items():
            layers[name] = layers.get(name, {"family": DENSE}) | {"width": width}
        result: PlanDict = {"format": PLAN_FORMAT, "precision": self.precision, "layers": layers}
        if self.arguments:
            result["arguments"] = self.arguments
        if self.resolution:
            result["resolution"] = list(self.resolution)
        return result

    @property
    def needs_training(self) -> bool:
        """Whether gates or a penalty will change the network's structure during training."""
        for config in self.layers.values():
            options = config.options.model_dump()
            if any(options.get(option) for option in FAMILIES[config.family].TRAINING_ONLY):
                return True
        return False


class WidthOption(StrictModel):
    width: Size = "100%"


class _StoredPlan(StrictModel):
    format: int = PLAN_FORMAT
    precision: Literal["fp32", "int8"] = "fp32"
    layers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    arguments: dict[str, Any] = Field(default_factory=dict)
    resolution: Annotated[ImageSize, BeforeValidator(parse_image_size)] | None = None


def read_plan(source: Any) -> Plan:
    """Return the validated plan of a Plan, a dict or the path of a JSON file."""
    if isinstance(source, Plan):
        return source
    if isinstance(source, str | os.PathLike):
        with error_location(str(source)):
            return _parse_plan(_read_json(Path(source)))
    with error_location("plan"):
        return _parse_plan(source)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise InputError("nests too deeply to be a plan.") from None
    except ValueError as error:  # invalid JSON or Unicode, or an integer with too many digits
        raise InputError(str(error)) from None


def _parse_plan(raw: Any) -> Plan:
    if isinstance(raw, dict) and raw.get("format", PLAN_FORMAT) != PLAN_FORMAT:
        raise InputError(f"this ConvSearch reads plans of format {PLAN_FORMAT}, got {raw['format']}.", key="format")
    stored = _StoredPlan.model_validate(raw)
    layers = {}
    widths = {}
    for name, options in stored.layers.items():
        with error_key(f"layers.{name}"):
            family = options.pop("family", None)
            if "width" in options:
                widths[name] = WidthOption(width=options.pop("width")).width
            if family == DENSE:
                StrictModel.model_validate(options)  # it has none
            elif isinstance(family, str) and family in FAMILIES:
                layers[name] = LayerConfig(family, FAMILIES[family].Options.model_validate(options))
            else:
                suggestion = suggest_match(family, [DENSE, *FAMILIES])
                raise InputError(f"{family!r} is not a family. {suggestion}", key="family")
    return Plan(stored.precision, layers, widths, stored.arguments, stored.resolution)
