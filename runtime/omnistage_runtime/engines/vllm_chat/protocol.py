"""What the replica and its vLLM server tell each other, beyond OpenAI's API."""

from typing import Any

from msgspec import Struct

BASE_MODEL = "base"
"""The name under which the server offers the model without an adapter."""
MODEL_INFO_PATH = "/omnistage/model"
DECODING_KEY = "omnistage"
"""The key of a chat request's `vllm_xargs` that holds its `Decoding`, as JSON."""


class ServerSpec(Struct, frozen=True, kw_only=True):
    """The file from which the launcher starts the server."""

    stage: str
    devices: int
    threads: int
    arguments: dict[str, Any]
    """vLLM's engine arguments."""
    flags: list[str]
    """The flags of `vllm serve` that are not engine arguments."""
    tool_call_parser: str | None
    error_file: str
    """Where the launcher writes why vLLM refused the options or the model."""


class ModelInfo(Struct, frozen=True, kw_only=True):
    """The answer to `MODEL_INFO_PATH`."""

    context_tokens: int
    recommended: dict[str, Any]
    """The sampling parameters that the checkpoint recommends."""
    control_tokens: list[str]
    reasons: bool
    """Whether the server has a reasoning parser."""


class Decoding(Struct, frozen=True, kw_only=True):
    """Where an answer starts and ends."""

    delivered: list[int]
    """The tokens that a lost replica has already delivered."""
    max_tokens: int
    stop: tuple[str, ...]
