"""The dashboard, in headless Chromium. Screenshots are left in target/tmp/dashboard."""

import json
import re
import shutil
import urllib.request
from collections.abc import Iterator
from typing import Literal

import pytest
from conftest import ROOT, serving
from playwright.sync_api import Browser, expect, sync_playwright

MARKUP = "<img src=x>"


@pytest.fixture(scope="module")
def locked_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with serving(tmp_path_factory, "smollm2-135m", "--api-key=sesame", f"--alias={MARKUP}") as url:
        body = json.dumps({"prompt": "Once upon a time", "max_tokens": 8}).encode()
        urllib.request.urlopen(
            urllib.request.Request(f"{url}/v1/completions", body, {"X-Api-Key": "sesame"})
        ).close()
        yield url


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [1200, 380])
def test_it_unlocks_chats_and_shows_the_request(
    browser: Browser, locked_url: str, scheme: Literal["light", "dark"], width: int
) -> None:
    expect.set_options(timeout=60_000)
    page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
    addresses: list[str] = []
    errors: list[object] = []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(locked_url)
    expect(page.locator("#main")).to_be_hidden()
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#devices")).to_contain_text("weights 1")

    page.get_by_label("Message").fill("What is the capital of France?")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_contain_text("Paris")
    expect(page.locator("#requests tr").nth(1)).to_contain_text("37")
    expect(page.locator("#stored")).to_contain_text("SmolLM2-135M")
    expect(page.locator("#status")).to_contain_text(MARKUP)

    expect(page.locator("#kv")).to_contain_text(re.compile(r"last ([4-9]|\d\d+) s"))
    page.screenshot(path=ROOT / f"target/tmp/dashboard/{scheme}-{width}.png", full_page=True)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not errors and all(address.startswith(locked_url) for address in addresses)
    page.close()
