"""Checks exports in a new process, and writes each `model.onnx` in a form that keeps the score."""

import json
import sys
import traceback
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import spaces
from layers.backends.registry import EXTERNAL_ENGINES, NATIVE_ENGINE, Runner
from layers.errors import ConvSearchError, InputError
from layers.ir.graph import INPUT, Graph
from layers.ir.onnx_conv import WeightFormat
from layers.ir.onnx_export import to_onnx
from layers.ir.output_structure import flatten_outputs, subsample_map
from layers.ir.serialization import GRAPH_FILE, read_graph
from search.benchmarking.engine_process import EngineCrashError
from search.benchmarking.holdout import HoldoutScorer
from search.benchmarking.target import LocalTarget
from search.config.model_factory import build_model
from search.config.user_code import UserProject
from search.data.splits import open_split
from search.deployment.check_report import (
    CheckCrashed,
    CheckFailed,
    CheckPassed,
    CheckReport,
    CheckResult,
    FileCheck,
    describe_export_file,
    format_report,
)
from search.deployment.resized_measurement import measure_resized_point, open_resized_target
from search.deployment.resized_run import ResizedRun
from search.storage.reader import read_results
from search.storage.results import Point, Results
from search.storage.run_directory import ONNX_FILE, RunDirectory
from search.storage.schemas import translate_read_errors
from search.storage.trusted_projects import find_trusted_project, references_external_files
from search.system.failures import describe_error
from search.training.artifacts import get_reference_path
from search.training.context import run_module
from search.training.scoring import Score
from spaces.transforms.serialization import WEIGHTS_FILE

MAX_FP32_DIFFERENCE = 0.01  # of the outputs' root mean square
MAX_SCORE_LOSS = 0.5  # points

FileEngine = tuple[str, str]
"""The name of an export's file, and an engine that runs it."""


@dataclass(frozen=True)
class Evaluation:
    """One file on one engine."""

    runner: Runner
    outputs: list[NDArray[np.float32]]  # on the reference images
    difference: float  # from the trained model's outputs
    score: Score | None  # None if the study's metric is not available

    @property
    def accuracy(self) -> float | None:
        return None if self.score is None else self.score.accuracy


@dataclass(frozen=True)
class OnnxCandidate:
    content: bytes
    weight_format: WeightFormat
    evaluations: dict[str, Evaluation]  # by engine

    @property
    def min_accuracy(self) -> float:
        return min(evaluation.accuracy or 0 for evaluation in self.evaluations.values())


