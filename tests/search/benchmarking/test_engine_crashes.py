"""Measurement with an engine that kills or hangs its process."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import search
from search.benchmarking.contention import CpuLoadMonitor
from search.benchmarking.engine_process import ENGINE_PROCESSES, EngineCrashError, EngineProcessPool
from search.benchmarking.engine_supervisor import EngineSupervisor
from search.benchmarking.target import LocalTarget
from search.pipeline.finalization import finalize_run
from search.pipeline.run_status import RunStatus
from search.reporting.progress import Progress
from search.storage.records import EngineFailure, EngineSelection
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from tests.search.synthetic_runs import read_measurement

INT8_TRIAL = 1
ALL_ENGINES = ["convsearch", "onnxruntime", "openvino"]

HANGING_PARENT_SCRIPT = """
from search.benchmarking.engine_process import ENGINE_PROCESSES
import openvino
ENGINE_PROCESSES.get_process("openvino").call(1000, openvino.hang_with_gil)
"""


@pytest.fixture
def run_directory(format_2_sample):
    return RunDirectory(format_2_sample / "run")


def create_target(run_directory, engines):
    return LocalTarget(run_directory, None, overrides={"engines": engines})


def wait_until(condition, timeout_seconds=60):
    end_time = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < end_time
        time.sleep(0.02)


def is_alive(process_id):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    return False


def test_crash_costs_only_that_engine_for_that_trial(run_directory, inject_engine_fault, caplog):
    inject_engine_fault("segfault", "load")
    target = create_target(run_directory, ALL_ENGINES)
    measurement = target.measure_trial(INT8_TRIAL, ["openvino"])
    assert list(measurement.selection.engines_ms) == ["convsearch", "onnxruntime"]
    assert measurement.validation.accuracy == search.front(run_directory.path).get_point(INT8_TRIAL).accuracy
    assert list(target.measure_trial(2).selection.engines_ms) == ALL_ENGINES
    assert list(target.measure_trial(0).selection.engines_ms) == ["onnxruntime", "openvino"]
    target.measure_trial(INT8_TRIAL)
    assert target.list_engine_failures() == [EngineFailure(INT8_TRIAL, "openvino", "crashed with SIGSEGV")]
    assert caplog.text.count("openvino crashed with SIGSEGV on trial 1") == 1


def test_trial_fails_with_the_cause_if_no_engine_is_left(run_directory, inject_engine_fault):
    inject_engine_fault("abort", "3")  # the first call is untimed
    with pytest.raises(EngineCrashError, match="no engine is left to run trial 1: openvino crashed with SIGABRT"):
        create_target(run_directory, ["openvino"]).measure_trial(INT8_TRIAL)


def test_original_moves_to_an_engine_outside_the_study(run_directory, inject_engine_fault):
    inject_engine_fault("segfault", "compile", "fp32")
    target = create_target(run_directory, ["openvino"])
    assert list(target.measure_trial(0).selection.engines_ms) == ["onnxruntime"]
    assert [failure.model for failure in target.list_engine_failures()] == [0]


@pytest.mark.parametrize("seconds", [0, 600], ids=["scoring", "timing"])
def test_finalization_moves_a_point_off_an_engine_that_crashes(
    run_directory, inject_engine_fault, monkeypatch, seconds
):
    monkeypatch.setattr("search.benchmarking.latency.CONFIRMING_ROUNDS", 3)
    store = TrialStore(run_directory)
    measurements = {}
    for point in store.get_results().trials:
        speedup = 100 if point.trial == INT8_TRIAL else 1
        accuracy = 100 if point.trial <= INT8_TRIAL else 10
        measurement = read_measurement(run_directory, point.trial, accuracy=accuracy, speedup=speedup, disturbed=False)
        measurements[point.trial] = replace(measurement, selection=EngineSelection("openvino", {"openvino": 1}))
    store.replace_measurements(measurements)
    inject_engine_fault("segfault", "4")
    monkeypatch.setattr("search.pipeline.finalization._list_essential_points", lambda results: results.reported)
    finalize_run(store, create_target(run_directory, ["convsearch", "openvino"]), lambda _: None, seconds)
    point = store.get_results().get_point(INT8_TRIAL)
    assert (point.engine, point.test_accuracy, store.is_final) == ("convsearch", 100, True)


def test_run_prints_only_the_first_failure_of_an_engine(run_directory, capsys):
    status = RunStatus(run_directory, Progress(run_directory, None, quiet=False))
    failures = [EngineFailure(trial, "openvino", "crashed with SIGSEGV") for trial in (3, 4)]
    status.report_engine_failures(failures[:1])
    status.report_engine_failures(failures)
    [line] = capsys.readouterr().err.splitlines()
    assert "openvino crashed with SIGSEGV on trial 3" in line


def test_hung_process_is_killed_and_replaced():
    pool = EngineProcessPool()
    with pool.scope_processes():
        process_id = pool.get_process("mock").call(60, os.getpid)
        with pytest.raises(EngineCrashError, match="did not respond"):
            pool.get_process("mock").call(0.1, time.sleep, 1000)
        assert not psutil.pid_exists(process_id)
        process_id = pool.get_process("mock").call(60, os.getpid)
    assert not psutil.pid_exists(process_id)


def test_hung_process_dies_with_its_killed_parent(inject_engine_fault):
    marker = Path(os.environ["PYTHONPATH"].split(os.pathsep)[0], "hanging.txt")
    with subprocess.Popen([sys.executable, "-c", HANGING_PARENT_SCRIPT]) as parent:
        try:
            wait_until(lambda: marker.exists() and marker.read_text())
        finally:
            parent.kill()
    wait_until(lambda: not is_alive(int(marker.read_text())))


def test_engine_process_does_not_count_as_external_load(monkeypatch):
    process = ENGINE_PROCESSES.get_process("onnxruntime")
    process.call(60, os.getpid)
    child = psutil.Process(process.call(60, os.getpid))
    # The cores are scripted to be busy with the child alone, since the other test process loads the real ones.
    monkeypatch.setattr(CpuLoadMonitor, "_read_busy_seconds", lambda _: child.cpu_times().user + time.process_time())
    monitor = CpuLoadMonitor(os.cpu_count())
    process.call(60, sum, range(30_000_000))
    assert not monitor.is_contended()


def test_model_is_reopened_without_blame_after_its_idle_process_is_killed(run_directory):
    supervisor = EngineSupervisor()
    runner = supervisor.open_onnx("model", (run_directory.original / "original.onnx").read_bytes(), 1, "onnxruntime")
    images = np.ones((1, *run_directory.read_baseline_config().shape), np.float32)
    expected = runner(images)
    process_id = ENGINE_PROCESSES.get_process("onnxruntime").call(60, os.getpid)
    psutil.Process(process_id).kill()
    wait_until(lambda: not ENGINE_PROCESSES._processes["onnxruntime"].is_running)
    np.testing.assert_array_equal(runner(images), expected)
    assert supervisor.list_failures() == []
