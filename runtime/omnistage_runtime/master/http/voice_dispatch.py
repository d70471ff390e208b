"""Starts a request whose `voice` may be a stored one, which stages take as a clip and its words."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace

from omnistage_runtime.master.errors import ClientError, ServerError
from omnistage_runtime.master.http.voice_library import (
    LoadedVoice,
    RunBulk,
    VoiceLibrary,
    is_voice_id,
    no_voice_error,
)
from omnistage_runtime.master.scheduling.request import InferenceRequest
from omnistage_runtime.master.scheduling.stream import ResponseStream

Launch = Callable[[InferenceRequest], AbstractAsyncContextManager[ResponseStream]]


@asynccontextmanager
async def launch_in_voice(
    library: VoiceLibrary,
    request: InferenceRequest,
    built_in: Callable[[], Sequence[str]],
    run_bulk: RunBulk,
    launch: Launch,
) -> AsyncIterator[ResponseStream]:
    """`built_in` gives the model's own voices, which are unknown until a replica has reported.

    A request in a cached voice starts at once, and the store is asked for the voice's version while
    the stages work. So that round trip seldom adds to the time to first audio. If the voice has
    changed, the request is cancelled before any of its output is read.
    """
    tenant, name = request.tenant, request.params["voice"]
    voice = None
    if isinstance(name, str) and name not in built_in():
        voice = library.cached(tenant, name) if built_in() else None
        if voice and not voice.header.is_embedding:
            with library.using(tenant, voice):
                async with launch(_in_voice(request, voice)) as stream:
                    if await library.is_current(tenant, name, voice):
                        yield stream
                        return
        try:
            voice = await library.load(tenant, name, run_bulk)
        except ServerError:
            if built_in() or is_voice_id(name):
                raise
            # The name may be the model's own, which needs no store. A launch waits for a replica.
            async with launch(request) as stream:
                if name.casefold() not in map(str.casefold, built_in()):
                    raise
                yield stream
                return
        if voice is None and (built_in() or is_voice_id(name)):
            raise no_voice_error(name, built_in())
    with library.using(tenant, voice) if voice else nullcontext():
        async with launch(_in_voice(request, voice) if voice else request) as stream:
            yield stream


def _in_voice(request: InferenceRequest, voice: LoadedVoice) -> InferenceRequest:
    """The request's own `ref_text` takes the place of the stored one."""
    if isinstance(voice.content, bytes):
        message = f"only vLLM-Omni can use the embedding of {voice.header.name!r}: upload a clip"
        raise ClientError(400, message, code="invalid_value", param="voice")
    params = {name: value for name, value in request.params.items() if name != "voice"}
    params, hints = params | {"ref_audio": voice.content}, request.hints
    if voice.header.ref_text:
        params.setdefault("ref_text", voice.header.ref_text)
        hints |= {"ref_text"}  # some engines need no words
    return replace(request, params=params, hints=hints)
