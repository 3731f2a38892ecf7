"""Ctrl-C and SIGTERM as a request to stop at the next point where nothing is lost."""

import signal
import threading
from typing import Any, Self

SIGNALS = signal.SIGINT, signal.SIGTERM


class Interrupted(KeyboardInterrupt):
    """Raised once the work is saved. The message says what is left, and how to go on."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class StopRequest:
    """Within this context a signal only sets `signal`. A second Ctrl-C acts at once."""

    def __enter__(self) -> Self:
        self.signal = 0
        self.handlers = {}
        if threading.current_thread() is threading.main_thread():
            self.handlers = {number: signal.signal(number, self.note) for number in SIGNALS}
        return self

    def note(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)


def ignore_signals(worker: int) -> None:
    """A loader's worker outlives a signal to its group, and ends when its parent does."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
