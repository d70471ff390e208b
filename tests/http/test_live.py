"""Input that streams into stages: captions, the answer that starts in a pause, streamed speech."""

import json
import os
import select
import signal
import socket
from contextlib import ExitStack

import numpy as np
import pytest
import websockets
from websockets.client import ClientProtocol
from websockets.protocol import State
from websockets.uri import parse_uri

from tests.http.assistant import b64, from_pcm, pcm, play, send, spoken
from tests.http.engines import WORD_SECONDS, pitch
from tests.http.live_server import reserved_bytes, serve_live_engines
from tests.http.realtime_client import MANUAL, connect_realtime
from tests.http.speech_client import speech_stream
from tests.waiting import until

CAPTION = "input_audio_transcription.delta"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serve_live_engines(tmp_path_factory.mktemp("live")) as server:
        yield server


@pytest.fixture
def live(shared):
    # The replica answers this only after it has cancelled what an earlier test left open.
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    assert send(shared, "/v1/chat/completions", body)[0] == 200
    shared.journal.clear()
    yield shared
    until(lambda: reserved_bytes(shared) == 0)


@pytest.fixture
def realtime(live):
    with connect_realtime(live.base_url) as realtime:
        yield realtime


@pytest.fixture(scope="module")
def speech():
    """Nearly two seconds with no pause."""
    return spoken("We were all alone in a narrow lane all morning")[:45_600]


def say(realtime, samples=(), silence=0.0):
    """Sends one event, so that the server sees no state in between."""
    audio = np.concatenate([samples, np.zeros(int(silence * 24_000))])
    realtime.send("input_audio_buffer.append", audio=b64(pcm(audio)))


def wait_in_pause(realtime, condition):
    return until(lambda: say(realtime) or condition())


def catch_up(realtime):
    """Reads all the events that the server has sent so far, and returns their types."""
    realtime.send("conversation.item.retrieve", item_id="none")
    realtime.until("error")
    return [event.type for event in realtime.events]


def captions(realtime, item_id):
    deltas = (e for e in realtime.events if e.type.endswith(CAPTION) and e.item_id == item_id)
    return "".join(event.delta for event in deltas)


# Captions


@pytest.mark.parametrize("kind", ["realtime", "transcription"])
@pytest.mark.parametrize("manual", [False, True], ids=["server_vad", "manual"])
def test_captions_come_during_speech_and_add_up_to_the_transcript(realtime, speech, kind, manual):
    realtime.configure(type=kind, **({"audio": MANUAL} if manual else {}))
    say(realtime, speech)
    item_id = realtime.until(CAPTION).item_id
    assert "input_audio_buffer.committed" not in catch_up(realtime)
    say(realtime, speech, silence=0.8)
    if manual:
        realtime.send("input_audio_buffer.commit")
    assert realtime.until("committed").item_id == item_id
    transcript = realtime.until("transcription.completed").transcript
    assert transcript == captions(realtime, item_id)
    assert transcript.startswith("w0 w1 w2 w3 w4 w5 w6 w7")
    assert transcript.endswith(" end")


def test_a_long_pause_within_a_turn_completes_its_captions_and_its_request(live, realtime, speech):
    detection = {"type": "server_vad", "silence_duration_ms": 3000}
    realtime.configure(audio={"input": {"turn_detection": detection}})
    say(realtime, speech, silence=1)
    while realtime.until(CAPTION).delta != " end":
        pass
    until(lambda: live.journal.texts("listen", "ended"))
    say(realtime, speech, silence=0.2)
    wait_in_pause(realtime, lambda: " end w0" in "".join(live.journal.texts("think", "began")))
    say(realtime, silence=3)
    done = realtime.until("transcription.completed")
    assert done.transcript == captions(realtime, done.item_id)
    assert done.transcript == "w0 w1 w2 w3 w4 end w0 w1 w2 w3 end"


