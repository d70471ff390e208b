"""The profile file: what each stage does with a load's requests on one pool, and how fast.

Users keep these files in Git, so later releases must read them. Fields may only be added, each with
a default. `VERSION` rises only if an earlier release would misread a new file.
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from omnistage_api.launch import StageLaunch
from omnistage_cli.bench.samples import RequestType
from omnistage_cli.documents import ManifestError, read_documents

KIND, VERSION = "Profile", 1
CPU = "cpu"
"""The pool's name in a profile of CPU cores on no particular pool."""

Amount = Annotated[float, Meta(ge=0, le=1e9)]
Ratio = Annotated[float, Meta(gt=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=65_536)]
Size = Annotated[int, Meta(ge=0)]


class ProfileError(Exception):
    """An error whose message is shown to the user, with no traceback."""


class Record(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """The base class of the file's objects."""


class Load(Record, frozen=True, kw_only=True):
    """The requests that were measured, in the terms of `omnistage bench`."""

    type: RequestType
    fields: dict[str, Any] = {}
    inputs: str = ""
    """A digest of the user's prompts or audio, if there were any."""
    turns: Count = 1
    system_tokens: Size = 0

    def __str__(self) -> str:
        details = [f"{name}={value}" for name, value in self.fields.items()]
        details += [f"inputs {self.inputs}"] if self.inputs else []
        if self.type is RequestType.CONVERSATION:
            details += [f"{self.turns} turns", f"{self.system_tokens} system tokens"]
        return f"{self.type} ({', '.join(details)})" if details else str(self.type)


class Subject(Record, frozen=True, kw_only=True):
    """The settings that decide how much work a stage does."""

    engine: str
    model: str | None = None
    model_revision: str = "main"
    options: dict[str, Any] = {}

    @classmethod
    def of(cls, stage: StageLaunch) -> "Subject":
        revision = stage.model_revision or "main"
        return cls(
            engine=stage.engine, model=stage.model, model_revision=revision, options=stage.options
        )

    def difference(self, wanted: "Subject") -> str | None:
        """Names the first setting in which `wanted` differs."""
        pairs = {
            "engine": (self.engine, wanted.engine),
            "model": (self.model, wanted.model),
            "modelRevision": (self.model_revision, wanted.model_revision),
        } | {
            f"option {name}": (self.options.get(name), wanted.options.get(name))
            for name in self.options | wanted.options
        }
        for name, (had, has) in pairs.items():
            if had != has:
                before, now = repr(had), repr(has)
                same = next((n for n, c in enumerate(before) if c != now[n : n + 1]), len(before))
                if start := max(0, same - 60):
                    before, now = f"…{before[start:]}", f"…{now[start:]}"
                return f"{name} {before:.100}, and the manifest has {now:.100}"
        return None


class Trace(Record, frozen=True, kw_only=True):
    """One request at one stage, as steps that each end with output. Each list has an entry for each
    step, and the last step ends the run."""

    seconds: Annotated[list[Amount], Meta(min_length=1)]
    """The step's duration when the request is alone on the device and its input is there."""
    given: list[Fraction]
    """The fraction of the stage's output that exists after the step."""
    needs: dict[str, list[Fraction]] = {}
    """For each earlier stage, the fraction of its output that the step must wait for."""
    texts: list[Size] = []
    """The number of chunks of text in the step."""
    audio: list[Amount] = []
    """The seconds of audio in the step."""

    def __post_init__(self) -> None:
        lengths = {len(each) for each in (self.seconds, self.given, *self.needs.values())}
        lengths |= {len(each) for each in (self.texts, self.audio) if each}
        if len(lengths) > 1 or self.given[-1] != 1:
            raise ValueError("a trace's lists must have one length, and `given` must end in 1")
        if any(each != sorted(each) for each in (self.given, *self.needs.values())):
            raise ValueError("a trace's `given` and `needs` must never fall")


class Level(Record, frozen=True, kw_only=True):
    """How many times longer a request takes at this concurrency than it does alone."""

    concurrency: Count
    first: Ratio
    """Up to the first output, which is a prefill in a language model."""
    rest: Ratio


class Interference(Record, frozen=True, kw_only=True):
    """How many times longer a stage takes beside another than alone at the same concurrency."""

    concurrency: Count
    other_concurrency: Count
    slowdown: Ratio


class StageProfile(Record, frozen=True, kw_only=True):
    subject: Subject
    commit: str | None = None
    devices: Size = 0
    max_concurrency: Count
    """The most slots that the stage is known to have the memory for."""
    load_seconds: Amount = 0
    memory_bytes: Size = 0
    device_memory_bytes: Size = 0
    """Its weights, its working memory and the caches with which it was measured."""
    cache_bytes: Size = 0
    """The part of `device_memory_bytes` that its caches were given."""
    cache_tokens: Size = 0
    """The size of its prefix cache, or 0 if the engine did not say."""
    busy_cores: Amount = 0
    """The most CPU cores that it kept busy."""
    levels: Annotated[list[Level], Meta(min_length=1)]
    beside: dict[str, Annotated[list[Interference], Meta(min_length=1)]] = {}
    """The stages that it was measured with, in one process on one device."""
    traces: Annotated[list[Trace], Meta(min_length=1)]


class Profile(Record, frozen=True, kw_only=True):
    kind: str
    version: Count
    model: str
    load: Load
    pool: str
    hardware: str = ""
    cores: Count = 1
    """The number of threads that engines were given."""
    process_memory_bytes: Size = 0
    """The memory of a replica's process with its libraries, before any engine loads."""
    overhead_seconds: Amount = 0
    """What the master and the client add to a request."""
    conversation_tokens: Size = 0
    """The mean length of a finished conversation, without the system prompt that all share."""
    route: Annotated[list[str], Meta(min_length=1)]
    """The stages that the load visits, in order. `stages` may hold only some of them."""
    stages: Annotated[dict[str, StageProfile], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if len(set(self.route)) < len(self.route):
            raise ValueError("`route` names a stage twice")
        for name, stage in self.stages.items():
            if name not in self.route:
                raise ValueError(f"`route` lacks the stage {name}")
            earlier = self.route[: self.route.index(name)]
            for parent in {parent for trace in stage.traces for parent in trace.needs}:
                if parent not in earlier:
                    raise ValueError(f"{name} needs {parent}, which is not before it in `route`")


def read_profile(path: Path) -> Profile:
    try:
        documents = read_documents(path)
    except ManifestError as error:
        raise ProfileError(str(error).replace("not a manifest", "not a profile")) from error
    if len(documents) != 1 or documents[0].data.get("kind") != KIND:
        raise ProfileError(f"{path} is not a profile: make one with `omnistage profile`")
    if isinstance(version := documents[0].data.get("version"), int) and version > VERSION:
        raise ProfileError(f"{path} is a profile of version {version}: upgrade omnistage")
    try:
        return msgspec.convert(documents[0].data, Profile)
    except msgspec.ValidationError as error:
        cure = "Restore it, or profile again."
        raise ProfileError(f"{path} is damaged: {error}. {cure}") from error
