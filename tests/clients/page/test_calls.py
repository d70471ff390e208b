"""The page's hands-free calls and live captions, over Realtime."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from tests.clients.page.controls import (
    BASE64_KEY,
    HOLD_MICROPHONE,
    LONG_SPEECH,
    MARKUP,
    answer,
    button,
    history,
    submit,
)
from tests.clients.page.prefix_proxy import PREFIX
from tests.http.assistant import KEY

pytestmark = pytest.mark.asyncio(loop_scope="session")

CAPTION = r"\d+ Hz for \d\.\d s"


async def test_a_call_has_captions_can_be_interrupted_and_shares_the_history(page):
    await submit(page, "before")
    await expect(answer(page)).to_contain_text("Replay")
    await page.evaluate(HOLD_MICROPHONE)
    await button(page, "Call").click()
    await submit(page, LONG_SPEECH)
    interrupted = page.locator(".assistant").nth(1)
    await expect(interrupted).to_contain_text("Replay")
    await expect(page.locator("#call-state")).to_have_text("Speaking")

    await page.wait_for_timeout(1000)  # so that its first words have been heard
    await page.evaluate("allowMicrophone()")
    await expect(interrupted.locator(".mark")).to_have_text("Interrupted")
    await expect(page.locator(".user").last).to_have_text(re.compile(f"{CAPTION}spoken"))
    await expect(answer(page)).to_have_text(re.compile(f"You said: +{CAPTION}.*Replay"))
    await expect(page.locator("#call-state")).to_have_text("Listening")
    await button(page, "Mute").click()
    assert await page.evaluate("stream.getTracks()[0].enabled") is False

    during = await history(page)
    assert during[:2] == [("user", "before"), ("assistant", "You said: before")]
    assert during[3][1].startswith("You")
    assert "w299" not in during[3][1], "the model is told only what was heard"
    await button(page, "End call").click()
    assert await page.evaluate("stream.active") is False
    assert (await history(page))[:4] == during[:4]
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_lost_call_says_so_and_can_be_made_again(page, proxy):
    # This key cannot be a WebSocket subprotocol, so the page must exchange it for a client secret.
    await page.evaluate(f"sessionStorage.setItem('omnistage-key:{PREFIX}/', '{BASE64_KEY}')")
    await page.evaluate(HOLD_MICROPHONE)
    await page.get_by_label("Answer aloud").uncheck()
    await button(page, "Call").click()
    await submit(page, "first")
    await expect(answer(page)).to_have_text("You said: first")
    await submit(page, "forever")
    await expect(answer(page)).to_contain_text("word0")
    proxy.stop()
    await expect(page.get_by_role("alert")).to_contain_text("The call was cut off")
    await expect(answer(page).locator(".mark")).to_have_text("Cut off by an error")
    await proxy.start()
    await button(page, "Call again").click()
    await expect(button(page, "End call")).to_be_visible()
    assert ("assistant", "You said: first") in await history(page)


async def test_captions_are_shown_while_the_user_is_still_speaking(tab, proxy):
    """The test plays the server, so that it can hold a turn open."""
    sockets = asyncio.Queue()
    await tab.route_web_socket(re.compile("intent=transcription"), sockets.put_nowait)
    await tab.goto(proxy.url)
    await submit(tab, KEY, "API key")
    await button(tab, "Transcribe").click()
    await button(tab, "Live captions").click()
    socket, caption = await sockets.get(), tab.locator(".user .body")

    def send(type, **fields):
        socket.send(json.dumps({"type": type, "item_id": "item_1", **fields}))

    send("input_audio_buffer.speech_started")
    for delta, shown in (("Good", "Good"), (f" {MARKUP}", f"Good {MARKUP}")):
        send("conversation.item.input_audio_transcription.delta", delta=delta)
        await expect(caption).to_have_text(shown)
    send("conversation.item.input_audio_transcription.completed", transcript="Good day.")
    await expect(caption).to_have_text("Good day.")
    send("input_audio_buffer.speech_started", item_id="cough")
    await expect(caption).to_have_count(2)
    send("conversation.item.input_audio_transcription.completed", item_id="cough", transcript="")
    await expect(caption).to_have_count(1)
