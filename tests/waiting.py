import time


def until(condition, seconds=60):
    """The first true value that `condition` gives. The deadline is there to end a hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result
