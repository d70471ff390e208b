import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest


@contextmanager
def watching(*arguments, stderr=subprocess.STDOUT):
    """Runs an `omnistage` command that goes on until it is ended."""
    command = [sys.executable, "-m", "omnistage_cli", *arguments]
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=stderr) as process:
        try:
            yield process
        finally:
            end(process)


def end(process):
    """One that ignores the request fails the test, and cannot hang it."""
    process.terminate()
    try:
        process.wait(60)
    finally:
        process.kill()


def read_until(process, text):
    """The lines that it prints next, up to the one that holds the text."""
    lines = []
    for line in process.stdout:
        lines.append(line.rstrip("\n"))
        if text in line:
            return lines
    raise AssertionError(f"it ended with no {text!r} in {lines}")


def assert_gone(processes):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(600):
        if not (processes := [each for each in processes if alive(each)]):
            return
        psutil.wait_procs(processes, timeout=0.05)
    pytest.fail(f"left behind: {processes}")
