"""Reads the JSON that a run's benchmark program printed on a device, and gives each point its latency there."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from layers.backends.registry import NATIVE_ENGINE
from layers.errors import InputError
from search.benchmarking.timer import LatencySamples, estimate_latencies
from search.storage.results import Point, Results
from search.storage.run_directory import BASELINE_TRIAL
from search.storage.schemas import HostInfo

TIMINGS_FORMAT = 1

_MAX_FILE_BYTES = 2**24
_REMEDY = "Save the program's whole output, unchanged: `./benchmark > timings.json`."

_Name = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,32}$")]


class _PointTiming(BaseModel):
    model_config = ConfigDict(strict=True)

    trial: int
    fingerprint: str
    rounds_ms: Annotated[list[Annotated[float, Field(gt=1e-9, lt=1e9)]], Field(min_length=1)]  # for one image


class _DeviceTimings(BaseModel):
    model_config = ConfigDict(strict=True)

    format: int
    architecture: _Name
    kernels: _Name
    threads: Annotated[int, Field(ge=1)]
    cores: int
    points: list[_PointTiming]


def compute_point_fingerprint(point: Point) -> str:
    """Return a hash that tells a point from another run's trial of the same number. It needs no weights."""
    content = json.dumps([point.plan, point.precision, point.macs, point.size_bytes], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def has_baseline_latency(point: Point) -> bool:
    """Return whether the point differs from the original only in its weights' values, so that one timing serves."""
    return point.is_dense and point.precision == "fp32"


def read_device_points(stored: Results, path: Path) -> dict[int, Point]:
    """Return by trial the points that the file has a latency for, as they hold on its device."""
    timings = _read_timings(path)
    _check_points(timings, stored, path)
    # A library takes one image at a time, and the run's latencies and limits are for a batch.
    batch_size = stored.directory.read_record().study.target.batch
    samples = {timing.trial: LatencySamples(batch_size * np.array(timing.rounds_ms)) for timing in timings.points}
    latencies_ms = estimate_latencies(samples)
    machine = HostInfo(
        cpu=timings.architecture, cores=timings.cores, kernels=timings.kernels, threads=timings.threads, versions={}
    )

    def apply_timing(point: Point, trial: int) -> Point:
        return replace(
            point,
            engine=NATIVE_ENGINE,
            engines_ms={NATIVE_ENGINE: latencies_ms[trial]},
            latency_ms=latencies_ms[trial],
            speedup=latencies_ms[BASELINE_TRIAL] / latencies_ms[trial],
            speedup_spread=samples[trial].compute_speedup(samples[BASELINE_TRIAL])[1],
            machine=machine,
            disturbed=False,
        )

    points = {
        point.trial: apply_timing(point, BASELINE_TRIAL) for point in stored.reported if has_baseline_latency(point)
    }
    return points | {trial: apply_timing(stored.get_point(trial), trial) for trial in samples}


def _read_timings(path: Path) -> _DeviceTimings:
    try:
        with path.open("rb") as stream:
            content = json.loads(stream.read(_MAX_FILE_BYTES))
    except OSError as error:
        raise InputError(f"the timings cannot be read: {error.strerror}.", location=str(path)) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"expected JSON: {error}. {_REMEDY}", location=str(path)) from None
    if not isinstance(content, dict) or "format" not in content:
        raise InputError(f"expected the output of `search compile RUN`'s program. {_REMEDY}", location=str(path))
    if content["format"] != TIMINGS_FORMAT:
        message = f"expected {TIMINGS_FORMAT}, got {content['format']!r}. Use the release that compiled the program."
        raise InputError(message, key="format", location=str(path))
    try:
        return _DeviceTimings.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(f"{problem['msg']}. {_REMEDY}", key=key, location=str(path)) from None


def _check_points(timings: _DeviceTimings, stored: Results, path: Path) -> None:
    trials = [timing.trial for timing in timings.points]
    round_counts = {len(timing.rounds_ms) for timing in timings.points}
    if BASELINE_TRIAL not in trials or len(set(trials)) < len(trials) or len(round_counts) > 1:
        message = f"expected trial {BASELINE_TRIAL} and others, each once and with equally many rounds. {_REMEDY}"
        raise InputError(message, key="points", location=str(path))
    fingerprints = {point.trial: compute_point_fingerprint(point) for point in stored.trials}
    for timing in timings.points:
        if fingerprints.get(timing.trial) != timing.fingerprint:
            raise InputError(
                f"its trial {timing.trial} is not that of {stored.directory.path}. "
                "Name the run that the program was compiled from.",
                location=str(path),
            )
