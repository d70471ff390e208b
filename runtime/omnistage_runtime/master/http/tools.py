"""Tool calling and structured output: validates `tools`, `tool_choice` and `response_format`."""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from omnistage_runtime.master.http.fields import convert, invalid
from omnistage_runtime.master.http.hints import has_tool_use
from omnistage_runtime.master.http.messages import Turn

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


class JsonSchema(Struct, omit_defaults=True):
    schema: dict[str, Any]
    name: Name
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class _AllowedToolsChoice(Struct):
    allowed_tools: _AllowedTools


class _RestrictedTools(Struct):
    tool_choice: _AllowedToolsChoice
    tools: list[Tool] = []


def apply_allowed_tools(fields: dict[str, Any]) -> None:
    """Rewrites a chat whose `tool_choice` is `allowed_tools`, so that it offers only those."""
    choice = fields.get("tool_choice")
    if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
        return
    given = convert(fields, _RestrictedTools)
    allowed = given.tool_choice.allowed_tools
    names = {tool.function.name for tool in allowed.tools}
    check_offered(names, [tool.function.name for tool in given.tools])
    offered = zip(fields.get("tools", ()), given.tools, strict=True)
    fields["tools"] = [raw for raw, tool in offered if tool.function.name in names]
    fields["tool_choice"] = allowed.mode


def drop_uncallable_tools(fields: dict[str, Any]) -> bool:
    """With `tool_choice: "none"`, removes the tools that are not functions, such as web search.

    Returns whether there were any.
    """
    if fields.get("tool_choice") != "none" or not isinstance(tools := fields.get("tools"), list):
        return False
    fields["tools"] = [
        tool
        for tool in tools
        if not isinstance(tool, dict) or tool.get("type", "function") == "function"
    ]
    return len(fields["tools"]) < len(tools)


def check_offered(chosen: Collection[str], offered: Collection[str]) -> None:
    for name in sorted(set(chosen).difference(offered)):
        raise invalid("tool_choice", f"tool_choice names {name!r}, which is not in tools")


def tool_fields(
    tools: Sequence[Tool], choice: ToolChoice, parallel: bool, turns: Sequence[Turn]
) -> dict[str, Any]:
    """Returns the tool fields for the stage that writes the answer.

    If no tools are offered but the history has tool calls, `tools` is an empty list. A stage
    without tool support then rejects the request instead of misreading the history.
    """
    if isinstance(choice, Tool):
        check_offered([choice.function.name], [tool.function.name for tool in tools])
    if choice == "required" and not tools:
        message = "tool_choice is required, and there are no tools"
        raise invalid("tool_choice", message)
    if not tools:
        return {"tools": []} if has_tool_use(turns) else {}
    fields = {"tools": _to_builtins(tools, "tools")}
    if choice != "auto":
        fields["tool_choice"] = _to_builtins(choice, "tool_choice")
    return fields if parallel else fields | {"parallel_tool_calls": False}


def format_fields(format: ResponseFormat | None) -> dict[str, Any]:
    if format is None or format.type == "text":
        return {}
    if format.type == "json_schema" and format.json_schema is None:
        message = "response_format has the type json_schema, and no json_schema"
        raise invalid("response_format.json_schema", message)
    return {"response_format": _to_builtins(format, "response_format")}


def _to_builtins(value: object, param: str) -> Any:
    """Round-trips a value through msgpack, which cannot carry all that a JSON schema may hold."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value))
    except (OverflowError, UnicodeError, RecursionError):
        message = f"{param} holds a number over 64 bits or broken text, or is nested too deeply"
        raise invalid(param, message) from None


def join_tool_calls(deltas: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Assembles complete tool calls from their streamed deltas."""
    by_index: dict[int, list[dict[str, Any]]] = {}
    for delta in deltas:
        by_index.setdefault(delta["index"], []).append(delta)

    def joined(pieces: list[dict[str, Any]], part: str) -> str:
        return "".join((piece.get("function") or {}).get(part) or "" for piece in pieces)

    return [
        {
            "id": pieces[0].get("id"),
            "type": "function",
            "function": {part: joined(pieces, part) for part in ("name", "arguments")},
        }
        for pieces in by_index.values()
    ]
