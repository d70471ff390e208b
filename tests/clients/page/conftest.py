"""One Chromium and one model for all tests of the page, with a path prefix and an API key."""

import numpy as np
import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.clients.browser import chromium
from tests.clients.page.controls import BASE64_KEY, COUNT_PLAYED_SECONDS
from tests.clients.page.prefix_proxy import PREFIX, PrefixProxy
from tests.http.assistant import KEY, assistant, spoken, wav
from tests.serving import serving


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="session")
def server(files):
    manifest, engines = assistant(), "tests.clients.page.engines"
    stages = manifest["spec"]["stages"]
    stages[0]["engine"], stages[1]["engine"] = f"{engines}:Listen", f"{engines}:Think"
    paint = {"takes": ["text", "image"], "gives": ["image", "video"], "after": []}
    stages.append({"name": "paint", "engine": f"{engines}:Paint", **paint})
    keys = f"--api-key={KEY}", f"--api-key={BASE64_KEY}"
    with serving(manifest, *keys, env={"PAGE_TEST_FILES": str(files)}) as server:
        yield server


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def context(files):
    microphone = files / "microphone.wav"
    samples = np.concatenate([np.zeros(7200), spoken("Hello there my friend"), np.zeros(24_000)])
    microphone.write_bytes(wav(samples, 24_000))
    async with chromium(microphone) as browser:
        yield await browser.new_context(viewport={"width": 1100, "height": 600})


@pytest_asyncio.fixture(loop_scope="session")
async def proxy(server):
    proxy = PrefixProxy(server.url)
    await proxy.start()
    yield proxy
    proxy.stop()


@pytest_asyncio.fixture(loop_scope="session")
async def tab(context, proxy):
    """An empty tab. The test fails if a script raises, or asks for an address off the prefix."""
    tab, faults, addresses = await context.new_page(), [], []
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("request", lambda request: addresses.append(request.url))
    yield tab
    await tab.close()
    assert faults == []
    allowed = (proxy.url, "blob:", "data:")
    assert [address for address in addresses if not address.startswith(allowed)] == []


@pytest_asyncio.fixture(loop_scope="session")
async def page(tab, proxy):
    await tab.add_init_script(f"sessionStorage.setItem('omnistage-key:{PREFIX}/', '{KEY}')")
    await tab.add_init_script(COUNT_PLAYED_SECONDS)
    await tab.goto(proxy.url)
    await expect(tab.get_by_label("Voice")).to_be_visible()
    return tab
