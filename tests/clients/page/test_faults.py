"""The page names a server that is down or loading, and recovers."""

import os
import re
import signal

import pytest
from playwright.async_api import expect

from tests.clients.page.controls import answer, button, submit

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_stopped_server_is_named_and_the_page_recovers(page, proxy):
    banner, error = page.locator("#problem"), page.get_by_role("alert").last
    await submit(page, "forever")
    await expect(answer(page)).to_contain_text("word0")
    proxy.stop()
    await expect(error).to_contain_text("was lost before the answer ended")
    await expect(banner).to_contain_text("The server cannot be reached")
    await submit(page, "hello")
    await expect(error).to_contain_text("The server cannot be reached")
    await proxy.start()
    await expect(banner).to_be_empty()
    await button(page, "Try again").last.click()
    await expect(answer(page)).to_contain_text("You said: hello")

    await page.route("**/v1/models", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    await page.reload()
    await expect(banner).to_contain_text("HTTP 502")
    await submit(page, "again")
    await expect(error).to_contain_text("Your message was not sent")
    await page.unroute("**/v1/models")
    await expect(banner).to_be_empty()
    await button(page, "Send").click()
    await expect(answer(page)).to_contain_text("You said: again")


async def test_a_loading_stage_is_named_and_a_message_waits_for_it(page, server, files):
    (files / "loading").touch()
    try:
        os.kill(server.pid("think"), signal.SIGKILL)
        await submit(page, "hello")
        await expect(page.locator("#problem")).to_contain_text(re.compile("not ready.* think"))
        await expect(answer(page)).to_have_text("Waiting until the model is ready…")
    finally:
        (files / "loading").unlink()
    await expect(answer(page)).to_contain_text("You said: hello")
    await expect(page.locator("#problem")).to_be_empty()
