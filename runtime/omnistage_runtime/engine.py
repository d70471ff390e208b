"""The public engine interface. An engine is the code that one stage runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from omnistage_api.graph import DEFAULT_TASKS, Kind, Task
from omnistage_runtime.chunk import Chunk
from omnistage_runtime.errors import WeightsError

if TYPE_CHECKING:
    from pathlib import Path


@dataclass(kw_only=True)
class EngineConfig:
    """The stage's settings from the manifest, and the resources of its replica."""

    stage: str
    model: str | None = None
    model_revision: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    max_concurrency: int = 1
    devices: int = 0
    """The number of accelerators that the replica was given."""
    threads: int = 1
    """The number of CPU threads to compute with."""
    voices: Sequence[str] = ()
    """The engine's voices, with the default first. The engine sets this while it loads."""
    tasks: Collection[Task] | None = None
    """While it loads, the engine may set this to the tasks that its checkpoint can serve. The model
    then offers only those of the tasks that the engine's class declares."""
    unsupported_params: Collection[str] = ()
    """While it loads, the engine may list those of its declared `params` that its checkpoint cannot
    honour. The masters then refuse them."""
    commit: str | None = None
    """The hub commit that `fetch` found."""
    working_bytes: int = 0
    """The accelerator memory that the engine needs beyond its weights and caches. It may set this
    while it loads, so that other stages on the device leave that much free."""
    cache_bytes: int = 0
    """While it loads, the engine may set this to the most accelerator memory that its caches could
    use. Before `warm_up`, the runtime lowers it to the engine's share of the device."""
    cache_tokens: int = 0
    """An engine with a prefix cache may set this to the number of tokens that it keeps between
    requests. `omnistage plan` then gives a replica no more conversations than fit."""
    capacity: int | None = None
    """While it serves, an engine that cannot keep up may set this below `max_concurrency`, from any
    thread. New requests then queue as if the stage had that many slots. None lifts the limit."""

    def fetch(self, *patterns: str) -> Path:
        """Returns the model's folder, after fetching the files that match `patterns`, or all."""
        from omnistage_runtime.weights import fetch_weights  # the hub client is slow to import

        if not self.model:
            hint = "set `model` to a hub id or a path"
            raise WeightsError(f"stage {self.stage} has no model: {hint}")
        # Later calls stay on the commit that the first one found.
        folder, self.commit = fetch_weights(
            self.model, self.commit or self.model_revision, patterns
        )
        return folder


@dataclass(kw_only=True, slots=True)
class Request:
    id: str
    seed: int = 0
    """The client's seed modulo 2**63, or a random one. All stages and retries share it."""
    task: Task = "chat"
    tenant: str = ""
    """Whose API key made the request. Never share what is cached for one tenant with another."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The whole conversation, each turn a `role` and a `content`. Content is a string, or for a
    stage that takes them a list of parts: `{"type": "text", "text": str}`, `{"type": "audio",
    "audio": Audio}`, `{"type": "image", "image": array}`, `{"type": "video", "video": Video,
    "audio": Audio | None}`. The last turn holds only its text here; all of it reaches the first
    stage as `inputs`. A turn may also have the client's `name`."""
    params: dict[str, Any] = field(default_factory=dict)
    """The other fields that the client set. Only the answering stage gets the sampling fields."""
    wants: frozenset[Kind] = frozenset({"text"})
    """The kinds of output that the client or a later stage uses. The engine may skip the others."""
    delivered: Sequence[Chunk] = ()
    """For an engine that resumes, the output that a lost replica delivered. Yield only the rest."""
    progress: Callable[[float], None] = lambda fraction: None
    """Call from any thread with the fraction done, so that long work is not taken for a hang."""
    live: bool = False
    """Whether the client's input was still arriving when the request began, as speech does from a
    microphone. It stays the same when the request moves to another replica."""
    input_waiting: Callable[[], bool] = lambda: False
    """Returns whether the next chunk of `inputs`, or their end, already exists. An engine that
    reads while this is true, and only then computes, never falls behind. Any thread may call it."""


@dataclass(frozen=True)
class DeclaredCapabilities:
    """The class keywords of an `Engine` subclass."""

    tasks: frozenset[Task] = DEFAULT_TASKS
    params: frozenset[str] | None = None
    resumes: bool = False
    streams_input: bool = False


class Engine:
    """Subclass this, and name the class in a stage as `engine: module:Class`.

    Class keywords declare what the engine can do, so that they take up no attribute names. Only
    `config` is reserved:

        class Reader(Engine, tasks={"chat", "speech"}, params={"voice"}, resumes=True): ...

    `tasks` are the kinds of request that it serves. `params` are the request fields that it
    supports; without `params`, it is given every field. After a replica is lost, an engine with
    `resumes` continues after `request.delivered`. Any other engine is run again from the start, and
    must reproduce its output exactly. An engine with `streams_input` is given a client's audio or
    text in pieces as it arrives, and any other engine gets it whole.

    Each method may be `async` or plain. A plain one runs on a thread.
    """

    __capabilities__: ClassVar[DeclaredCapabilities] = DeclaredCapabilities()

    config: EngineConfig
    """Set before `load` is called. The engine is made with no arguments."""

    def __init_subclass__(
        cls,
        *,
        tasks: Collection[Task] | None = None,
        params: Collection[str] | None = None,
        resumes: bool | None = None,
        streams_input: bool | None = None,
    ) -> None:
        super().__init_subclass__()
        if isinstance(tasks, str) or isinstance(params, str):
            raise TypeError('tasks and params are sets of names, as in params={"voice"}')
        if unknown := set(tasks or ()).difference(get_args(Task)):
            raise ValueError(f"{min(unknown)!r} is no task: use {', '.join(get_args(Task))}")
        inherited = cls.__capabilities__
        cls.__capabilities__ = DeclaredCapabilities(
            inherited.tasks if tasks is None else frozenset(tasks),
            inherited.params if params is None else frozenset(params),
            inherited.resumes if resumes is None else resumes,
            inherited.streams_input if streams_input is None else streams_input,
        )

    def load(self) -> Awaitable[None] | None:
        """Runs once, before the replica is Ready."""

    def warm_up(self) -> Awaitable[None] | None:
        """Runs once after `load`. What it compiles is kept in the stage's compile cache."""

    def close(self) -> Awaitable[None] | None:
        """Runs once when the replica has drained, before its process ends."""

    def generate(self, request: Request, inputs: Any) -> AsyncIterator[Chunk] | Iterator[Chunk]:
        """Yields this stage's output for one request.

        `inputs` is an `AsyncIterator[Chunk]` for an async generator, and an `Iterator[Chunk]` for
        a plain one. A cancelled request closes the generator.
        """
        raise NotImplementedError(f"{type(self).__name__} must define generate()")