class ExportVerifier:
    """Checks the export of one point. An fp32 file is judged by its outputs, and an int8 file by its score."""

    def __init__(self, target: LocalTarget, point: Point, directory: Path) -> None:
        self._target = target
        self._benchmark = target.benchmark
        self._point = point
        self._directory = directory
        self._graph = read_graph(directory)
        self._supervisor = target.supervisor
        self._engine = point.engine if point.engine in self._benchmark.engines else self._benchmark.engines[0]
        self._expected_outputs = []
        for index in range(len(self._graph.outputs)):
            reference_path = get_reference_path(target.directory.get_trial_path(point.trial), index)
            with translate_read_errors(reference_path):
                self._expected_outputs.append(np.load(reference_path))
                image_count = len(self._expected_outputs[0])
        run = target.directory
        input_size = run.input_size if isinstance(run, ResizedRun) else point.plan.get("resolution")
        train = open_split(run.data, "train").with_input_size(input_size)
        self._input_shape = train.inputs.shape
        self._images = train.read_images(slice(image_count)).numpy()

    def verify_files(self) -> CheckPassed:
        """Write model.onnx, and check and time all files. Raise InputError if one is incorrect.

        An engine that fails on a file is left out. Raise EngineCrashError if no engine runs a file.
        """
        return self._supervisor.retry_after_failures(self._verify_files)

    def _verify_files(self) -> CheckPassed:
        graph_name = describe_export_file(GRAPH_FILE, self._point.trial)
        self._engine = self._benchmark.get_usable_engine(graph_name, self._engine)
        graph_shape = self._graph.values[INPUT].shape
        if graph_shape != self._input_shape:
            raise InputError(f"the inputs of its {GRAPH_FILE} have shape {graph_shape}, expected {self._input_shape}")
        graph_evaluation = self._evaluate_graph(self._engine)
        best_accuracy = graph_evaluation.accuracy
        can_compare_with_native = self._engine != NATIVE_ENGINE and not self._supervisor.has_failed(
            graph_name, NATIVE_ENGINE
        )
        if best_accuracy is not None and self._point.precision == "int8" and can_compare_with_native:
            # An external engine may run seven-bit weights here. The native one is exact on every CPU.
            best_accuracy = max(best_accuracy, self._evaluate_graph(NATIVE_ENGINE).accuracy or 0)
        self._check_graph(graph_evaluation, best_accuracy)
        candidate = self._select_onnx(best_accuracy)
        evaluations = {(GRAPH_FILE, self._engine): graph_evaluation}
        for engine, evaluation in candidate.evaluations.items():
            _check_onnx(engine, evaluation, graph_evaluation)
            evaluations[ONNX_FILE, engine] = evaluation
        (self._directory / ONNX_FILE).write_bytes(candidate.content)
        onnx.checker.check_model(self._directory / ONNX_FILE, full_check=True)
        checks = self._time_files(evaluations)
        return CheckPassed(
            host=self._target.get_host_info(),
            graph_checks={self._engine: checks[GRAPH_FILE, self._engine]},
            onnx_checks={engine: checks[ONNX_FILE, engine] for engine in candidate.evaluations},
            weights_difference=self._check_weights(),
            onnx_weight_format=candidate.weight_format if self._graph.precision == "int8" else None,
        )

    def _evaluate_graph(self, engine: str) -> Evaluation:
        name = describe_export_file(GRAPH_FILE, self._point.trial)
        runner = self._supervisor.open_graph(name, self._graph, self._benchmark.threads, engine)
        return self._evaluate_runner(GRAPH_FILE, runner)

    def _evaluate_runner(self, file: str, runner: Runner) -> Evaluation:
        outputs = self._sample_outputs(file, runner)
        difference = _compute_difference(outputs, self._expected_outputs)
        if self._point.precision == "fp32":
            _check_fp32_difference(file, difference)
        evaluator = self._target.evaluator
        score = evaluator.score_runner(runner, "validation") if evaluator.can_score else None
        return Evaluation(runner, outputs, difference, score)

    def _sample_outputs(self, file: str, runner: Runner) -> list[NDArray[np.float32]]:
        """Return the outputs on the reference images, in the form in which the trained model's are stored."""
        outputs, _ = flatten_outputs(runner(self._images))
        if not all(np.isfinite(output).all() for output in outputs):
            raise InputError(f"the outputs of its {file} are not finite")
        expected_shapes = [output.shape for output in self._expected_outputs]
        # Runs of formats 1 and 2 store whole maps.
        samples = [output if output.shape in expected_shapes else subsample_map(output).copy() for output in outputs]
        if [sample.shape for sample in samples] != expected_shapes:
            shapes, expected = (
                ", ".join(str(part.shape) for part in parts) for parts in (samples, self._expected_outputs)
            )
            raise InputError(f"the outputs of its {file} have shape {shapes}, expected {expected}")
        return samples

    def _check_graph(self, evaluation: Evaluation, best_accuracy: float | None) -> None:
        if evaluation.accuracy is None or best_accuracy is None:
            return
        point = self._point
        if self._matches_run_arithmetic():
            is_valid = abs(evaluation.accuracy - point.accuracy) <= MAX_SCORE_LOSS
        elif point.accuracy_margin is not None:
            is_valid = point.accuracy - best_accuracy <= MAX_SCORE_LOSS + point.accuracy_margin
        else:
            return
        if not is_valid:
            raise InputError(
                f"the accuracy of its {GRAPH_FILE} differs from the run's: "
                f"expected {point.accuracy:.1f}%, got {evaluation.accuracy:.1f}%"
            )

    def _matches_run_arithmetic(self) -> bool:
        """Return whether the graph is computed here exactly as it was when the run scored it."""
        if self._engine in EXTERNAL_ENGINES and _has_legacy_rounding(self._graph):
            return False
        host = self._target.get_host_info()
        run_host = self._point.machine
        is_same_cpu = run_host["cpu"] == host["cpu"] and run_host["kernels"] == host["kernels"]
        return is_same_cpu and self._engine == self._point.engine

    def _select_onnx(self, best_accuracy: float | None) -> OnnxCandidate:
        """Return the fastest form that keeps `best_accuracy` on every engine, or else the most accurate one."""
        fastest_form = self._point.engine if self._point.engine in EXTERNAL_ENGINES else "onnxruntime"
        if self._graph.precision == "fp32":
            return self._evaluate_onnx(fastest_form, "int8")
        # The file may go to any CPU, so signed 8-bit weights are not an option. The last is the graph's own arithmetic.
        forms: list[tuple[str, WeightFormat]] = [(fastest_form, "int7"), (fastest_form, "uint8"), ("openvino", "uint8")]
        if best_accuracy is None:
            return self._evaluate_onnx(*forms[-1])
        candidates = []
        for form in dict.fromkeys(forms):
            candidates.append(self._evaluate_onnx(*form))
            if candidates[-1].min_accuracy >= best_accuracy - MAX_SCORE_LOSS:
                break
        return max(reversed(candidates), key=lambda candidate: candidate.min_accuracy)

    def _evaluate_onnx(self, form: str, weight_format: WeightFormat) -> OnnxCandidate:
        content = to_onnx(self._graph, form, weight_format).SerializeToString()
        name = describe_export_file(ONNX_FILE, self._point.trial)
        engines = [engine for engine in EXTERNAL_ENGINES if engine in ("onnxruntime", *self._benchmark.engines)]
        evaluations = {}
        for engine in self._supervisor.require_engines(name, engines):
            runner = self._supervisor.open_onnx(name, content, self._benchmark.threads, engine, self._input_shape)
            evaluations[engine] = self._evaluate_runner(ONNX_FILE, runner)
        return OnnxCandidate(content, weight_format, evaluations)

    def _time_files(self, evaluations: dict[FileEngine, Evaluation]) -> dict[FileEngine, FileCheck]:
        runners = {key: evaluation.runner for key, evaluation in evaluations.items()}
        comparison = self._benchmark.compare_runners(runners, round_count=15, turn_seconds=0.008)
        checks = {}
        for key, evaluation in evaluations.items():
            latency = comparison.get_result(key)
            difference = _round_difference(evaluation.difference)
            checks[key] = FileCheck(
                difference, evaluation.accuracy, latency.latency_ms, latency.speedup, latency.disturbed
            )
        return checks

    def _check_weights(self) -> float | None:
        """Return the torch weights' difference from the trained model, or None if the model's code is unknown."""
        project = self._target.project
        if not project and references_external_files(self._target.directory.read_record().study.model):
            return None
        model = build_model(
            self._target.config, project or UserProject(), plan_arguments=self._point.plan.get("arguments")
        )
        outputs = self._sample_outputs(WEIGHTS_FILE, partial(run_module, spaces.load(self._directory, model)))
        difference = _compute_difference(outputs, self._expected_outputs)
        _check_fp32_difference(WEIGHTS_FILE, difference)
        return _round_difference(difference)


