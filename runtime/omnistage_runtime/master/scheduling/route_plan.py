"""Turns a route into the edges, units and per-stage request fields that the replicas are sent."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from omnistage_api.graph import CLIENT, Kind, Route, Stage
from omnistage_runtime.chunk import Audio
from omnistage_runtime.master.errors import ApiError, ClientError
from omnistage_runtime.master.scheduling.request import InferenceRequest
from omnistage_runtime.transport.blocks import borrow_blocks
from omnistage_runtime.transport.messages import Blob, BlockCutter, Payload, Role, StageRequest
from omnistage_runtime.transport.payloads import pack_context

DECLARED_ONLY = frozenset({"parallel_tool_calls", "response_format", "tool_choice", "tools"})
"""These fields change the response's format, so only an engine that declares them supports them."""


@dataclass(frozen=True, slots=True)
class PlannedUnit:
    name: str
    revision: str
    stages: tuple[str, ...]
    """The unit's stages that are on the route."""


@dataclass(frozen=True, slots=True)
class RoutePlan:
    """How a revision serves one task with given kinds of input and output. Requests share it."""

    revision: str
    route: Route
    sampling_stage: Stage
    units: dict[str, PlannedUnit]
    unit_of: dict[str, str]
    roles: dict[str, Role]
    """The role of each stage, and that of the client."""
    wants: dict[str, frozenset[Kind]]
    kept: tuple[str, ...]
    """The stages whose text and meta the master keeps, so that they can resume after a loss.
    Normally their consumers would, but those are colocated and would be lost at the same time."""


def make_plan(
    revision: str, route: Route, unit_revisions: dict[str, str], resuming: Collection[str]
) -> RoutePlan:
    def parents(stage: Stage) -> tuple[str, ...]:
        return (CLIENT, *stage.after) if stage.name in route.entries else stage.after

    roles: dict[str, Role] = {}
    wants: dict[str, frozenset[Kind]] = {}
    kept = []
    for stage in route.stages:
        children = [child for child in route.stages if stage.name in child.after]
        consumers: dict[str, frozenset[Kind] | None] = dict.fromkeys(c.name for c in children)
        if stage.name in route.exits:
            consumers[CLIENT] = route.exits[stage.name]
        elif stage.name in resuming and all(child.unit == stage.unit for child in children):
            consumers[CLIENT] = frozenset({"text"})
            kept.append(stage.name)
        upstream = {name for parent in stage.after for name in (parent, *roles[parent].upstream)}
        joins = tuple(child.name for child in children if len(parents(child)) > 1)
        # A later stage is sent every kind, declared or not, so anything may be meant for it.
        gives = None if children else stage.gives
        roles[stage.name] = Role(
            stage.name, parents(stage), consumers, tuple(sorted(upstream)), joins, gives
        )
        used = route.exits.get(stage.name, frozenset()).union(*(c.takes for c in children))
        wants[stage.name] = used & stage.gives
    roles[CLIENT] = Role(CLIENT, (*route.exits, *kept), dict(route.entries), tuple(roles))

    unit_of = {stage.name: stage.unit for stage in route.stages}
    units = {
        unit: PlannedUnit(
            unit, unit_revisions[unit], tuple(s for s in unit_of if unit_of[s] == unit)
        )
        for unit in unit_of.values()
    }
    return RoutePlan(
        revision, route, route.sampling_stage, units, unit_of, roles, wants, tuple(kept)
    )


def check_fields(plan: RoutePlan, request: InferenceRequest) -> None:
    """Raises a 400 for an unsupported field, because ignoring it would change the result."""
    for fields, stages in (
        (request.sampling, [plan.sampling_stage]),
        (request.params, plan.route.stages),
    ):
        for name in fields:
            if name not in request.hints and not any(honours(stage, name) for stage in stages):
                raise _unsupported(name, stages)


def ignored_hints(route: Route, request: InferenceRequest) -> set[str]:
    """Returns the request's hints that the stages on the route do not support."""
    return {
        name
        for name in request.hints
        for stages in [[route.sampling_stage] if name in request.sampling else route.stages]
        if not any(honours(stage, name) for stage in stages)
    }


def honours(stage: Stage, name: str) -> bool:
    return name not in DECLARED_ONLY if stage.params is None else name in stage.params


def _unsupported(name: str, stages: Sequence[Stage]) -> ApiError:
    names = ", ".join(stage.name for stage in stages)
    message = f"{name} is not supported by the stages that would serve this request ({names})"
    return ClientError(400, message, code="unsupported_parameter", param=name)


def block_cutter(block_key: int) -> BlockCutter:
    """Returns how the master packs a request's arrays. It never copies a read-only one."""
    return partial(borrow_blocks, block_key) if block_key else _whole


def _whole(data: memoryview, _array: object) -> Blob:
    return Blob(data if data.readonly else memoryview(bytes(data)), shared=True)


def make_stage_requests(
    plan: RoutePlan, request: InferenceRequest, seed: int, block_key: int = 0, clip_key: int = 0
) -> dict[str, StageRequest]:
    """Builds each stage's request. Identical messages and params are encoded only once.

    `clip_key` is the block key for a voice's clip, which is deduplicated even if the stages' output
    is not.
    """
    contexts: dict[tuple[bool, bool, frozenset[Kind]], Payload] = {}
    has_media = any(isinstance(message.get("content"), list) for message in request.messages)
    stage_requests, ignored = {}, ignored_hints(plan.route, request)
    has_clip = isinstance(request.params.get("ref_audio"), Audio)
    cutter = block_cutter(clip_key if has_clip else block_key)
    for stage in plan.route.stages:
        samples = stage is plan.sampling_stage and bool(request.sampling)
        skips_clip = has_clip and not honours(stage, "ref_audio")
        key = samples, skips_clip, stage.takes if has_media else frozenset()
        if key not in contexts:
            messages = (
                [_for_stage(m, stage) for m in request.messages] if has_media else request.messages
            )
            params = request.params | request.sampling if samples else request.params
            params = {name: value for name, value in params.items() if name not in ignored}
            if skips_clip:
                params.pop("ref_audio", None)
            contexts[key] = pack_context(messages, params, cutter)
        stage_requests[stage.name] = StageRequest(
            request.id,
            seed,
            request.task,
            plan.wants[stage.name],
            contexts[key],
            request.tenant,
            block_key,
            request.more_input is not None,
        )
    return stage_requests


def _for_stage(message: dict[str, Any], stage: Stage) -> dict[str, Any]:
    """Returns the message without the kinds of media that the stage does not take."""
    if not isinstance(message.get("content"), list):
        return message
    parts = [p for p in message["content"] if p["type"] == "text" or p["type"] in stage.takes]
    if all(part["type"] == "text" for part in parts):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    return message | {"content": parts}
