"""Decides which fields a speech recogniser is sent, for the transcription routes and Realtime."""

from typing import Any

from msgspec import Struct

from omnistage_api.graph import Route
from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http.fields import non_default_fields, unsupported
from omnistage_runtime.master.scheduling.route_plan import honours
from omnistage_runtime.media.language_codes import means_detect

RECOGNIZER_HINTS = ("keywords", "language", "languages", "prompt", "temperature")
"""A stage that does not support one of these still transcribes the audio."""


def supports(route: Route | None, name: str) -> bool:
    """Without a route this is true, because the request then fails with a better error."""
    return route is None or any(honours(stage, name) for stage in route.stages)


def recognizer_params(route: Route | None, fields: Struct, *, logprobs: bool) -> dict[str, Any]:
    """Returns the hints that the client set in `fields`, and the request for `logprobs`."""
    names = (name for name in RECOGNIZER_HINTS if name in fields.__struct_fields__)
    params = non_default_fields(fields, *names)
    # An engine that takes `languages` knows "auto", which overrides its default language.
    knows_auto = route and any("languages" in (stage.params or ()) for stage in route.stages)
    if means_detect(params.get("language", "")) and not knows_auto:
        params.pop("language", None)
    return params | {"token_logprobs": True} if logprobs else params


def no_logprobs_error() -> ApiError:
    return unsupported("include", "including logprobs with this model")
