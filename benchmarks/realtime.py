"""Measures the Realtime API: the master's cost, barge-in, first audio and the delay of captions.

    python -m benchmarks.realtime [master] [first-audio] [captions] [--manifest FILE]

`master` compares early and late turns of a long conversation, then times how soon an answer stops
when the user interrupts. Its stages are test engines that take no time. This needs Linux.

`first-audio` and `captions` speak to real models at the pace of speech, in the model's own voice.
The stages' own time is from a commit of the same speech to first audio, with no turn detection. A
word's delay is from its end, by the word times of a transcript of the recording, to its caption.
"""

import argparse
import json
import re
import statistics
import sys
import time
from contextlib import contextmanager, redirect_stdout, suppress
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import openai
from websockets.sync.client import connect

from omnistage_runtime.master.http.realtime.input_audio import ONSET_MS
from tests.http.assistant import assistant, b64, from_pcm, pcm, spoken, wav
from tests.serving import ROOT, serving

EARLY, LATE, TURNS_PER_FIGURE = 10, 100, 5
"""The figure for turn 10 covers turns 6 to 10, and the one for turn 100 covers 96 to 100."""
FRAME_MS = 20
FRAME_BYTES = 48 * FRAME_MS
QUESTION = "What is the capital of France?"
STORY = (
    "The lighthouse keeper climbed the stairs every evening before the sun went down. He cleaned "
    "the great lamp, wrote the weather in his book, and watched the fishing boats come home. "
    "Nobody in the village could remember a night when the light had failed them."
)
PAUSES_MS = (200, 500, 1500)
"""The values of `silence_duration_ms` to measure. The default is 500."""
FIRST_AUDIO = "response.output_audio.delta"
CAPTION = "conversation.item.input_audio_transcription.delta"


class Conversation:
    def __init__(self, socket):
        self.socket = socket
        self.until("session.created")

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def receive(self, timeout=60):
        event = json.loads(self.socket.recv(timeout))
        assert event["type"] != "error", event
        return event

    def until(self, type):
        while (event := self.receive())["type"] != type:
            pass
        return event

    def type(self, text):
        content = [{"type": "input_text", "text": text}]
        self.send("conversation.item.create", item={"role": "user", "content": content})
        self.send("response.create")

    def speak(self, frames, last=None):
        """Sends each frame when a microphone would, and returns the events with their times.

        Stops early at an event of the type `last`.
        """
        events, began = [], time.monotonic()
        for number, frame in enumerate(frames, 1):
            with suppress(TimeoutError):
                while (left := began + number * FRAME_MS / 1000 - time.monotonic()) > 0:
                    events.append(self.receive(left) | {"at": time.monotonic() - began})
                    if events[-1]["type"] == last:
                        return events
            self.send("input_audio_buffer.append", audio=frame)
        return events

    def listen(self, **input):
        self.send("session.update", session={"audio": {"input": input}})
        self.until("session.updated")

    def turn(self, frames):
        """Sends the audio frames, or a typed question if there are none, and awaits the answer."""
        for frame in frames:
            self.send("input_audio_buffer.append", audio=frame)
        if not frames:
            self.type(QUESTION)
        assert self.until("response.done")["response"]["status"] == "completed"


@contextmanager
def open_conversation(server):
    url = f"{server.base_url.replace('http', 'ws', 1)}/realtime"
    with connect(url, max_queue=None) as socket:
        yield Conversation(socket)


def to_frames(samples, size=FRAME_BYTES):
    data = pcm(samples)
    return [b64(data[at : at + size]) for at in range(0, len(data), size)]


