"""Handles SIGINT and SIGTERM on the command line. A run survives kill -9, so a slow shutdown may be cut short."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from search.system.processes import kill_processes, list_descendants

_GRACE_SECONDS = 2.5
_SHOW_CURSOR = "\x1b[?25h\n"


@contextmanager
def handle_signals(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """On a signal, unwind the block, call `on_interrupt`, kill all descendants and exit with 128 plus its number."""
    # A shell's background job ignores SIGINT, and must continue to.
    previous_handlers = {
        number: signal.getsignal(number)
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    wakeup_reader, wakeup_writer = socket.socketpair()
    received_signals: list[int] = []
    exit_lock = threading.Lock()

    def raise_interrupt(number: int, _: object) -> None:
        received_signals.append(number)
        if len(received_signals) == 1:
            raise KeyboardInterrupt

    def exit_process(number: int) -> NoReturn:
        exit_lock.acquire()  # never released, so that only one thread prints
        try:
            if sys.stderr.isatty():
                print(_SHOW_CURSOR, end="", file=sys.stderr)
            on_interrupt()
            sys.stdout.flush()
        finally:
            kill_processes(list_descendants())
            os._exit(128 + number)

    def exit_after_grace_period() -> None:
        # Python runs a handler only between bytecodes, and one backward pass can take many seconds.
        while True:
            number = wakeup_reader.recv(1)[0]
            if number in previous_handlers:
                time.sleep(_GRACE_SECONDS)
                exit_process(number)

    def restore_handlers() -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    wakeup_writer.setblocking(False)
    threading.Thread(target=exit_after_grace_period, daemon=True).start()
    signal.set_wakeup_fd(wakeup_writer.fileno())
    if hasattr(os, "fork"):
        # A signal to a data set's forked worker must not stop this process.
        os.register_at_fork(after_in_child=restore_handlers)
    for number in previous_handlers:
        signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        if received_signals:
            exit_process(received_signals[0])
        restore_handlers()
        wakeup_writer.detach()  # closing it would wake the thread
