"""Operates the page as a user would, with scripts that observe its sound and its microphone."""

import json

from playwright.async_api import expect

BASE64_KEY = "c2VjcmV0/+Ag=="
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
LONG_SPEECH = " ".join(f"w{n}" for n in range(300))
"""It takes a minute to play, so it is still playing whenever a test interrupts it."""

COUNT_PLAYED_SECONDS = """
    window.played = 0;
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (...when) {
        if (this.buffer.getChannelData(0).some((x) => x > 0.4)) played += this.buffer.duration;
        start.apply(this, when);
    };
    const play = Audio.prototype.play;
    Audio.prototype.play = function () { return play.call(window.replayed = this); };
"""
HOLD_MICROPHONE = """() => {
    const devices = navigator.mediaDevices, open = devices.getUserMedia.bind(devices);
    const allowed = new Promise((resolve) => (window.allowMicrophone = resolve));
    devices.getUserMedia = async (wanted) => (await allowed, window.stream = await open(wanted));
}"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answer(page):
    return page.locator(".assistant").last


async def submit(page, text, label="Your message"):
    await page.get_by_label(label, exact=True).fill(text)
    await page.keyboard.press("Enter")


async def saved(page):
    """Saves the last answer's file, and returns its name and content."""
    async with page.expect_download() as started:
        await answer(page).get_by_role("link", name="Save").click()
    download = await started.value
    return download.suggested_filename, (await download.path()).read_bytes()


async def history(page):
    """Returns the earlier messages that the model is given, as (role, text)."""
    await page.get_by_label("Answer aloud").uncheck()
    await submit(page, "show")
    await expect(answer(page)).to_contain_text('"seed"')
    messages = json.loads(await answer(page).locator(".body").inner_text())["messages"]
    return [(message["role"], message["content"]) for message in messages[:-1]]


async def choose_file(page, name, content):
    await page.locator("#file").set_input_files({"name": name, "mimeType": "", "buffer": content})