def turn_costs(server, frames, conversations):
    """Returns the master's median CPU seconds for an early turn and for a late turn.

    The two conversations take turns, so that noise on the machine affects both equally.
    """
    # The id of the master's CPU-time clock, as clock_getcpuclockid(3) computes it.
    clock = (~server.pid("master") << 3) | 2
    costs = {EARLY: [], LATE: []}
    for _ in range(conversations):
        with open_conversation(server) as short, open_conversation(server) as long:
            pair = {EARLY: short, LATE: long}
            for age, conversation in pair.items():
                for _ in range(age - TURNS_PER_FIGURE):
                    conversation.turn(frames)
            for age in [EARLY, LATE] * TURNS_PER_FIGURE:
                before = time.clock_gettime(clock)
                pair[age].turn(frames)
                # The master handles events in order, so the reply to this one shows that it has
                # also processed the silence after the turn.
                pair[age].send("input_audio_buffer.clear")
                pair[age].until("input_audio_buffer.cleared")
                costs[age].append(time.clock_gettime(clock) - before)
    return [statistics.median(each) for each in costs.values()]


def interrupt(server, frames):
    """Interrupts an endless answer by streaming speech in real time.

    Returns three values: the seconds from the first audio frame to `response.done`, the seconds
    from the frame that triggered speech detection to `response.done`, and the number of audio
    events that arrived after `speech_started`.
    """
    with open_conversation(server) as conversation:
        conversation.listen(turn_detection={"type": "server_vad", "prefix_padding_ms": 0})
        conversation.type("forever")
        conversation.until(FIRST_AUDIO)
        events = conversation.speak(frames)
    types = [event["type"] for event in events]
    detected = types.index("input_audio_buffer.speech_started")
    onset = (events[detected]["audio_start_ms"] + ONSET_MS) / 1000
    done = events[types.index("response.done")]["at"]
    return done, done - onset, types[detected:].count("response.output_audio.delta")


def measure_master(args):
    speech = spoken(QUESTION)
    turn = to_frames(np.concatenate([speech, np.zeros(18_000)]), 5 * FRAME_BYTES)
    with redirect_stdout(None), serving(assistant()) as server:
        costs = {
            kind: turn_costs(server, frames, args.conversations)
            for kind, frames in (("spoken", turn), ("typed", []))
        }
        timings = [interrupt(server, to_frames(speech)) for _ in range(args.interruptions)]

    print(f"| Master's CPU, ms | Turn {EARLY} | Turn {LATE} | Ratio | Target |\n{'|---' * 5}|")
    for kind, (early, late) in costs.items():
        print(f"| {kind} | {early * 1000:.2f} | {late * 1000:.2f} | {late / early:.2f} | 1.2 |")
    from_sound, from_onset, stale = zip(*timings, strict=True)
    print(f"\n| Until the answer has ended, ms | Median | Worst | Target |\n{'|---' * 4}|")
    for name, times, target in (
        (f"from the detection, {ONSET_MS} ms into the speech", from_onset, 100),
        ("from the first sound", from_sound, ""),
    ):
        median, worst = statistics.median(times) * 1000, max(times) * 1000
        print(f"| {name} | {median:.0f} | {worst:.0f} | {target} |")
    print(f"\n{sum(stale)} audio events followed speech_started, in {len(timings)} interruptions")


def synthesize(client, model, text):
    """Returns speech that ends with its last audible sample.

    It starts with silence, as a microphone's audio does. Otherwise the first word is often
    misheard, and the turns that are compared get different answers.
    """
    data = client.audio.speech.create(model=model, voice="alloy", input=text, response_format="pcm")
    samples = from_pcm(data.content)
    return np.pad(samples[: np.flatnonzero(np.abs(samples) > 0.01)[-1] + 1], (12_000, 0))


def then_silence(speech):
    return to_frames(np.concatenate([speech, np.zeros(60 * 24_000)]))


def stages_own_time(server, speech):
    with open_conversation(server) as conversation:
        conversation.listen(turn_detection=None, transcription=None)
        conversation.send("input_audio_buffer.append", audio=b64(pcm(speech)))
        conversation.listen()
        began = time.monotonic()
        conversation.send("input_audio_buffer.commit")
        conversation.send("response.create")
        conversation.until(FIRST_AUDIO)
        seconds = time.monotonic() - began
        conversation.until("response.done")
        return seconds


