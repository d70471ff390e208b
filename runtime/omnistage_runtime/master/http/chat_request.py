"""Turns the fields of a chat into a request for the stages. Chat and Responses both use it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from omnistage_api.graph import Kind
from omnistage_runtime.master.http.affinity import affinity_key
from omnistage_runtime.master.http.audio_output import AudioFormat
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.fields import (
    PositiveInt,
    VoiceId,
    non_default_fields,
    parse,
    unsupported,
)
from omnistage_runtime.master.http.messages import (
    ChatMessage,
    PartReader,
    input_kinds,
    read_turns,
    split_last_turn,
    spoken_output_kinds,
)
from omnistage_runtime.master.http.tools import (
    ResponseFormat,
    Tool,
    ToolChoice,
    apply_allowed_tools,
    drop_uncallable_tools,
    format_fields,
    tool_fields,
)
from omnistage_runtime.master.http.voice_cloning import with_clip
from omnistage_runtime.master.scheduling.request import InferenceRequest

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]


class AudioOptions(Struct, forbid_unknown_fields=True):
    voice: str | VoiceId = ""
    format: AudioFormat | None = None


class StreamOptions(Struct):
    include_usage: bool | None = False


class ChatBody(Struct):
    """A sampling field that has its default value here is not passed to the engine."""

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    model: str | None = None
    modalities: list[Literal["text", "audio"]] = []
    audio: AudioOptions | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: int | None = None
    prompt_cache_key: str | None = None

    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Probability = 0
    stop: str | Annotated[list[str], Meta(max_length=64)] = []
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}

    n: PositiveInt = 1
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    functions: list[Any] = []
    tool_choice: ToolChoice = "auto"
    function_call: Any = "none"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None


_SAMPLING = (
    "max_tokens", "temperature", "top_p", "top_k", "min_p", "frequency_penalty",
    "presence_penalty", "repetition_penalty", "logit_bias",
)  # fmt: skip
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
"""Values that leave sampling unchanged. An engine that supports the field still gets them, because
its checkpoint may have another default. For other engines they are hints."""


async def build_chat_request(
    ctx: RequestContext, reader: PartReader, fields: dict[str, Any]
) -> tuple[ChatBody, InferenceRequest]:
    """The body that it returns has no messages, so that their base64 is freed before the answer."""
    apply_allowed_tools(fields)
    if drop_uncallable_tools(fields):
        ctx.ignore("tools")
    body, extras = parse(fields, ChatBody)
    model = ctx.resolve_model(body.model)
    if body.functions and fields.get("function_call") == "none":
        body.functions = []
        ctx.ignore("functions")
    _reject_unsupported_fields(body)
    messages, inputs = split_last_turn(await read_turns(reader, body.messages))
    body.messages = []
    wants: set[Kind] = {*body.modalities} or {"text"}
    if "audio" in wants:
        if "text" not in wants:
            wants = spoken_output_kinds(ctx, inputs)
        if body.audio:
            extras |= ctx.voice_param(body.audio.voice, has_clip=bool(extras.get("ref_audio")))
            if body.audio.voice and "voice" not in extras:
                ctx.ignore("audio.voice")
        extras = await with_clip(ctx, extras, ctx.memory)
    elif body.audio:
        ctx.ignore("audio")
    sampling = _sampling(body) | format_fields(body.response_format)
    sampling |= tool_fields(body.tools, body.tool_choice, body.parallel_tool_calls, messages)
    if model != ctx.resolve_model(None):
        route = ctx.find_route("chat", input_kinds(inputs), wants)
        if route and "model" in (route.sampling_stage.params or ()):
            sampling["model"] = model  # it may select a LoRA adapter
    return body, ctx.build_request(
        "chat",
        inputs,
        wants,
        messages=messages,
        params=extras,
        sampling=sampling,
        hints=[name for name, value in _NEUTRAL.items() if sampling.get(name) == value],
        seed=body.seed,
        affinity=affinity_key(ctx.tenant, fields),
    )


def _reject_unsupported_fields(body: ChatBody) -> None:
    if body.n > 1:
        raise unsupported("n", "n above 1")
    for name in ("logprobs", "top_logprobs", "functions"):
        if getattr(body, name):
            raise unsupported(name)
    if body.function_call not in ("none", "auto"):
        raise unsupported("function_call")


def _sampling(body: ChatBody) -> dict[str, Any]:
    sampling = non_default_fields(body, *_SAMPLING)
    if body.max_completion_tokens:
        sampling["max_tokens"] = body.max_completion_tokens
    if stops := [s for s in ([body.stop] if isinstance(body.stop, str) else body.stop) if s]:
        sampling["stop"] = stops
    return sampling
