"""Copies a child process's output to the replica's log, and remembers the errors in it.

When a server such as vLLM fails, the cause is usually an exception in one of its own children, and
appears only in its log. With these errors, the model's status can quote the cause.
"""

import re
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import IO

_ERROR = re.compile(r"\b\w*(Error|Exception|error): .*")


class ChildLog:
    def __init__(self, output: IO[bytes]) -> None:
        self._errors: deque[str] = deque(maxlen=3)
        self._thread = threading.Thread(target=self._forward, args=(output,), daemon=True)
        self._thread.start()

    def last_errors(self) -> str:
        """Waits up to a second for the output to end, and returns its last distinct errors."""
        self._thread.join(1)
        return "; ".join(self._errors.copy())

    def _forward(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                with suppress(BrokenPipeError):
                    sys.stdout.buffer.write(line)
                    sys.stdout.flush()
                # A warning may name an error that has not happened.
                text = line.decode(errors="replace").partition("WARNING ")[0]
                found = _ERROR.search(text)
                if found and (error := found[0].strip()[:600]) not in self._errors:
                    self._errors.append(error)