def first_audio(server, speech, pause_ms):
    with open_conversation(server) as conversation:
        conversation.listen(turn_detection={"type": "server_vad", "silence_duration_ms": pause_ms})
        event = conversation.speak(then_silence(speech), FIRST_AUDIO)[-1]
        assert event["type"] == FIRST_AUDIO, event
        conversation.until("response.done")
        return event["at"] - len(speech) / 24_000


def measure_first_audio(server, client, model, args):
    speech = synthesize(client, model, args.question)
    stages_own_time(server, speech)
    own, times = [], {pause: [] for pause in PAUSES_MS}
    for _ in range(args.rounds):
        own.append(stages_own_time(server, speech))
        for pause in PAUSES_MS:
            times[pause].append(first_audio(server, speech, pause))
    own_ms = statistics.median(own) * 1000
    print("\n| Pause, ms | Stages alone | First audio, median | Worst | Over the longer | Target |")
    print(f"{'|---' * 6}|")
    for pause, each in times.items():
        median, worst = statistics.median(each) * 1000, max(each) * 1000
        over = median - max(pause, own_ms)
        print(f"| {pause} | {own_ms:.0f} | {median:.0f} | {worst:.0f} | {over:.0f} | 100 |")


def plain_words(timed_texts):
    """Splits pairs of a text and a time into lower-case words, and a time for each."""
    pairs = [(w, at) for text, at in timed_texts for w in re.findall(r"\w+", text.lower())]
    return zip(*pairs, strict=True)


def measure_captions(server, client, model, args):
    speech = synthesize(client, model, STORY)
    reference = client.audio.transcriptions.create(
        model=model,
        file=("story.wav", wav(speech, 24_000)),
        response_format="verbose_json",
        timestamp_granularities=["word"],
    )
    words, ends = plain_words((word.word, word.end) for word in reference.words)
    delays = []
    for _ in range(args.rounds):
        with open_conversation(server) as conversation:
            detection = {
                "type": "server_vad",
                "silence_duration_ms": 2000,
                "create_response": False,
            }
            conversation.listen(turn_detection=detection)
            events = conversation.speak(then_silence(speech), CAPTION.replace("delta", "completed"))
        heard, times = plain_words((e["delta"], e["at"]) for e in events if e["type"] == CAPTION)
        for start, at, size in SequenceMatcher(None, words, heard).get_matching_blocks():
            delays += [times[at + n] - ends[start + n] for n in range(size)]
    median, late, worst = np.percentile(delays, [50, 95, 100])
    print(f"\n| Caption delay, s | Median | 95% | Worst | Target |\n{'|---' * 5}|")
    matched = f"{len(delays)} of {args.rounds * len(words)} words matched"
    print(f"| {matched} | {median:.2f} | {late:.2f} | {worst:.2f} | 2 |")


def main():
    with_models = {"first-audio": measure_first_audio, "captions": measure_captions}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["master", *with_models], metavar="PART")
    parser.add_argument("--conversations", type=int, default=5)
    parser.add_argument("--interruptions", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--question", default=QUESTION, help="what `first-audio` says")
    parser.add_argument("--manifest", type=Path, default=ROOT / "examples/voice-assistant.yaml")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"master", *with_models}:
        parser.error(f"{min(unknown)} is not one of master, {', '.join(with_models)}")

    if "master" in args.parts:
        measure_master(args)
    if chosen := [measure for name, measure in with_models.items() if name in args.parts]:
        output = sys.stdout
        with (
            redirect_stdout(None),
            serving(args.manifest) as server,
            openai.OpenAI(base_url=server.base_url, api_key="none") as client,
            redirect_stdout(output),
        ):
            for measure in chosen:
                measure(server, client, client.models.list().data[0].id, args)


if __name__ == "__main__":
    main()
