"""The request fields that are accepted even where they have no effect, and the header naming them.

A field is refused only if going on without it would give the client something other than it asked
for. Client libraries send many others by default.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from omnistage_runtime.chunk import Chunk
from omnistage_runtime.media.language_codes import means_detect

IGNORED_HEADER = "omnistage-ignored"
MAX_NAMES = 32

BOOKKEEPING_FIELDS = frozenset({
    "metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "storage_routing", "store", "user",
})  # fmt: skip
"""OpenAI's fields that cannot change the output. No stage is sent them."""

HINTS = frozenset({
    "complexity", "input_fidelity", "instructions", "keywords", "languages", "quality",
    "reasoning_effort", "style", "verbosity",
})  # fmt: skip
"""OpenAI's fields that only steer a model. A stage that supports one is sent it."""

_OPENAI_MODEL = re.compile(
    r"(gpt-(?!oss|neo|j|2)|chatgpt-|dall-e-|sora-|tts-1|whisper-1$|o[134](-|$))[-.a-z0-9]*"
)
_FIELD_NAME = re.compile(r"[\w.\[\]]{1,64}", re.ASCII)


def is_openai_model(name: str) -> bool:
    """Whether only OpenAI's own API serves this model, as opposed to one with open weights."""
    return _OPENAI_MODEL.fullmatch(name) is not None


def optional_fields(
    params: Mapping[str, Any], sampling: Mapping[str, Any], turns: Iterable[Mapping[str, Any]]
) -> frozenset[str]:
    """Returns the names of the fields that are dropped if no stage supports them."""
    detects = isinstance(language := params.get("language"), str) and means_detect(language)
    return HINTS.union(_tool_hints(sampling, turns), ["language"] if detects else [])


def _tool_hints(sampling: Mapping[str, Any], turns: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
    """Returns the tool fields that a stage can do without, because no tool may be called.

    A history with tool calls still needs `tools`: a stage without them would misread it.
    """
    if sampling.get("tool_choice") != "none":
        return ()
    optional = "parallel_tool_calls", "tool_choice"
    return optional if has_tool_use(turns) else (*optional, "tools")


def has_tool_use(turns: Iterable[Mapping[str, Any]]) -> bool:
    return any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)


def reported_names(chunks: Iterable[Chunk]) -> list[str]:
    """Returns the fields that engines say they could not use, in the meta key `ignored`."""
    lists = (chunk.meta.get("ignored") for chunk in chunks if chunk.meta)
    names = (name for each in lists if isinstance(each, list | tuple) for name in each)
    return [name for name in names if isinstance(name, str)]


def header_value(names: Iterable[str]) -> str:
    """Leaves out any name that is not safe in a header, since some come from clients."""
    return ", ".join(sorted(filter(_FIELD_NAME.fullmatch, names))[:MAX_NAMES])
