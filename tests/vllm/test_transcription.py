"""How a recording is cut up for vLLM's transcription route, on a stand-in for the model."""

import numpy as np
import pytest

from omnistage_runtime import Audio, Chunk, Request, TranscriptMeta
from omnistage_runtime.engines.vllm_chat.transcription import RATE, VllmTranscriber

STARTS = range(1, 70, 4)
"""Each word is a tone that lasts a second. Its level, in hundredths, is the second it starts at."""


class Transcriber(VllmTranscriber):
    """Like Whisper on vLLM, it leaves the last of several segments out of a timed result."""

    async def _post(self, route, samples, fields):
        edges = np.flatnonzero(np.diff(samples != 0, prepend=False, append=False)).reshape(-1, 2)
        segments = [
            {"start": start / RATE, "end": end / RATE, "text": f" {100 * samples[start]:.0f}"}
            for start, end in edges.tolist()
        ]
        if "response_format" in fields:
            return {"segments": segments[:-1]}
        return {"text": "".join(segment["text"] for segment in segments)}


async def transcribe(timestamps, delivered=()):
    async def inputs():
        samples = np.zeros(72 * RATE, np.float32)
        for start in STARTS:
            samples[start * RATE : (start + 1) * RATE] = np.tile([1, -1], RATE // 2) * start / 100
        yield Chunk(audio=Audio(samples, RATE))

    params = {"timestamps": timestamps}
    request = Request(id="any", task="transcription", params=params, delivered=delivered)
    return [chunk async for chunk in Transcriber(None).run(request, inputs())]


@pytest.mark.parametrize("timestamps", [False, True])
async def test_every_word_comes_once_even_after_a_lost_replica(timestamps):
    whole = await transcribe(timestamps)
    assert "".join(chunk.text for chunk in whole) == " ".join(map(str, STARTS))
    for segment in (each for c in whole for each in TranscriptMeta.from_chunk(c).segments):
        assert all(segment.start <= int(word) < segment.end for word in segment.text.split())
    assert len(whole) == 3
    for count in (1, 2, 3):
        rest = await transcribe(timestamps, whole[:count])
        assert [(c.text, c.meta) for c in rest] == [(c.text, c.meta) for c in whole[count:]]
