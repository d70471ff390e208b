"""What the engines that answer with a language model have in common."""

from pydantic import Field

from omnistage_api.traits import Options

SAMPLING_PARAMS = frozenset({
    "frequency_penalty", "logit_bias", "max_tokens", "min_p", "presence_penalty",
    "repetition_penalty", "stop", "temperature", "top_k", "top_p",
})  # fmt: skip


class AnswerOptions(Options):
    system_prompt: str | None = None
    """Opens every conversation that has no system message of its own."""
    max_tokens: int = Field(1024, ge=1)
    """The longest answer to a request that sets no limit."""
    temperature: float | None = Field(None, ge=0, le=2)
    """For requests that set none. Left out: what the checkpoint recommends, or else 0."""
    top_p: float | None = Field(None, ge=0, le=1)
    """For requests that set none. Left out: what the checkpoint recommends, or else 1."""
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    """For requests that set none. Left out: what the checkpoint recommends, or else 1.1."""
    context_tokens: int | None = Field(None, ge=2)
    """The limit on a prompt and its answer together. Left out: the model's own."""
