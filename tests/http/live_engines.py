"""Engines that take their input as it arrives, and a chat engine that logs each request."""

import asyncio
import json
import os
from pathlib import Path

from omnistage_runtime import (
    Audio,
    Chunk,
    DraftMeta,
    Engine,
    PauseMeta,
    RequestError,
    TokenLogprob,
    TranscriptMeta,
)
from tests.http.engines import RATE, VOICES, WORD_SECONDS, tone

SECONDS_PER_WORD = 0.5


def note(stage, event, text=""):
    with Path(os.environ["JOURNAL"]).open("a") as file:
        file.write(json.dumps([stage, event, text]) + "\n")


class Listen(
    Engine,
    tasks={"chat", "transcription"},
    params={"prompt", "language", "languages", "token_logprobs"},
    resumes=True,
    streams_input=True,
):
    """Hears the words w0, w1, … at an even pace, and then `end`, which is never stable."""

    async def generate(self, request, inputs):
        if request.live and request.params.get("prompt") == "no streams":
            raise RequestError("not live")
        said, seconds = sum(bool(chunk.text) for chunk in request.delivered), 0
        note("listen", "began", request.params.get("language"))

        def tokens(text):
            return [TokenLogprob(text, -1, list(text.encode()))] * (
                "token_logprobs" in request.params
            )

        def caption(text):
            return Chunk(
                text=text, meta=TranscriptMeta(language="fr", logprobs=tokens(text)).to_dict()
            )

        try:
            async for chunk in inputs:
                seconds += chunk.audio.seconds
                while said < int(seconds / SECONDS_PER_WORD):
                    yield caption(f" w{said}")
                    said += 1
                if pause := PauseMeta.from_chunk(chunk).pause:
                    draft = DraftMeta(pause=pause, draft=" end", draft_logprobs=tokens(" end"))
                    yield Chunk(meta=draft.to_dict())
            yield caption(" end")
        finally:
            note("listen", "ended")


class Think(Engine, params={"max_tokens"}):
    """Repeats the last turn. With the instructions `slow`, it never finishes."""

    async def generate(self, request, inputs):
        prompt = "".join([chunk.text async for chunk in inputs])
        note("think", "began", prompt)
        try:
            yield Chunk(text=f"You said: {prompt}")
            if request.messages[0]["content"] == "slow":
                await asyncio.Event().wait()
        finally:
            note("think", "ended", prompt)


class Speak(Engine, tasks={"chat", "speech"}, params={"voice"}, streams_input=True):
    """Beeps once for each word, at each `|`. The voice `echo` does not say what it speaks."""

    async def load(self):
        self.config.voices = list(VOICES)

    def generate(self, request, inputs):
        voice, text = request.params.get("voice", "low"), ""

        def speak(phrase):
            if "break" in phrase:
                raise RuntimeError("lost my voice")
            audio = Audio(tone(VOICES[voice], WORD_SECONDS * len(phrase.split())), RATE)
            return Chunk(audio=audio, meta={} if voice == "echo" else {"spoken": phrase})

        for chunk in inputs:
            *phrases, text = (text + chunk.text).split("|")
            for phrase in phrases:
                yield speak(phrase)
        if text.strip():
            yield speak(text)
