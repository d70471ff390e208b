"""A recording: the exact requests and input chunks that each stage got from a real master and from
the stages before it. Stages are replayed on it, here or on another pool."""

from pathlib import Path

import msgspec
from msgspec import Struct

from omnistage_api import units
from omnistage_api.graph import Kind, Task
from omnistage_api.resources import OmniModel
from omnistage_cli.profiling.format import Load, ProfileError


class Packed(Struct, frozen=True):
    """A chunk, or a request's messages and fields, in the encoding that stages send each other."""

    body: bytes
    blobs: list[bytes] = []
    source: str = ""


class Output(Struct, frozen=True, gc=False):
    """A chunk that a stage gave, or the end of its run."""

    time: float
    text: bool = False
    audio: float = 0
    read: dict[str, int] = {}
    """How many chunks it had read from each source by then. The end of the input counts as one."""


class RecordedRun(Struct):
    """One call of an engine's `generate`."""

    start: float
    seed: int
    task: Task
    wants: frozenset[Kind]
    context: Packed
    inputs: list[Packed] = []
    outputs: list[Output] = []


class Exchange(Struct, frozen=True):
    """One HTTP request. A master may run a stage several times for it, as for a long recording."""

    runs: dict[str, list[RecordedRun]]
    overhead: float = 0
    """The seconds that the master and the client added."""
    tokens: int = 0
    """The length of the prompt and the answer together, if the model reports its usage."""


class Recording(Struct, frozen=True):
    model: str
    checkpoints: dict[str, str]
    """Each stage's engine, model and revision."""
    load: Load
    warm_up: Exchange
    exchanges: list[Exchange]
    """A conversation's turns follow one another."""


def checkpoints_of(model: OmniModel) -> dict[str, str]:
    return {
        each.name: f"{each.engine} {each.model}@{each.model_revision or 'main'}"
        for unit in units.units(model.spec)
        for each in unit.stages
    }


def read_recording(path: Path, model: OmniModel, load: Load) -> Recording:
    checkpoints = checkpoints_of(model)
    try:
        recording = msgspec.msgpack.decode(path.read_bytes(), type=Recording)
    except OSError as error:
        raise ProfileError(f"{path}: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise ProfileError(f"{path} is not a recording of this release: {error}") from error
    pairs = [("model", recording.model, model.metadata.name), ("load", recording.load, load)]
    pairs += [(f"stage {n}", recording.checkpoints.get(n), c) for n, c in checkpoints.items()]
    for what, had, wanted in pairs:
        if had != wanted:
            raise ProfileError(f"{path} was recorded with the {what} {had}, not {wanted}")
    return recording
