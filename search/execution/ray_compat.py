"""Every use of Ray's private API, and every patch of Ray.

Each has a contract test in tests/search/execution/test_ray_compat.py, to be run before the bound on Ray is raised.
Tune is imported lazily, since tasks that only read a log import this module too.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import ray
from ray import cloudpickle
from ray._private import ray_constants, utils, worker
from ray._private.node import Node
from ray.exceptions import OutOfMemoryError, RayActorError

TUNE_EVENT_TIMEOUT_SECONDS = 0.1
"""The timeout of the one `ray.wait` in each step of Tune's loop, by which that call is recognized."""


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def is_loopback_only() -> bool:
    """Return whether Ray was imported with the setting that binds it to 127.0.0.1. It reads that only on import."""
    return not ray_constants.ENABLE_RAY_CLUSTER


def get_temp_directory_options(directory: str) -> dict[str, str]:
    """Return the options of `ray.init` that put its sockets and logs in `directory`. No public option does."""
    return {"_temp_dir": directory}


def disable_dashboard() -> AbstractContextManager[Any]:
    """Do not start the dashboard process. It queries cloud metadata addresses even with include_dashboard=False."""
    return patch.object(Node, "start_api_server", _do_nothing)


def disable_monitors() -> AbstractContextManager[Any]:
    """Do not start the autoscaler and the log monitor. A local search uses neither, and each takes seconds to start."""
    return patch.multiple(Node, start_monitor=_do_nothing, start_log_monitor=_do_nothing)


def disable_error_printing() -> AbstractContextManager[Any]:
    """Do not print each worker's death to standard output, where Ray suggests a lack of memory for any cause."""
    return patch.object(worker, "print_to_stdstream", _do_nothing)


def preserve_sigterm_handler() -> AbstractContextManager[Any]:
    """Keep `ray.init` from replacing this process's SIGTERM handler."""
    return patch.object(utils, "set_sigterm_handler", _do_nothing)


def get_log_directory() -> Path:
    """Return the session's log directory on this node, which the node's processes share and which outlives a worker."""
    return Path(_get_local_node().get_logs_dir_path())


def find_dead_service() -> str | None:
    """Return the name of a Ray service that this process started and that has exited. Tune would wait for it."""
    return next((name for name, _ in _get_local_node().dead_processes()), None)


def _get_local_node() -> Any:
    return worker._global_node


class WorkerOutOfMemoryError(RayActorError):
    """Ray's memory monitor killed a worker."""


def convert_out_of_memory_errors() -> AbstractContextManager[Any]:
    """Make `ray.get` raise an OutOfMemoryError as a RayActorError, since it would abort Tune's loop."""
    original_get = ray.get

    def get_result(*arguments: Any, **keywords: Any) -> Any:
        try:
            return original_get(*arguments, **keywords)
        except OutOfMemoryError as error:
            raise WorkerOutOfMemoryError(error_msg=str(error)) from None

    return patch.object(ray, "get", get_result)


def intercept_event_wait(
    get_timeout: Callable[[], float], on_return: Callable[[bool], None]
) -> AbstractContextManager[Any]:
    """Make each step of Tune's loop wait for `get_timeout()` seconds, then tell `on_return` whether an event came.

    Tune's own timeout is a constant, and would delay a driver that computes between the steps.
    """
    original_wait = ray.wait

    def wait_for_event(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("timeout") != TUNE_EVENT_TIMEOUT_SECONDS:
            return original_wait(*arguments, **keywords)
        keywords["timeout"] = get_timeout()
        ready, pending = original_wait(*arguments, **keywords)
        on_return(bool(ready))
        return ready, pending

    return patch.object(ray, "wait", wait_for_event)


def keep_idle_workers() -> AbstractContextManager[Any]:
    """Make Tune keep all idle workers, and not just one. A new one spends seconds on imports and calibration data."""
    from ray.tune.execution import tune_controller
    from ray.tune.utils.object_cache import _ObjectCache

    def create_unbounded_cache(**options: Any) -> Any:
        cache: Any = _ObjectCache(**options)
        cache._max_num_objects = defaultdict(lambda: sys.maxsize)
        return cache

    return patch.object(tune_controller, "_ObjectCache", create_unbounded_cache)


class _TuneAborted(BaseException):
    """Not an Exception, which Tune would catch and convert."""


def abort_tune() -> NoReturn:
    """Leave Tune's loop from a searcher or a callback. Tune's own stop would wait for each running trial."""
    raise _TuneAborted


@contextmanager
def catch_tune_abort() -> Iterator[None]:
    """End the block without an error if `abort_tune` is called."""
    with suppress(_TuneAborted):
        yield


def read_trial_error(trial: Any) -> BaseException | None:
    """Return the RayTaskError or RayActorError that ended a Tune trial, or None for any other error.

    Callbacks do not receive it, and `Trial.get_pickled_error` reads a copy that exists only after the next sync.
    """
    if not trial.pickled_error_file:
        return None
    error: BaseException = cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())  # written by this process
    return error
