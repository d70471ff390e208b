"""The stage graph, and the route that a request takes through it."""

from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Kind = Literal["text", "audio", "image", "video", "tensors"]
Task = Literal[
    "chat", "transcription", "translation", "speech", "image", "image-edit", "video", "forward"
]
"""`forward` is any HTTP request, for an engine that has a server of its own."""

CLIENT = ""
"""The name of the client's end of an edge. No stage can have it."""

DEFAULT_TASKS: frozenset[Task] = frozenset({"chat", "image", "image-edit", "video"})
"""What an engine serves unless it says otherwise. The audio tasks are left out because kinds do
not tell them apart from a chat: text to audio may be an answer or a reading."""


class Stage(Struct, frozen=True):
    """A stage as routing sees it."""

    name: str
    unit: str
    """The stage whose replicas run it: itself, or the one that it is colocated with."""
    after: tuple[str, ...] = ()
    takes: frozenset[Kind] = frozenset({"text"})
    gives: frozenset[Kind] = frozenset({"text"})
    tasks: frozenset[str] | None = None
    """Each a `Task`, perhaps of a later release than the master that reads it. None for a user's
    engine, which only its replicas can speak for."""
    params: frozenset[str] | None = None
    """The request fields that the engine honours. None: it is given all, and answers for them."""


class Route(Struct, frozen=True):
    """The part of a graph that one request visits."""

    stages: tuple[Stage, ...]
    """In graph order, each with `after` cut down to the route."""
    entries: dict[str, frozenset[Kind]]
    """The kinds of the client's input that each stage is given."""
    exits: dict[str, frozenset[Kind]]
    """The kinds that the client is given from each stage."""

    @property
    def answerer(self) -> Stage:
        """The stage that sampling fields bind: the source of the text, or else the last."""
        with_text = (s for s in self.stages if "text" in self.exits.get(s.name, ()))
        return next(with_text, self.stages[-1])


class NoRouteError(ValueError):
    """The graph cannot turn this input into that output."""


def find_route(
    graph: Sequence[Stage], task: Task, given: Collection[Kind], wanted: Collection[Kind]
) -> Route:
    """Input enters at the first stage that takes it; output leaves the last that gives it."""
    serving = [s for s in graph if task in (DEFAULT_TASKS if s.tasks is None else s.tasks)]
    if not serving:
        raise NoRouteError(f"no stage of this model serves {task} requests")

    entries = _entries(serving, given)
    reached: dict[str, Stage] = {}
    for stage in serving:
        if stage.name in entries or any(parent in reached for parent in stage.after):
            reached[stage.name] = stage

    exits: dict[str, frozenset[Kind]] = {}
    for kind in sorted(wanted):
        givers = [name for name, stage in reached.items() if kind in stage.gives]
        if not givers:
            inputs = " and ".join(sorted(given))
            raise NoRouteError(f"no stage of this model gives {kind} for {inputs}")
        exits[givers[-1]] = exits.get(givers[-1], frozenset()) | {kind}

    needed = set(exits)
    for stage in reversed(reached.values()):
        if stage.name in needed:
            needed.update(parent for parent in stage.after if parent in reached)

    entries = {name: kinds for name, kinds in entries.items() if name in needed}
    if unused := set(given).difference(*entries.values()):
        outputs = " and ".join(sorted(wanted))
        raise NoRouteError(f"no stage of this model gives {outputs} for {min(unused)}")
    stages = tuple(
        replace(stage, after=tuple(parent for parent in stage.after if parent in needed))
        for stage in reached.values()
        if stage.name in needed
    )
    return Route(stages, entries, exits)


def _entries(stages: Sequence[Stage], given: Collection[Kind]) -> dict[str, frozenset[Kind]]:
    """A stage that follows no other has only the client to feed it, so it is an entry too."""
    entries: dict[str, frozenset[Kind]] = {}
    for kind in sorted(given):
        takers = [stage for stage in stages if kind in stage.takes]
        if not takers:
            raise NoRouteError(f"no stage of this model takes {kind}")
        for stage in takers:
            if stage is takers[0] or not stage.after:
                entries[stage.name] = entries.get(stage.name, frozenset()) | {kind}
    return entries
