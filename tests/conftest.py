import gc
import signal

import pytest


def pytest_configure():
    """`make test &` starts with SIGINT ignored, which the tests' children would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch makes a million objects that never die, and are slow to collect."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share servers and checkpoints, so they run on one worker."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
