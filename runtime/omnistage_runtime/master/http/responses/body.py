"""Validates the body of a Responses request, and translates its options into a chat's fields."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from omnistage_runtime.master.errors import ApiError, ClientError
from omnistage_runtime.master.http.fields import PositiveInt, invalid, parse, unsupported
from omnistage_runtime.master.http.json_scanner import Path
from omnistage_runtime.master.http.messages import MAX_PARTS
from omnistage_runtime.master.http.responses.input_items import Item, with_type
from omnistage_runtime.master.http.tools import Name, check_offered, drop_uncallable_tools

Json = dict[str, Any]

UNUSED_FIELDS = frozenset({
    "access_programs", "background_options", "client_metadata", "context_management", "image",
    "max_tool_calls", "stream_options",
})  # fmt: skip
"""Fields that tune features of OpenAI's service, and ask for nothing in the answer."""
_STATEFUL_FIELDS = {
    "conversation": "use previous_response_id, or send the whole conversation as input",
    "prompt": "send the prompt as instructions",
    "background": "wait for the response, or stream it",
}
_CHAT_ONLY_FIELDS = (
    "audio",
    "function_call",
    "functions",
    "messages",
    "modalities",
    "n",
    "response_format",
)
_DATA_URL = re.compile(rb'"data:')


class FunctionTool(Struct, kw_only=True):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedFunction(Struct, tag="function"):
    name: Name


class AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction]


class PlainText(Struct, tag="text"):
    pass


class AnyJson(Struct, tag="json_object"):
    pass


class SchemaJson(Struct, tag="json_schema", omit_defaults=True):
    name: Name
    schema: Json
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct, omit_defaults=True):
    format: PlainText | AnyJson | SchemaJson | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Struct):
    effort: Annotated[str, Meta(max_length=64)] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(Struct):
    """The fields that a chat lacks or spells differently, and those that the response repeats."""

    input: str | list[Item] = []
    model: str | None = None
    instructions: str | None = None
    stream: bool = False
    store: bool | None = None
    """By default the response is stored if that is possible, and is answered even if it is not."""
    previous_response_id: str | None = None
    max_output_tokens: PositiveInt | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[FunctionTool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    include: list[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = {}


def keep_media(path: Path, string: msgspec.Raw) -> object:
    """Leaves inline images undecoded. See `read_json`."""
    is_image = path in (("input", "content", "image_url"), ("input", "output", "image_url"))
    return string if is_image and _DATA_URL.match(memoryview(string)) else None


def parse_body(fields: Json) -> tuple[ResponsesBody, Json, list[str]]:
    """Returns the body, the fields that a chat takes as they are, and those that have no effect."""
    for name, cure in _STATEFUL_FIELDS.items():
        if fields.pop(name, None):
            message = f"{name} is not supported: {cure}"
            raise ClientError(400, message, code="unsupported_parameter", param=name)
    if isinstance(items := fields.get("input"), list):
        _check_size(items)
        fields["input"] = [with_type(item) for item in items]
    dropped_tools = drop_uncallable_tools(fields)
    body, extras = parse(fields, ResponsesBody)
    for name in extras.keys() & _CHAT_ONLY_FIELDS:
        raise unsupported(name, f"{name}, which is a field of /v1/chat/completions,")
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "message.output_text.logprobs")
    if not (body.input or body.instructions or body.previous_response_id):
        raise invalid("input", "input is empty")
    unused = {
        "include": body.include,
        "reasoning.summary": body.reasoning.summary,
        "tools": dropped_tools,
        "truncation": body.truncation == "auto",
    }
    ignored = [*(extras.keys() & UNUSED_FIELDS), *(name for name in unused if unused[name])]
    return body, {name: extras[name] for name in extras.keys() - UNUSED_FIELDS}, ignored


def _check_size(items: list[Any]) -> None:
    if len(items) <= MAX_PARTS:
        contents = (i.get("content") or i.get("output") for i in items if isinstance(i, dict))
        if len(items) + sum(len(c) for c in contents if isinstance(c, list)) <= MAX_PARTS:
            return
    message = f"input may have {MAX_PARTS:,} items and content parts"
    raise ClientError(413, message, code="too_large", param="input")


def chat_options(body: ResponsesBody) -> Json:
    """Returns the chat fields, apart from `messages`, that ask for the same answer."""
    fields = {
        "model": body.model,
        "max_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
        "response_format": _response_format(body.text),
    }
    return {k: v for k, v in fields.items() if v is not None} | _tool_options(body)


def _response_format(text: TextOptions) -> Json | None:
    match text.format:
        case AnyJson():
            return {"type": "json_object"}
        case SchemaJson() as schema:
            return {"type": "json_schema", "json_schema": _given_fields(schema)}
    return None


def _tool_options(body: ResponsesBody) -> Json:
    tools, choice = body.tools, body.tool_choice
    options: Json = {} if body.parallel_tool_calls or not tools else {"parallel_tool_calls": False}
    if isinstance(choice, AllowedTools):
        allowed = {each.name for each in choice.tools}
        check_offered(allowed, [tool.name for tool in tools])
        tools, choice = [tool for tool in tools if tool.name in allowed], choice.mode
    if isinstance(choice, NamedFunction):
        options["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice != "auto":
        options["tool_choice"] = choice
    if tools:
        options["tools"] = [{"type": "function", "function": _given_fields(t)} for t in tools]
    return options


def _given_fields(struct: Struct) -> Json:
    fields = msgspec.structs.asdict(struct)
    return {name: value for name, value in fields.items() if value is not None and name != "type"}


def repeated_fields(body: ResponsesBody) -> Json:
    """Returns the request's fields that a response object repeats."""
    names = (
        "instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice",
        "parallel_tool_calls", "text", "metadata", "previous_response_id",
    )  # fmt: skip
    return {name: getattr(body, name) for name in names}


CHAT_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
}
"""For each chat field that has another name here, the name that the client used."""


def rename_param(error: ApiError, places: dict[str, str]) -> None:
    """Makes a chat's error name the field that the client sent.

    `places` maps a content part's place in `messages` to its place in `input`.
    """
    old = error.param or ""
    if new := places.get(old) or CHAT_NAMES.get(re.split(r"[.\[]", old)[0]):
        error.param, error.args = new, (str(error).replace(old, new, 1),)
