"""The page's conversation: the key, talking, speech's controls, unfinished answers and layout."""

import io
import re
import wave

import pytest
from playwright.async_api import expect

from tests.clients.browser import hold_to_talk
from tests.clients.page.controls import (
    COUNT_PLAYED_SECONDS,
    HOLD_MICROPHONE,
    LONG_SPEECH,
    MARKUP,
    answer,
    button,
    history,
    saved,
    submit,
)
from tests.http.assistant import KEY, from_pcm
from tests.http.engines import VOICES, pitch

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_visitor_gives_a_key_talks_and_hears_the_answer(tab, proxy):
    await tab.add_init_script(COUNT_PLAYED_SECONDS)
    await tab.goto(proxy.url)
    await submit(tab, "wrong", "API key")
    await expect(tab.get_by_text("That key was not accepted.")).to_be_visible()
    await submit(tab, KEY, "API key")
    modes = ["Chat", "Read aloud", "Transcribe", "Draw", "Video"]
    await expect(tab.locator("nav button")).to_have_text(modes)

    await hold_to_talk(tab, 1)
    await expect(answer(tab)).to_have_text(re.compile(r"You said: [1-9]\d+ Hz.*1.40 s of audioRe"))
    await expect(tab.locator(".user")).to_contain_text("Hz for")
    assert await tab.evaluate("played") == pytest.approx(1.4, abs=0.05)
    stages = tab.locator("#stages li")
    await expect(stages).to_have_text([re.compile(r"\d m?s$")] * 3 + [re.compile("not used")])

    await submit(tab, MARKUP)
    await expect(answer(tab)).to_contain_text(f"You said: {MARKUP}")
    await expect(stages.first).to_contain_text("not used")
    await expect(tab.locator("dt")).to_have_text(["First text", "First audio", "Finished"])
    assert await tab.locator(".body *").count() == 0

    assert [role for role, _ in await history(tab)] == ["user", "assistant"] * 2
    await button(tab, "New conversation").click()
    await expect(tab.locator(".turn")).to_have_count(0)
    await expect(tab.locator(".track i")).to_have_count(0)
    assert await history(tab) == []


async def test_a_prefix_without_its_last_slash_leads_to_the_page(context, proxy):
    async with await context.new_page() as tab:
        await tab.goto(proxy.url.rstrip("/"), wait_until="commit")
        await expect(tab.get_by_label("API key")).to_be_visible()
        assert tab.url == proxy.url


async def test_speech_can_be_stopped_replayed_and_saved(page):
    await button(page, "Read aloud").click()
    await page.get_by_label("Voice").select_option("high")
    await submit(page, "one two")
    name, content = await saved(page)
    with wave.open(io.BytesIO(content)) as file:
        samples, rate = from_pcm(file.readframes(file.getnframes())), file.getframerate()
    assert (name, pitch(samples, rate)) == ("speech.wav", VOICES["high"])
    assert len(samples) / rate == pytest.approx(0.4, abs=0.01)
    await expect(button(page, "Stop")).to_be_hidden()
    await expect(answer(page).locator(".mark")).to_be_empty()

    await button(page, "Chat").click()
    await submit(page, LONG_SPEECH)
    await expect(answer(page).get_by_role("link", name="Save")).to_be_visible()
    await button(page, "Stop").click()  # all of the answer has arrived, but it is still playing
    await expect(answer(page).locator(".mark")).to_have_text("Stopped")
    await expect(button(page, "Stop")).to_be_hidden()
    await expect(page.get_by_label("Your message")).to_be_focused()

    await button(page, "Replay").last.click()
    await page.wait_for_function("() => replayed.currentTime > 0 && replayed.duration > 50")
    await expect(button(page, "Stop")).to_be_visible()
    await page.keyboard.press("Escape")
    assert await page.evaluate("replayed.paused")


async def test_an_unfinished_answer_is_marked_and_shows_no_old_timeline(page):
    mark, bars = answer(page).locator(".mark"), page.locator(".track i")
    await page.get_by_label("Answer aloud").uncheck()
    for prompt, expected in (("forever", "Stopped"), ("break", "Cut off by an error")):
        await submit(page, "ramble")
        await expect(mark).to_have_text("Cut off at the length limit")
        await expect(bars).not_to_have_count(0)
        await submit(page, prompt)
        if prompt == "forever":
            await expect(answer(page)).to_contain_text("word0")
            await button(page, "Stop").click()
        await expect(mark).to_have_text(expected)
        await expect(bars).to_have_count(0)
        await expect(page.locator("dt")).to_have_count(0)
    await expect(page.get_by_role("alert")).to_contain_text("stage think")
    asked = [text for role, text in await history(page) if role == "user"]
    assert asked == ["ramble", "forever", "ramble"]


async def test_scrolling_up_stays_while_an_answer_grows(page):
    async def grows():
        height = await page.evaluate("log.scrollHeight")
        await page.wait_for_function(f"() => log.scrollHeight > {height + 150}")

    await page.get_by_label("Answer aloud").uncheck()
    await submit(page, "lines")
    await page.wait_for_function("() => log.scrollTop > 200")
    await page.locator("#log").hover()
    await page.mouse.wheel(0, -10_000)
    await expect(button(page, "Latest")).to_be_visible()
    top = await page.evaluate("log.scrollTop")
    await grows()
    assert await page.evaluate("log.scrollTop") <= top
    await button(page, "Latest").click()
    await grows()
    await page.wait_for_function("() => log.scrollHeight - log.scrollTop < log.clientHeight + 50")
    await expect(button(page, "Latest")).to_be_hidden()


async def test_small_screens_leave_room_for_the_conversation(page):
    await submit(page, "fog" * 100)
    await expect(page.locator("dt")).to_have_count(3)
    for width, height in ((667, 375), (390, 420), (320, 568), (390, 844)):
        await page.set_viewport_size({"width": width, "height": height})
        await expect(page.locator("aside")).to_be_visible(visible=height > 800)
        for mode in ("Transcribe", "Chat"):
            await button(page, mode).click()
            assert await page.evaluate("log.clientHeight") >= 0.4 * height
            size = "(({scrollWidth: w, scrollHeight: h}) => [w, h])(document.documentElement)"
            assert await page.evaluate(size) == [width, height]
    await button(page, "Stages").click()
    await expect(page.locator("aside")).to_be_hidden()


async def test_a_short_tap_gives_a_hint_and_a_keyboard_can_hold_the_button(page):
    hint = page.get_by_text("Hold the button down while you speak")
    await page.evaluate(HOLD_MICROPHONE)
    await button(page, "Hold to talk").click()
    await page.evaluate("allowMicrophone()")
    await expect(hint).to_be_visible()
    await expect(page.locator(".turn")).to_have_count(0)

    await page.keyboard.down("Space")
    await expect(button(page, "Listening…")).to_be_visible()
    await expect(hint).to_be_hidden()
    await page.wait_for_timeout(500)
    await page.keyboard.up("Space")
    await expect(answer(page)).to_contain_text("You said:")
    assert await page.evaluate("stream.active") is False