@pytest.mark.parametrize(("level", "words"), [(0.1, 8), (0, 4)], ids=["sound", "silence"])
def test_a_commit_keeps_the_sound_that_vad_took_for_a_pause(realtime, speech, level, words):
    realtime.configure(audio=MANUAL)
    say(realtime, speech, silence=0.3)
    realtime.until(CAPTION)
    say(realtime, level * np.sin(np.arange(24_000) / 4), silence=1)
    realtime.send("input_audio_buffer.commit")
    transcript = realtime.until("transcription.completed").transcript
    assert transcript.count("w") == words


def test_more_speakers_than_slots_all_get_captions(live, speech):
    with ExitStack() as stack:
        callers = [stack.enter_context(connect_realtime(live.base_url)) for _ in range(3)]
        for caller in callers:
            say(caller, speech)

        def all_have_captions():
            for caller in callers:
                say(caller)
            return all(any(CAPTION in type for type in catch_up(each)) for each in callers)

        until(all_have_captions)
        assert live.journal.texts("listen", "ended") == []


@pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "uploaded"])
def test_captions_and_their_transcript_have_logprobs_if_asked(realtime, speech, streamed):
    realtime.configure(include=["item.input_audio_transcription.logprobs"])
    if streamed:
        say(realtime, speech, silence=0.25)
        realtime.until(CAPTION)
    say(realtime, speech, silence=0.8)
    done = realtime.until("transcription.completed")
    assert done.transcript.endswith(" end")
    assert [each.token.strip() for each in done.logprobs] == done.transcript.split()
    deltas = [event for event in realtime.events if event.type.endswith(CAPTION)]
    assert [each for delta in deltas for each in delta.logprobs] == done.logprobs


@pytest.mark.parametrize(("language", "detected"), [("auto", ["fr"]), ("fr", [])])
def test_auto_reaches_a_recogniser_that_knows_it(live, realtime, speech, language, detected):
    realtime.configure(audio={"input": {"transcription": {"language": language}}})
    say(realtime, speech, silence=0.8)
    done = realtime.until("transcription.completed")
    assert live.journal.texts("listen", "began") == [language]
    assert ([each.code for each in done.languages or ()], done.logprobs) == (detected, None)


def test_clearing_the_buffer_ends_its_captions(live, realtime, speech):
    say(realtime, speech)
    cleared = realtime.until(CAPTION).item_id
    realtime.send("input_audio_buffer.clear")
    until(lambda: live.journal.texts("listen", "ended"))
    say(realtime, speech, silence=0.8)
    done = realtime.until("transcription.completed")
    assert done.item_id != cleared
    assert done.transcript == captions(realtime, done.item_id)


def test_a_turn_whose_stream_fails_before_any_caption_is_transcribed_whole(realtime, speech):
    realtime.configure(audio={"input": {"transcription": {"prompt": "no streams"}}})
    say(realtime, speech)
    until(lambda: "input_audio_buffer.speech_started" in catch_up(realtime))
    say(realtime, silence=0.8)
    assert realtime.until("transcription.completed").transcript.startswith("w0 w1 w2 w3")


# The early answer


def test_the_answer_starts_in_the_pause_and_is_sent_when_the_turn_ends(live, realtime, speech):
    say(realtime, speech, silence=0.25)
    (prompt,) = wait_in_pause(realtime, lambda: live.journal.texts("think", "ended"))
    assert not any(type.startswith("response.") for type in catch_up(realtime))
    say(realtime, silence=0.5)
    item_id = realtime.until("committed").item_id
    response = realtime.until("response.done").response
    assert response.output[0].content[0].transcript == f"You said: {prompt}"
    assert captions(realtime, item_id) == prompt
    assert live.journal.texts("think", "began") == [prompt]
    added = [e for e in realtime.events if e.type == "conversation.item.added"]
    assert [e.previous_item_id for e in added] == [None, item_id]


