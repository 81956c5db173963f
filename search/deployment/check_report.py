"""The records in which the process that checks exports reports to the exporter, one line of JSON for each export."""

import json
from dataclasses import dataclass, field
from typing import Any

from layers.ir.serialization import GRAPH_FILE
from search.storage.records import (
    EngineFailure,
    EngineSelection,
    HoldoutResult,
    LatencyResult,
    dump_record,
    parse_record,
)
from search.storage.run_directory import ONNX_FILE
from search.storage.schemas import HostInfo

_LINE_PREFIX = "convsearch-report "  # native libraries may print to standard output too
_WEIGHTS_FILE = "model.safetensors"  # its module imports torch, which the exporter does not need


@dataclass(frozen=True)
class FileCheck:
    """One file on one engine. The field names are keys of the manifest."""

    difference: float  # of its outputs from the trained model's, relative to their norm
    accuracy: float | None  # None if the study's metric is not available
    latency_ms: float
    speedup: float
    disturbed: bool


@dataclass(frozen=True)
class ResizedMeasurement:
    """A point's figures at another input size. The field names are keys of the manifest."""

    selection: EngineSelection
    latency: LatencyResult
    macs: int
    size_bytes: int
    # These are None if the run's labels or metric do not apply at that size.
    accuracy: float | None = None
    accuracy_margin: float | None = None
    metric: float | None = None
    drop: float | None = None
    drop_margin: float | None = None

    def to_manifest_keys(self) -> dict[str, Any]:
        content = dump_record(self)
        return {**content.pop("selection"), **content.pop("latency"), **content}


@dataclass(frozen=True)
class CheckPassed:
    host: HostInfo
    graph_checks: dict[str, FileCheck]  # by engine
    onnx_checks: dict[str, FileCheck]  # by engine
    weights_difference: float | None  # None if the model's code is not available
    onnx_weight_format: str | None  # None for fp32
    holdout: HoldoutResult | None = None  # if the run has no current test score
    resized: ResizedMeasurement | None = None
    engine_failures: list[EngineFailure] = field(default_factory=list)

    def to_manifest_keys(self) -> dict[str, Any]:
        """Return the manifest's `checked`, `onnx_weights` and `engine_failures`."""
        weights_check = None if self.weights_difference is None else {"torch": {"difference": self.weights_difference}}
        checked = {
            "machine": self.host,
            GRAPH_FILE: {engine: dump_record(check) for engine, check in self.graph_checks.items()},
            ONNX_FILE: {engine: dump_record(check) for engine, check in self.onnx_checks.items()},
            _WEIGHTS_FILE: weights_check,
        }
        failures = [dump_record(failure) for failure in self.engine_failures]
        return {"checked": checked, "onnx_weights": self.onnx_weight_format, "engine_failures": failures}


@dataclass(frozen=True)
class CheckFailed:
    """The export is incorrect, or cannot be read or run."""

    reason: str


@dataclass(frozen=True)
class CheckCrashed:
    """The check did not finish, which says nothing about the export."""

    cause: str
    traceback: str


CheckResult = CheckPassed | CheckFailed | CheckCrashed


@dataclass(frozen=True)
class CheckReport:
    trial: int
    result: CheckResult


def describe_export_file(file: str, trial: int) -> str:
    """Return the name under which an engine's failure on the file is recorded."""
    return f"{file} of trial {trial}"


def format_report(report: CheckReport) -> str:
    """Return the report as a line of its own, even after a library's unterminated output."""
    return f"\n{_LINE_PREFIX}{json.dumps(dump_record(report))}"


def parse_reports(output: str) -> list[CheckReport]:
    """Return the reports in a process's standard output."""
    lines = [line.removeprefix(_LINE_PREFIX) for line in output.splitlines() if line.startswith(_LINE_PREFIX)]
    return [parse_record(CheckReport, json.loads(line)) for line in lines]
