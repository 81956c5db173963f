"""Contract tests for what search.execution.ray_compat assumes of Ray's internals. None starts Ray."""

import inspect
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import search  # noqa: F401  (configures Ray before it is imported)

# isort: split
import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.node import Node
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.air.execution._internal.event_manager import RayEventManager
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayTaskError
from ray.tune.execution import tune_controller
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.trainable.metadata import _TrainingRunMetadata

from search.execution import ray_compat, ray_tune
from search.execution.watchdog import TrialTimeoutError
from search.system.processes import suspend_workers


def get_compact_source(code):
    """Return the source without whitespace, so that reformatting does not matter."""
    return re.sub(r"\s", "", inspect.getsource(code))


def test_importing_search_binds_ray_to_loopback():
    assert os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"
    assert "ENABLE_RAY_CLUSTER=env_bool(ENABLE_RAY_CLUSTERS_ENV_VAR," in get_compact_source(ray_constants)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in get_compact_source(services)
    assert ray_compat.is_loopback_only() == (not ray_constants.ENABLE_RAY_CLUSTER)


def test_init_accepts_the_temp_directory_option():
    [name] = ray_compat.get_temp_directory_options("/tmp")
    source = get_compact_source(ray.init)
    assert f'kwargs.pop("{name}",None)' in source
    assert f"temp_dir={name}," in source


@pytest.mark.parametrize(
    ("disable_service", "method_name"),
    [
        (ray_compat.disable_dashboard, "start_api_server"),
        (ray_compat.disable_monitors, "start_monitor"),
        (ray_compat.disable_monitors, "start_log_monitor"),
    ],
)
def test_disabled_service_is_started_only_by_the_patched_method(disable_service, method_name):
    launch = f"services.{method_name}("
    assert launch in get_compact_source(getattr(Node, method_name))
    assert get_compact_source(inspect.getmodule(Node)).count(launch) == 1
    assert launch not in get_compact_source(worker)
    assert f"self.{method_name}(" in get_compact_source(Node)
    with disable_service():
        assert getattr(Node, method_name)(None) is None  # the original would raise


def test_dashboard_script_is_launched_only_by_start_api_server():
    assert '"dashboard.py"' in get_compact_source(services.start_api_server)
    assert get_compact_source(services).count('"dashboard.py"') == 1