def test_the_early_answer_is_dropped_without_a_trace_if_speech_resumes(live, realtime, speech):
    realtime.configure(instructions="slow")
    say(realtime, speech, silence=0.25)
    (dropped,) = wait_in_pause(realtime, lambda: live.journal.texts("think", "began"))
    say(realtime, speech)
    until(lambda: dropped in live.journal.texts("think", "ended"))
    assert not any(
        type.startswith(("response.", "conversation.item.a")) for type in catch_up(realtime)
    )
    say(realtime, silence=0.8)
    answer = realtime.until("output_audio_transcript.delta").delta
    assert answer.count("end") == 1
    assert "w7" in answer
    assert catch_up(realtime).count("response.created") == 1


def test_an_early_answer_is_not_used_after_the_conversation_changed(live, realtime, speech):
    say(realtime, speech, silence=0.25)
    wait_in_pause(realtime, lambda: live.journal.texts("think", "ended"))
    realtime.type("Also this.")
    say(realtime, silence=0.5)
    answer = realtime.until("response.done").response.output[0].content[0].transcript
    assert answer.startswith("You said: Also this.\nw0")


def test_a_recogniser_that_does_not_stream_is_asked_early_and_only_once(server, speech):
    def transcribed():
        with connect_realtime(server.base_url) as other:
            other.configure(audio={"input": MANUAL["input"] | {"transcription": counted}})
            say(other, speech)
            other.send("input_audio_buffer.commit")
            return int(other.until("transcription.completed").transcript.rpartition("=")[2])

    counted = {"prompt": "calls"}
    with connect_realtime(server.base_url) as realtime:
        realtime.configure(audio={"input": {"transcription": counted}})
        counts = [transcribed()]
        say(realtime, speech, silence=0.25)
        wait_in_pause(realtime, lambda: counts.append(transcribed()) or 2 in np.diff(counts))
        assert not any("transcription" in type for type in catch_up(realtime))
        say(realtime, silence=0.5)
        stopped = realtime.until("speech_stopped")
        transcript = realtime.until("transcription.completed").transcript
        length, _, number = transcript.partition("for ")[2].partition(" s calls=")
        assert float(length) == pytest.approx(stopped.audio_end_ms / 1000, abs=0.051)
        assert int(number) < counts[-1]
        realtime.until("response.done")


# Streamed speech


def words_in(samples, rate=24_000):
    return round(len(samples) / rate / WORD_SECONDS, 1)


def test_speech_starts_before_the_text_ends_and_the_socket_serves_again(live):
    with speech_stream(live, speaker="high") as client:
        client.text("One t", "wo| Thr")
        start, data = client.sentence()
        place = {"utterance_index": 0, "sentence_index": 0}
        assert start == {"type": "audio.start", "sentence_text": "One two", "format": "wav"} | place
        assert (pitch(*play(data, "wav")), words_in(*play(data, "wav"))) == (880, 2)
        client.text("ee")
        client.send("input.done")
        client.send("session.config", response_format="pcm", stream_audio=True)
        client.text("Four five six")
        client.send("input.done")
        client.send("session.close")
        assert client.sentence()[0]["sentence_text"] == "Three"
        done = {"type": "session.done", "utterance_index": 0, "total_sentences": 2}
        assert client.event() == done
        start, data = client.sentence()
        assert (start["utterance_index"], start["sample_rate"]) == (1, 24_000)
        assert (pitch(from_pcm(data), 24_000), words_in(from_pcm(data))) == (220, 3)
        assert client.event() == done | {"utterance_index": 1, "total_sentences": 1}
        with pytest.raises(websockets.ConnectionClosedOK):
            client.event()


def test_a_client_that_is_slow_with_its_text_holds_no_slot(live):
    with speech_stream(live) as slow, speech_stream(live) as other:
        slow.text("One| t")
        slow.sentence()
        other.text("Three|")
        assert other.sentence()[0]["sentence_text"] == "Three"
        body = json.dumps({"input": "Four", "response_format": "pcm"})
        assert send(live, "/v1/audio/speech", body)[0] == 200
        slow.text("wo|")
        assert slow.sentence()[0]["sentence_text"] == "two"