def _compute_difference(outputs: list[NDArray[Any]], expected_outputs: list[NDArray[Any]]) -> float:
    """Return the largest relative difference of any output."""
    return max(
        float(np.linalg.norm(output - expected) / (np.linalg.norm(expected) or 1))
        for output, expected in zip(outputs, expected_outputs, strict=True)
    )


def _round_difference(difference: float) -> float:
    return float(f"{difference:.2g}")


def _check_fp32_difference(file: str, difference: float) -> None:
    if not difference <= MAX_FP32_DIFFERENCE:
        raise InputError(f"the outputs of its {file} differ from the trained model's by {difference:.0%}")


def _check_onnx(engine: str, evaluation: Evaluation, graph_evaluation: Evaluation) -> None:
    if evaluation.score is not None and graph_evaluation.score is not None:
        loss, margin = evaluation.score.compute_drop(graph_evaluation.score)
        if loss <= MAX_SCORE_LOSS + (margin or 0):
            return
        if margin is not None:
            raise InputError(f"its {ONNX_FILE} scores {loss:.1f} points less on {engine} than its {GRAPH_FILE}")
    # Without a score, or without its noise, the two files may differ by as much as both of their roundings.
    difference = _compute_difference(evaluation.outputs, graph_evaluation.outputs)
    if difference > 2 * (MAX_FP32_DIFFERENCE + graph_evaluation.difference):
        raise InputError(f"the outputs of its {ONNX_FILE} on {engine} differ from its graph's by {difference:.0%}")


def _has_legacy_rounding(graph: Graph) -> bool:
    """Return whether an int8 graph is from release 0.2 or earlier, which rounded to seven bits with a bias."""
    return graph.precision == "int8" and not any(name.endswith(".source_means") for name in graph.arrays)


def check_export(
    target: LocalTarget, results: Results, scorer: HoldoutScorer, trial: int, directory: Path
) -> CheckResult:
    """Check a trial's export, and score it on the test split if the run has not, or has at another size."""
    point = results.get_point(trial)
    earlier_failures = target.list_engine_failures()
    try:
        resized = None
        if isinstance(target.directory, ResizedRun):
            point, resized = measure_resized_point(target, results, point)
        check = replace(ExportVerifier(target, point, directory).verify_files(), resized=resized)
        if target.evaluator.can_score and (resized or results.needs_test_score(point)):
            with suppress(EngineCrashError):
                check = replace(
                    check, holdout=target.supervisor.retry_after_failures(lambda: scorer.score_point(point))
                )
    except (ConvSearchError, OSError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return CheckFailed(" ".join(str(error).split()))
    except Exception as error:  # probably a bug, which must not cost the other exports
        cause = f"raised an unexpected {describe_error(error)}. --verbose shows the traceback."
        return CheckCrashed(cause, traceback.format_exc())
    return replace(check, engine_failures=target.list_engine_failures()[len(earlier_failures) :])


def main(run_path: str, resized_trials_path: str | None = None) -> None:
    """Read the export directories by trial as JSON from standard input, and print each one's report when it is done."""
    report_stream = sys.stdout
    with redirect_stdout(sys.stderr):
        run = RunDirectory(Path(run_path))
        if resized_trials_path:
            target = open_resized_target(ResizedRun(run.path, Path(resized_trials_path)))
        else:
            target = LocalTarget(run, find_trusted_project(run))
        results = read_results(run)
        scorer = HoldoutScorer(
            target, results, lambda point: target.benchmark.get_usable_engine(point.trial, point.engine)
        )
        for trial, path in json.load(sys.stdin).items():
            result = check_export(target, results, scorer, int(trial), Path(path))
            print(format_report(CheckReport(int(trial), result)), file=report_stream, flush=True)