def test_worker_errors_are_printed_through_the_patched_function(capsys):
    assert "print_to_stdstream" in worker.listen_error_messages.__code__.co_names
    with ray_compat.disable_error_printing():
        worker.print_to_stdstream({"lines": ["A worker died"], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    assert capsys.readouterr() == ("", "")


def test_sigterm_handler_is_set_only_through_the_patched_function():
    for module in (worker, inspect.getmodule(Node)):
        assert "ray._private.utils.set_sigterm_handler(" in get_compact_source(module)
        assert "signal.signal(signal.SIGTERM" not in get_compact_source(module)
    handler = signal.getsignal(signal.SIGTERM)
    with ray_compat.preserve_sigterm_handler():
        utils.set_sigterm_handler(lambda *_: None)
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.fixture
def local_node(monkeypatch):
    """A Node that has started no process, in the variable that `ray.init` assigns."""
    assert "global_global_node" in get_compact_source(ray.init)
    node = object.__new__(Node)
    monkeypatch.setattr(worker, "_global_node", node)
    return node


def test_log_directory_is_that_of_the_local_node(local_node, tmp_path):
    local_node._logs_dir = str(tmp_path)
    assert ray_compat.get_log_directory() == tmp_path


@pytest.mark.parametrize(("exit_code", "expected"), [(None, None), (-9, "raylet")])
def test_dead_service_is_found_by_name(local_node, exit_code, expected):
    process = SimpleNamespace(poll=lambda: exit_code)
    local_node.all_processes = {ray_constants.PROCESS_TYPE_RAYLET: [SimpleNamespace(process=process)]}
    assert ray_compat.find_dead_service() == expected


def test_tune_receives_an_out_of_memory_kill_as_an_actor_error(monkeypatch):
    def raise_out_of_memory(_):
        raise OutOfMemoryError("killed by the memory monitor")

    assert not issubclass(OutOfMemoryError, RayActorError | RayTaskError)  # or the patch is no longer needed
    assert "isinstance(exception,RayActorError)" in get_compact_source(RayActorManager._actor_task_failed)
    monkeypatch.setattr(ray, "get", raise_out_of_memory)
    errors = []
    events = RayEventManager()
    events.track_future("future", on_error=errors.append)
    with ray_compat.convert_out_of_memory_errors():
        events.resolve_future("future")
    assert [type(error) for error in errors] == [ray_compat.WorkerOutOfMemoryError]


def test_only_the_wait_of_a_tune_step_is_intercepted(monkeypatch):
    step_wait = f"_actor_manager.next(timeout={ray_compat.TUNE_EVENT_TIMEOUT_SECONDS})"
    assert step_wait in get_compact_source(TuneController.step)
    assert get_compact_source(TuneController).count(step_wait) == 1
    assert "ray.wait(all_futures,num_returns=1,timeout=timeout)" in get_compact_source(RayActorManager.next)
    timeouts = []
    events = []

    def record_wait(futures, timeout):
        timeouts.append(timeout)
        return futures, []

    monkeypatch.setattr(ray, "wait", record_wait)
    with ray_compat.intercept_event_wait(lambda: 0.005, events.append):
        ray.wait(["future"], timeout=ray_compat.TUNE_EVENT_TIMEOUT_SECONDS)
        ray.wait(["future"], timeout=3)
    assert timeouts == [0.005, 3]
    assert events == [True]


def test_actor_cache_keeps_all_idle_workers():
    assert "self._actor_cache=_ObjectCache(may_keep_one=True)" in get_compact_source(TuneController.__init__)
    with ray_compat.keep_idle_workers():
        cache = tune_controller._ObjectCache(may_keep_one=True)
    assert all(cache.cache_object("resources", actor) for actor in range(3))
    assert list(cache.flush_cached_objects()) == []
    assert cache.num_cached_objects == 3


def test_abort_passes_through_the_exception_handlers_of_tune():
    for code in (ray.tune.run, TuneController, RayActorManager, RayEventManager):
        assert not re.search(r"except\s*(:|.*BaseException)", inspect.getsource(code))
    with ray_compat.catch_tune_abort():
        try:
            ray_compat.abort_tune()
        except Exception:
            pytest.fail("Tune would catch the abort")
        pytest.fail("abort_tune returned")


def record_trial_error(directory, error):
    """Return a Tune trial that has handled `error`, and stores its files in `directory`."""

    class FakeTrial(Trial):
        local_path = str(directory)
        is_restoring = False

        def __init__(self):
            self.run_metadata = _TrainingRunMetadata()

    trial = FakeTrial()
    trial.handle_error(error)
    return trial


def create_task_error(cause):
    """Return what `ray.get` raises for an exception in a worker."""
    traceback = 'Traceback (most recent call last):\n  File "net.py", line 1, in forward'
    error = RayTaskError("train", traceback, cause, proctitle="ray::train", pid=1, ip="127.0.0.1")
    return pickle.loads(pickle.dumps(error)).as_instanceof_cause()


def test_error_is_recorded_before_the_callback_is_called():
    source = get_compact_source(TuneController._process_trial_failure)
    assert source.index("trial.handle_error(exception)") < source.index("self._callbacks.on_trial_error(")


@pytest.mark.parametrize(
    ("error", "expected_cause", "expected_traceback"),
    [
        (create_task_error(ImportError("no library")), "ImportError: no library", "in forward"),
        (create_task_error(TrialTimeoutError("it made no progress")), "it made no progress", "in forward"),
        (ray_compat.WorkerOutOfMemoryError(error_msg="95% used"), "the machine ran out of memory", "95% used"),
        (ActorDiedError(), "its worker crashed with SIGSEGV", "Segmentation fault"),
        (RuntimeError("not pickled by Tune"), "its worker crashed with SIGSEGV", "Segmentation fault"),
    ],
    ids=["exception", "timeout", "out of memory", "crash", "other"],
)
def test_lost_trial_is_classified_by_its_pickled_error(
    tmp_path, monkeypatch, error, expected_cause, expected_traceback
):
    monkeypatch.setattr(ray_tune, "fetch_crash_log", lambda _: "Fatal Python error: Segmentation fault")
    trial = record_trial_error(tmp_path, error)
    outcome = ray_tune.classify_lost_trial(ray_compat.read_trial_error(trial), "name")
    assert outcome.cause.startswith(expected_cause)
    assert expected_traceback in outcome.traceback
    assert "\x1b" not in outcome.traceback


def wait_for_status(process, status):
    deadline = time.monotonic() + 30
    while process.status() != status:
        assert time.monotonic() < deadline, f"expected status {status}, got {process.status()}"
        time.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="sets a process title through argv[0]")
def test_process_with_the_title_of_a_ray_worker_is_suspended():
    # search.system finds workers by title, and must not import Ray.
    title = ray_constants.WORKER_PROCESS_TYPE_IDLE_WORKER
    with psutil.Popen([title, "600"], executable=shutil.which("sleep"), stdin=subprocess.DEVNULL) as process:
        try:
            wait_for_status(process, psutil.STATUS_SLEEPING)
            with suspend_workers([process]):
                wait_for_status(process, psutil.STATUS_STOPPED)
            wait_for_status(process, psutil.STATUS_SLEEPING)
        finally:
            process.kill()
