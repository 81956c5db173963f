"""A study's per-layer tables and fits, kept in the user's cache by model, data and machine."""

import time
from importlib.metadata import version
from pathlib import Path

from layers.engine.codegen.descriptor import compute_kernel_fingerprint
from search.benchmarking.target import MeasurementTarget
from search.data.materialization import read_images_digest
from search.storage.run_directory import BASELINE_FILE, RunDirectory
from search.system.atomic import write_json
from search.system.cache import compute_digest, compute_file_digest, get_cache_directory
from search.training.context import TrialContext
from spaces.definition.space import Space
from spaces.sensitivity import ProfilingContext, SensitivityTables, TableBuilder
from spaces.transforms.serialization import WEIGHTS_FILE

_MAX_CACHED_MODELS = 8  # the least recently used are evicted
_SENSITIVITY_IMAGES = 64
_TABLES_FORMAT = 4


def get_fits_directory(directory: RunDirectory) -> Path:
    """Return the cache directory for the fits of this run's model, and for its tables."""
    identity = directory.read_record().identity
    key = [
        compute_file_digest(directory.original / WEIGHTS_FILE),
        compute_file_digest(directory.data / BASELINE_FILE),
        read_images_digest(directory.data),
        identity["model"],
        identity["files"],
    ]
    return get_cache_directory("tables", compute_digest(key, version("convsearch")), _MAX_CACHED_MODELS)


class TableJob:
    """Measures the tables step by step within a time limit, unless the cache has them."""

    def __init__(
        self, space: Space, context: TrialContext, target: MeasurementTarget, baseline_ms: float, timeout: float
    ) -> None:
        assert context.fits
        sections = context.config.model_dump(mode="json", include={"space", "target", "seed"})
        sections["task"] = context.task.type, context.task.layout.main_index  # they define the divergence
        key = compute_digest(_TABLES_FORMAT, compute_kernel_fingerprint(), sections, target.get_host_info())
        self._file = context.fits / f"{key}.json"
        self._baseline_ms = baseline_ms
        self._remaining_seconds = timeout
        self._step_seconds = 0.0
        images = context.validation.read_images(slice(_SENSITIVITY_IMAGES)).to(context.device)
        profiling = ProfilingContext(images, context.task.compute_divergence, target.profile_graph)
        self._builder = TableBuilder(space, context.fitter, profiling, context.config.seed)

    @property
    def progress(self) -> float:
        return self._builder.progress

    @property
    def is_finished(self) -> bool:
        """Whether the tables are complete, or another step would end past the time limit."""
        return self._file.exists() or self.progress == 1 or self._step_seconds / 2 >= self._remaining_seconds

    def measure_step(self) -> None:
        start = time.monotonic()
        self._builder.measure_step()
        self._step_seconds = time.monotonic() - start
        self._remaining_seconds -= self._step_seconds
        if self.progress == 1 and (tables := self._builder.build_tables()):
            write_json(self._file, tables.model_dump())

    def get_tables(self) -> SensitivityTables | None:
        """Return the tables, with times scaled to `baseline_ms` so that they hold when the machine's speed drifts."""
        is_cached = self._file.exists()
        tables = (
            SensitivityTables.model_validate_json(self._file.read_bytes())
            if is_cached
            else self._builder.build_tables()
        )
        if tables:
            for cell in (tables.rest, *(cell for cells in tables.costs.values() for cell in cells)):
                cell.ms = {precision: fraction * self._baseline_ms for precision, fraction in cell.ms.items()}
        return tables
