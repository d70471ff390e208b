"""The page's modes for recordings, pictures and videos."""

import asyncio
import io
import re

import av
import numpy as np
import pytest
from PIL import Image
from playwright.async_api import expect

from tests.clients.page.controls import (
    MARKUP,
    answer,
    button,
    choose_file,
    saved,
    submit,
)
from tests.http.assistant import wav
from tests.http.engines import tone
from tests.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

DRAW_TIMELINE = """async (span) => {
    const milestones = new Map([["First audio", 1], ["First text", 2]]);
    (await import("./static/timeline.js")).showTimeline({ timeline: [span], milestones });
    return [...document.querySelectorAll(".track i")].map((bar) => {
        const tenths = (x) => Math.round((10 * x) / bar.parentNode.offsetWidth);
        return [bar.className, tenths(bar.offsetLeft), tenths(bar.offsetLeft + bar.offsetWidth)];
    });
}"""


async def test_the_timeline_covers_every_piece_of_a_long_recording(page):
    await button(page, "Transcribe").click()
    await choose_file(page, "short.wav", wav(tone(300, 1, 8000), 8000))
    await expect(answer(page)).to_have_text("300 Hz for 1.0 s")
    samples = np.concatenate([tone(500, 3, 8000), tone(300, 200, 8000)])
    await choose_file(page, "long.wav", wav(samples, 8000))
    await expect(answer(page)).to_have_text(re.compile("500 Hz for .* 300 Hz for"))
    # The stage is slow only over the first piece.
    at_least_half_a_second = re.compile(r"worked ([5-9]\d\d ms|[\d.]+ s)")
    await expect(page.locator("#stages li").first).to_have_text(at_least_half_a_second)

    span = {"stage": "think", "queued": 1, "start": 2, "end": 10, "worked": 5, "pauses": [[3, 6]]}
    bars = await page.evaluate(DRAW_TIMELINE, span)
    assert bars == [["queued", 1, 2], ["waiting", 2, 10], ["working", 2, 3], ["working", 6, 10]]
    await expect(page.locator("#stages li").nth(1)).to_contain_text("worked 5.00 s")
    await expect(page.locator("dt")).to_have_text(["First text", "First audio"])


async def test_a_failed_edit_keeps_its_picture_and_the_result_can_be_saved(page, files):
    Image.new("RGB", (32, 16), "red").save(picture := io.BytesIO(), "PNG")
    await button(page, "Draw").click()
    for retry in ("Try again", "Send"):
        (files / "broken").touch()
        await choose_file(page, f"{MARKUP}.png", picture.getvalue())
        await submit(page, "brighter")
        await expect(page.get_by_role("alert")).to_contain_text("stage paint")
        await expect(button(page, f"Remove {MARKUP}.png")).to_be_visible()
        await button(page, retry).click()
        await expect(page.locator("#log > * > :last-child img")).to_have_attribute(
            "alt", "brighter"
        )
        name, content = await saved(page)
        assert (name, Image.open(io.BytesIO(content)).size) == ("picture.png", (32, 16))
        await expect(page.get_by_label("Your message")).to_be_empty()
        await expect(button(page, "Add a picture")).to_be_visible()


async def test_stop_cancels_a_video_and_a_finished_one_can_be_saved(page, files):
    filming = files / "filming"
    await button(page, "Video").click()
    # The master holds the request that creates a job until the stage reports progress.
    for prompt, control in (("forever halfway", "Stop"), ("forever", "New conversation")):
        await submit(page, prompt)
        await asyncio.to_thread(until, filming.exists)
        if "halfway" in prompt:
            await expect(answer(page)).to_have_text(re.compile(r"\d+% done"))
        await button(page, control).click()
        await asyncio.to_thread(until, lambda: not filming.exists())
    await submit(page, "a fog")
    name, content = await saved(page)
    assert (name, content[4:8]) == ("video.mp4", b"ftyp")


async def test_a_picture_is_a_videos_first_frame(page):
    Image.new("RGB", (32, 16), "red").save(picture := io.BytesIO(), "PNG")
    await button(page, "Video").click()
    await choose_file(page, "first.png", picture.getvalue())
    await submit(page, "it moves")
    _, content = await saved(page)
    with av.open(io.BytesIO(content)) as video:
        assert next(video.decode(video=0)).to_image().size == (32, 16)


async def test_a_model_that_only_edits_is_offered_for_drawing(page):
    async def only_edits(route):
        listed = await (await route.fetch()).json()
        listed["data"][0]["abilities"] = ["image-edit"]
        await route.fulfill(json=listed)

    await page.route("**/v1/models", only_edits)
    await page.reload()
    await expect(page.get_by_label("Your message")).to_have_attribute(
        "placeholder", "Describe a picture."
    )
    await expect(button(page, "Add a picture")).to_be_visible()
