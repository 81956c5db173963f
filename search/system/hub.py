"""Settings for downloads from the Hugging Face hub, and the classification of download errors."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

MAX_TIMEOUT_SECONDS = 600  # the hub's HTTP client overflows epoll above about 24 days
_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
# Callers import hf_hub_download by name, so only the function behind it can be replaced for all of them.
_DOWNLOAD_FUNCTION = "_hf_hub_download_to_cache_dir"
# By name, since the hub's HTTP library depends on its version. TransportError is the base class in httpx.
_CONNECTION_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "URLError", "SSLError", "gaierror"}


def configure_hub() -> None:
    """Disable the hub's telemetry and bound its timeouts, whether or not it has been imported."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in _TIMEOUT_VARIABLES:
        with suppress(KeyError, ValueError):
            if int(os.environ[name]) > MAX_TIMEOUT_SECONDS:
                os.environ[name] = str(MAX_TIMEOUT_SECONDS)
    # The hub reads its environment once, at import.
    constants: Any = sys.modules.get("huggingface_hub.constants")
    if constants:
        constants.HF_HUB_DISABLE_TELEMETRY = True
        for name in _TIMEOUT_VARIABLES:
            setattr(constants, name, min(getattr(constants, name), MAX_TIMEOUT_SECONDS))


@contextmanager
def prefer_cached_files() -> Iterator[None]:
    """Serve hub downloads from the local cache without a request, and silence the libraries' progress output."""
    from unittest.mock import patch

    from huggingface_hub import file_download, utils

    configure_hub()
    with ExitStack() as stack:
        if download := getattr(file_download, _DOWNLOAD_FUNCTION, None):
            stack.enter_context(patch.object(file_download, _DOWNLOAD_FUNCTION, partial(_load_or_download, download)))
        if not utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        for logger in map(logging.getLogger, ("huggingface_hub", "timm")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def _load_or_download(download: Callable[..., Any], **options: Any) -> Any:
    if not options.get("force_download"):
        with suppress(FileNotFoundError):
            return download(**options | {"local_files_only": True})
    return download(**options)


def describe_download_failure(error: BaseException | None) -> str | None:
    """Return the HTTP status or connection error behind `error`, or None if the network did not cause it."""
    while error:
        names = {cls.__name__ for cls in type(error).__mro__}
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "code", None)
        if "HTTPError" in names and status:
            return f"it answered with HTTP status {status}"
        if names & _CONNECTION_ERRORS:
            return f"the connection failed with {type(error).__name__} ({str(error).strip().rstrip('.')})"
        error = error.__cause__ or error.__context__
    return None
