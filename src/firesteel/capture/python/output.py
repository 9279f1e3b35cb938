"""Text that a program prints or logs. It is kept back until the trace has succeeded."""

import functools
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any


class Output:
    def __init__(self, refuse: Callable[[str], Exception]) -> None:
        self._refuse: Any = refuse
        self._waiting: list[Callable[[], object]] = []
        self._handle: Any = None  # `Logger.handle`, while another takes its place

    def print(self, *args: Any, file: Any = None, **kwargs: Any) -> None:
        if file is not None and file is not sys.stdout and file is not sys.stderr:
            raise self._refuse("the program prints to a file")
        self._waiting.append(functools.partial(print, *map(str, args), file=file or sys.stdout, **kwargs))

    def write(self, stream: Any, text: str) -> int:
        self._waiting.append(functools.partial(stream.write, text))
        return len(text)

    def hold_logging(self) -> None:
        if self._handle is not None:
            return
        self._handle = handle = logging.Logger.handle
        thread, waiting = threading.get_ident(), self._waiting

        def hold(logger: logging.Logger, record: logging.LogRecord) -> None:
            if threading.get_ident() != thread:
                return handle(logger, record)
            record.msg, record.args = record.getMessage(), None  # a tensor among them ends the trace
            return waiting.append(functools.partial(handle, logger, record))

        logging.Logger.handle = hold  # type: ignore[method-assign,assignment]

    def close(self) -> None:
        self._refuse = None
        if self._handle is not None:
            logging.Logger.handle = self._handle  # type: ignore[method-assign]

    def release(self) -> None:
        for show in self._waiting:
            show()