def test_the_connection_stays_open_until_the_client_has_read_the_close_frame(live):
    """Otherwise a late pong resets it, and a client that plays as it reads loses the last audio."""
    uri = parse_uri(f"{live.base_url.replace('http', 'ws', 1)}/audio/speech/stream")
    client = ClientProtocol(uri)
    client.send_request(client.connect())
    with socket.create_connection((uri.host, uri.port), timeout=60) as connection:

        def exchange_until(condition):
            connection.sendall(b"".join(client.data_to_send()))
            while not condition():
                data = connection.recv(2**16)
                assert data
                client.receive_data(data)

        exchange_until(lambda: client.state is State.OPEN)
        for type in ("session.config", "input.text", "session.close"):
            text = {"text": "One two"} if type == "input.text" else {}
            client.send_text(json.dumps({"type": type} | text).encode())
        exchange_until(lambda: client.close_rcvd)
        assert reserved_bytes(live) > 0
        assert not select.select([connection], [], [], 0)[0]
        connection.sendall(b"".join(client.data_to_send()))
        assert connection.recv(1) == b""


def test_audio_that_does_not_give_its_text_streams_as_one_sentence(live):
    with speech_stream(live, voice="echo", response_format="pcm", stream_audio=True) as client:
        client.text("One| two| three")
        client.send("input.done")
        assert words_in(from_pcm(client.sentence()[1])) == 3
        assert client.event()["total_sentences"] == 1


@pytest.mark.parametrize(
    ("granularity", "sentences"),
    [
        (None, ["Well, Dr. No is here.", "Bye"]),
        ("clause", ["Well,", "Dr. No is here.", "Bye"]),
        ("none", ["Well, Dr. No is here. Bye"]),
    ],
)
def test_a_stage_that_does_not_stream_gets_whole_sentences(server, granularity, sentences):
    with speech_stream(server, split_granularity=granularity, instructions="Softly") as client:
        client.text("Well, D", "r. No is he", "re. Bye")
        for text in sentences:
            if text == sentences[-1]:
                client.send("input.done")
            start, data = client.sentence()
            assert (start["sentence_text"], words_in(*play(data, "wav"))) == (
                text,
                len(text.split()),
            )
        assert client.event()["total_sentences"] == len(sentences)


def test_a_failed_utterance_is_reported_and_the_next_is_spoken(live):
    with speech_stream(live) as client:
        client.text("break|")
        start, error, done = client.event(), client.event(), client.event()
        assert (start["type"], error["error"]["stage"], done["error"]) == (
            "audio.start",
            "speak",
            True,
        )
        client.text("unspoken|")
        client.send("session.config")
        assert "input.done first" in client.event()["message"]
        client.send("input.done")
        assert client.event()["type"] == "session.done"
        client.send("input.text", text=3)
        assert "text" in client.event()["message"]
        client.text("Again|")
        assert client.sentence()[0]["sentence_text"] == "Again"


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"voice": "x"}, "no voice 'x'"),
        ({"stream_audio": True}, "needs the response_format pcm"),
        ({"word_timestamps": True}, "word_timestamps is not supported"),
        ({"ref_text": "Hello"}, "ref_text is not supported"),
    ],
)
def test_a_bad_first_config_is_refused_at_once(live, config, complaint):
    with speech_stream(live, **config) as client:
        assert complaint in client.event()["message"]
        with pytest.raises(websockets.ConnectionClosedError, match="1008"):
            client.event()


def test_live_input_outlives_its_replica(live, realtime, speech):
    with speech_stream(live) as client:
        client.text("One| tw")
        client.sentence()
        say(realtime, speech)
        realtime.until(CAPTION)
        os.kill(live.pid("listen"), signal.SIGKILL)
        client.text("o| three")
        client.send("input.done")
        say(realtime, speech, silence=0.8)
        assert [client.sentence()[0]["sentence_text"] for _ in range(2)] == ["two", "three"]
    done = realtime.until("transcription.completed")
    assert captions(realtime, done.item_id) == done.transcript
    *words, last = done.transcript.split()
    assert (words, last) == ([f"w{n}" for n in range(max(8, len(words)))], "end")
