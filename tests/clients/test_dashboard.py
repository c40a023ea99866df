"""The dashboard, in headless Chromium. Screenshots are left in target/tmp/dashboard."""

import itertools
import re
import shutil
import signal
import subprocess
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Literal

import httpx
import pytest
from conftest import ROOT, Server, started
from playwright.sync_api import Browser, Locator, Page, Route, expect, sync_playwright
from scripted import write_model

MARKUP = "<img src=x onerror=alert(1)>"
CODE = "def f():\n    return '<b>' + 2 * 3 * 4 * 'a line that is much wider than a phone'"
PLAIN = r"snake_case_name, 2 * 3 * 4, C:\Users\me "
MARKDOWN = [
    "## Title\n\nSome **bold**, `code` and " + PLAIN,
    f"{MARKUP} [safe](https://example.org/a) [not](javascript:alert(1))\n\n",
    "1. one\n   - inner\n2. two\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n",
    f"```python\n{CODE}\n```",
]
Serve = Callable[..., Server]


@pytest.fixture(scope="module")
def home(tmp_path_factory: pytest.TempPathFactory) -> str:
    folder = tmp_path_factory.mktemp("home")
    write_model(folder / "talker", ["Hello", " there", " my", " dear", " friend."])
    write_model(folder / "writer", MARKDOWN)
    write_model(folder / "thinker", ["<think>", "\nLet me see.\n", "</think>", "\n\nForty-two."])
    write_model(folder / "endless", ["on", " and "], is_endless=True)
    names = [model.name for model in folder.iterdir()]
    entries = (f'[[model]]\nname = "{name}"\npath = "{name}"\nquant = "f16"\n' for name in names)
    (folder / "models.toml").write_text("".join(entries))
    return str(folder)


@pytest.fixture(scope="module")
def card() -> str:
    command = [f"{ROOT}/modules/build", "simulated", f"{ROOT}/target/tmp/simulated"]
    return "--backend-module=" + subprocess.check_output(command, text=True).strip()


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """No script may fail in it, and it may ask nothing of any other host."""
    page = browser.new_page(viewport={"width": 1200, "height": 800}, timezone_id="UTC")
    faults: list[object] = []
    addresses: list[str] = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert not faults
    assert all(address.startswith("http://127.0.0.1:") for address in addresses)


@pytest.fixture
def serve(
    tmp_path_factory: pytest.TempPathFactory, home: str, card: str, page: Page
) -> Iterator[Serve]:
    """Starts a server, on a simulated card unless the model is real, and opens its page."""
    with ExitStack() as servers:

        def start(*arguments: str, mib: str = "1024", is_real: bool = False) -> Server:
            variables = {} if is_real else {"LONGWICK_HOME": home, "LONGWICK_SIMULATED_MIB": mib}
            flags = [] if is_real else [card, "--threads=1"]
            server = servers.enter_context(
                started(tmp_path_factory, *arguments, *flags, **variables)
            )
            page.goto(server.url)
            if not any(argument.startswith("--api-key") for argument in arguments):
                expect(page.locator("#model option")).not_to_have_count(0)
            return server

        yield start


def say(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def click(page: Page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).click()


def attach(page: Page, png: bytes) -> None:
    with page.expect_file_chooser() as chooser:
        click(page, "Add an image")
    chooser.value.set_files({"name": "image.png", "mimeType": "image/png", "buffer": png})
    expect(page.get_by_label("Remove image 1")).to_be_visible()


def tab_to(page: Page, selector: str) -> None:
    for _ in range(40):
        if page.locator(f"{selector}:focus").count():
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the keyboard does not reach {selector}")


def test_pasted_lines_and_the_system_prompt_reach_the_model(page: Page, serve: Serve) -> None:
    serve("talker")
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Message").focus()
    page.keyboard.insert_text(CODE)
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("Why?")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    messages = (sent.value.post_data_json or {})["messages"]
    assert [message["content"] for message in messages] == ["Be brief.", f"{CODE}\nWhy?"]
    assert page.locator(".user").inner_text() == f"{CODE}\nWhy?"


def test_a_chat_goes_on_is_retried_outlasts_a_reload_and_starts_anew(
    page: Page, serve: Serve
) -> None:
    serve("talker")
    say(page, "a" * 200)
    expect(page.locator(".figures")).to_contain_text(
        "0 of 219 prompt tokens cached · 6 generated at"
    )
    say(page, "More")
    expect(page.locator(".figures").nth(1)).to_contain_text("224 of 249 prompt")
    expect(page.locator("#saved")).to_contain_text(
        re.compile("224 tokens have been reused.* saved about")
    )
    page.get_by_role("button", name="Retry").dblclick()
    expect(page.locator(".figures").nth(1)).to_contain_text("248 of 249 prompt")
    page.get_by_label("Message").fill("Unsent")
    page.reload()
    expect(page.locator(".assistant")).to_have_text(["Hello there my dear friend."] * 2)
    click(page, "New chat")
    expect(page.locator(".assistant")).to_have_count(0)
    click(page, "Bring the last chat back")
    expect(page.locator(".assistant")).to_have_count(2)
    click(page, "New chat")
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    page.keyboard.press("Enter")
    expect(page.locator("#requests tbody tr").first).to_contain_text("in message 0, user")


def test_text_that_cannot_be_sent_stays_with_its_error_in_sight(page: Page, serve: Serve) -> None:
    server = serve("talker", "--ctx-size=256")
    error, message = page.locator("#chat-error"), page.get_by_label("Message")
    say(page, "x" * 300)
    expect(error).to_contain_text("256")
    expect(message).to_have_value("x" * 300)
    expect(page.locator("#requests")).to_contain_text("context_length_exceeded")

    say(page, "A line\n" * 25)
    expect(page.locator(".figures")).to_be_visible()
    server.stop()
    say(page, CODE)
    expect(error).to_have_text("Cannot connect to the server.")
    expect(error).to_be_in_viewport()
    expect(message).to_have_value(CODE)
    click(page, "Retry")
    expect(error).to_have_text("Cannot connect to the server.")
    expect(page.locator(".assistant")).to_have_text(["Hello there my dear friend."])


def test_send_during_a_reply_loses_nothing_and_an_unfinished_reply_is_marked(
    page: Page, serve: Serve
) -> None:
    server = serve("endless", "--speculate=off")
    say(page, "Go")
    expect(page.locator(".assistant")).to_contain_text("on and on")
    page.get_by_label("Message").fill("Next")
    click(page, "Send")
    expect(page.locator("#chat-error")).to_contain_text("Your text is kept")
    expect(page.get_by_label("Message")).to_have_value("Next")
    expect(page.locator("#status")).to_contain_text("1 running")
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.locator(".mark")).to_have_text("Stopped.")
    expect(page.locator("#requests")).to_contain_text("cancelled")

    click(page, "New chat")
    click(page, "Send")
    expect(page.locator(".assistant")).to_contain_text("on and on")
    server.process.kill()
    expect(page.locator(".mark")).to_contain_text("Broken off")
    expect(page.locator(".assistant")).to_contain_text("on and on")

    serve("endless", "--max-tokens=5")
    say(page, "Go")
    expect(page.locator(".mark")).to_contain_text("limit")


def test_markdown_is_drawn_and_markup_stays_text(page: Page, serve: Serve) -> None:
    serve("writer", f"--alias={MARKUP}")
    say(page, MARKUP)
    reply = page.locator(".assistant")
    expect(page.locator(".figures")).to_be_visible()
    expect(reply).to_contain_text(PLAIN)
    assert reply.locator("pre").inner_text() == CODE
    expect(reply.locator("h4, strong, p code, em, a")).to_have_text(
        ["Title", "bold", "code", "safe"]
    )
    expect(reply.locator("ol > li ul > li, td")).to_have_text(["inner", "1", "2"])
    for place in [".user", ".assistant", "#status", "#models", "#requests"]:
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)
    assert page.locator(".source p").text_content() == "".join(MARKDOWN)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    click(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == CODE


def drawn(page: Page, text: str) -> Locator:
    """As a reply would be, in the transcript."""
    page.evaluate(
        """async (text) => {
          const { markdown, read } = await import("./dashboard/markdown.js");
          const reply = Object.assign(document.createElement("div"), { className: "assistant" });
          reply.append(...markdown(await read(text)));
          document.getElementById("transcript").replaceChildren(reply);
        }""",
        text,
    )
    return page.locator(".assistant")


def test_markdown_is_commonmarks_however_deep_and_fetches_nothing(page: Page, serve: Serve) -> None:
    serve("talker")
    for text in ["> " * 20000 + "w", "- " * 20000 + "w", "**w [" * 5000]:
        assert (drawn(page, text).text_content() or "").count("w") == text.count("w")
    reply = drawn(page, r"(a+b)*(c+d)*(e+f) `C:\Users\_me` ![seen](https://example.org/a.png)")
    expect(reply.locator("em, code, a")).to_have_text(["(c+d)", r"C:\Users\_me", "seen"])
    expect(page.locator("img")).to_have_count(0)
    listed = drawn(page, f"1. Run:\n   ```\n{textwrap.indent(CODE, '   ')}\n   ```\n2. Next")
    assert listed.locator("li pre").inner_text() == CODE


def test_a_wide_table_scrolls_and_a_long_list_shows_its_numbers(page: Page, serve: Serve) -> None:
    page.set_viewport_size({"width": 360, "height": 720})
    serve("talker")
    row = "| 2020 " * 12 + "|\n"
    reply = drawn(page, row + "|---" * 12 + "|\n" + row + "\n998. a\n999. b\n1000. c")
    lines = "cell => { const all = new Range(); all.selectNodeContents(cell); return all.getClientRects().length }"
    assert reply.locator("td").first.evaluate(lines) == 1
    assert reply.locator(".grid").evaluate("box => box.scrollWidth > box.clientWidth")
    room = reply.locator("ol").evaluate("list => parseFloat(getComputedStyle(list).paddingLeft)")
    assert room > reply.locator("td").first.evaluate("cell => cell.clientWidth")


def test_arabic_reads_from_the_right_even_if_it_opens_in_latin(page: Page, serve: Serve) -> None:
    serve("talker")
    arabic = "Python هي لغة برمجة سهلة"
    say(page, arabic)
    expect(page.locator(".user p")).to_have_css("direction", "rtl")
    expect(page.locator(".figures")).to_be_visible()
    paragraphs = drawn(page, f"{arabic}\n\nThe word لغة means a language").locator("p")
    assert paragraphs.evaluate_all("all => all.map(one => one.dir)") == ["rtl", "ltr"]


def test_retry_and_a_late_stop_lose_nothing_and_an_error_clears(page: Page, serve: Serve) -> None:
    serve("talker")
    say(page, "First")
    expect(page.locator(".figures")).to_be_visible()
    stop = page.locator("#stop").evaluate("it => it.getBoundingClientRect().toJSON()")
    landing = page.evaluate("at => document.elementFromPoint(at.x + 9, at.y + 9).tagName", stop)
    assert landing != "BUTTON"
    click(page, "Retry")
    expect(page.locator(".earlier p")).to_have_text("Hello there my dear friend.")
    expect(page.locator(".figures")).to_be_visible()

    page.route("**/*", lambda route: route.abort())
    say(page, "Second")
    expect(page.locator("#chat-error")).to_have_text("Cannot connect to the server.")
    page.unroute("**/*")
    expect(page.locator("#chat-error")).to_be_empty()
    click(page, "Retry")
    expect(page.locator(".user")).to_have_text(["First", "Second"])
    expect(page.locator(".assistant")).to_have_text(["Hello there my dear friend."] * 2)


def test_reasoning_is_folded_apart_from_the_answer(page: Page, serve: Serve) -> None:
    serve("thinker")
    say(page, "Well?")
    expect(page.locator(".assistant")).to_have_text("Forty-two.")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.get_by_text("Let me see.")).to_be_visible()


def test_an_image_is_attached_and_seen(browser: Browser, page: Page, serve: Serve) -> None:
    serve("smolvlm-256m", "--temperature=0", is_real=True)
    swatch = browser.new_page()
    swatch.set_content("<body style='background: red'>")
    red = swatch.screenshot(clip={"x": 0, "y": 0, "width": 512, "height": 128})
    swatch.close()
    attach(page, red)
    page.reload()
    expect(page.get_by_role("button", name="Add an image")).to_be_visible()
    expect(page.get_by_label("Remove image 1")).to_be_visible()
    say(page, "What colour is this image?")
    expect(page.locator(".user img")).to_have_count(1)
    expect(page.locator(".assistant")).to_contain_text("red", ignore_case=True, timeout=180_000)

    expect(page.locator(".figures")).to_be_visible()
    attach(page, red + bytes(8_000_000))
    page.reload()
    expect(page.get_by_label("Remove image 1")).to_be_visible()
    say(page, "And this?")
    expect(page.locator(".figures")).to_have_count(2, timeout=180_000)
    page.reload()
    expect(page.locator(".user img")).to_have_count(2)


def test_the_charts_axis_is_time_with_a_gap_where_nothing_is_known(
    page: Page, serve: Serve
) -> None:
    page.clock.install(time=datetime.fromisoformat("2030-01-01T12:00:10+00:00"))
    serve("talker")
    line, ticks = page.locator("#kv-chart path").first, page.locator("#kv-chart .tick")
    expect(line).to_have_attribute("d", re.compile("L"))
    # As in a tab in the background, whose timers do not fire.
    page.clock.fast_forward("02:00")
    expect(line).to_have_attribute("d", re.compile("L.*M.*L"))
    expect(ticks).to_have_text(["12:02", "12:01", "12:00", "11:59", "11:58"])
    before, after = re.findall(r"L([\d.]+),[\d.]+M([\d.]+)", line.get_attribute("d") or "")[-1]
    minute = [float(tick.get_attribute("x") or "") for tick in ticks.all()]
    assert (float(after) - float(before)) / (minute[0] - minute[1]) == pytest.approx(2, abs=0.3)


def test_a_long_prefill_shows_its_progress(page: Page, serve: Serve) -> None:
    serve("smollm2-135m", "--threads=1", "--batch-size=128", "--ubatch-size=128", is_real=True)
    say(page, "one two three four " * 1900)
    progress = page.locator("#prefills")
    expect(progress).to_contain_text(re.compile(r"Reading a prompt: [1-9][\d,]* of 7,6\d\d tokens"))
    expect(progress).to_contain_text(re.compile(r", at [\d,.]+ a second"))
    earlier = progress.text_content() or ""
    expect(progress).not_to_have_text(earlier)
    expect(progress).to_contain_text("of 7,6")
    click(page, "Stop")
    expect(progress).to_be_empty()


def test_slow_prefills_keep_their_rate_and_the_header_its_height(page: Page, serve: Serve) -> None:
    """A step of 150 tokens ends at every third look, and four prompts wait for it."""
    page.set_viewport_size({"width": 360, "height": 720})
    serve("talker")
    header = page.locator("header").bounding_box()
    looks = itertools.count()

    def read_slowly(route: Route) -> None:
        report, steps = route.fetch().json(), 1 + next(looks) // 3
        reading = {"tokens": 150 * steps, "prompt_tokens": 9000, "tokens_per_second": 50}
        waiting = {"tokens": 0, "prompt_tokens": 9000, "tokens_per_second": 0, "is_waiting": True}
        report["models"][0] |= {
            "prefills": [reading, *[waiting] * 4],
            "sequences": [{"state": "running"}] * 5,
            "prefilled_tokens": 150 * steps,
            "prefill_ms": 3000 * steps,
        }
        route.fulfill(json=report)

    page.route("**/kv", read_slowly)
    expect(page.locator("#status")).to_have_text("talker: 1 running, 4 waiting")
    expect(page.locator("#prefills")).to_contain_text("450 of 9,000 tokens, at 50 a second")
    line = page.locator("#prefill-chart path").get_attribute("d") or ""
    assert len(set(re.findall(r",([\d.]+)", line)[-4:])) == 1
    expect(page.locator("#prefill-chart")).to_contain_text("now 50")
    assert page.locator("header").bounding_box() == header
    page.unroute_all(behavior="ignoreErrors")


def test_a_busy_model_is_unloading_and_a_later_request_waits_for_that(
    page: Page, serve: Serve
) -> None:
    server = serve("endless", "--speculate=off")
    with httpx.stream("POST", f"{server.url}/completion", json={"prompt": "a", "stream": True}):
        click(page, "Unload endless")
        expect(page.locator("#models button")).to_have_text("Unloading")
        say(page, "Go")
        expect(page.locator("#status")).to_contain_text("unloading, 2 to finish or waiting")
    expect(page.locator(".assistant")).to_contain_text("on and on")
    click(page, "Stop")
    expect(page.locator("#requests")).to_contain_text("for its model to be unloaded")


def test_an_empty_server_ranks_the_catalogue_and_pulls_its_first_choice(
    page: Page, tmp_path_factory: pytest.TempPathFactory, tmp_path: Path
) -> None:
    folders = {name: str(tmp_path) for name in ["LONGWICK_HOME", "OLLAMA_MODELS", "HF_HUB_CACHE"]}
    with started(tmp_path_factory, "--ram-budget=310MB", **folders) as server:
        page.goto(server.url)
        expect(page.locator("#catalogue")).to_contain_text("the first choice is smollm2-135m")
        click(page, "Pull smollm2-135m")
        expect(page.locator("#pull-progress progress")).to_be_visible()
        expect(page.locator("#pull-progress")).to_have_text("smollm2-135m is ready.")
        expect(page.locator("#model option")).to_have_text(["smollm2-135m"])


def test_a_suspended_server_is_not_answering(page: Page, serve: Serve) -> None:
    server = serve("talker")
    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#status")).to_have_text("The server is not answering.")
    expect(page.locator(".live").first).not_to_have_css("opacity", "1")
    server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#status")).to_contain_text("talker")
    expect(page.locator(".live").first).to_have_css("opacity", "1")


def test_a_wrong_key_and_a_dead_server_are_told_apart(page: Page, serve: Serve) -> None:
    def try_key(key: str) -> None:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    serve("talker", "--api-key=ключ")
    try_key("鍵")
    expect(page.locator("#key-error")).to_have_text("That is the wrong key.")
    expect(page.locator("#main")).to_be_hidden()
    try_key("ключ")
    expect(page.locator("#status")).to_contain_text("talker")

    server = serve("talker", "--api-key=sesame")
    expect(page.get_by_label("API key")).to_be_focused()
    server.stop()
    try_key("sesame")
    expect(page.locator("#key-error")).to_have_text("Cannot connect to the server.")


def test_the_list_follows_loads_and_unloads_and_a_request_shows_its_load(
    page: Page, serve: Serve
) -> None:
    server = serve("talker", "thinker")
    states = page.locator("#models .quiet")
    click(page, "Unload thinker")
    expect(states).to_have_text(["loaded", "unloaded"])
    expect(page.get_by_label("Load thinker", exact=True)).to_be_focused()
    page.keyboard.press("Enter")
    page.request.post(f"{server.url}/api/generate", data={"model": "talker", "keep_alive": 0})
    expect(states).to_have_text(["unloaded", "loaded"])
    say(page, "Hello")
    expect(states).to_have_text(["loaded", "loaded"])
    for column in ["Load", "Queue"]:
        expect(page.locator(f"#requests [data-column={column}]")).to_have_text(
            re.compile(r"\d m?s")
        )


def test_memory_is_shown_against_each_device_with_its_drafter(page: Page, serve: Serve) -> None:
    flags = ["--draft=talker", "--speculate=draft", "--draft-length=2", "--ctx-size=4096"]
    serve("talker", *flags, "--tensor-split=1,1", mib="256,128")
    for capacity in ["256 MiB", "128 MiB"]:
        device = page.locator(".device", has_text=f"of {capacity}")
        expect(device).to_be_visible()
        widths = [part.get_attribute("width") or "" for part in device.locator("rect").all()]
        assert 0 < sum(float(width.rstrip("%")) for width in widths) < 50
    expect(page.locator("#devices")).to_contain_text(re.compile(r"drafter \d"))
    say(page, "Hello")
    expect(page.locator("#requests")).to_contain_text(
        re.compile(r"[1-9] of \d drafted tokens kept")
    )
    expect(page.locator(".device").first).to_contain_text(re.compile(r"and [\d.]+ .iB free"))
    held = re.compile(r"talker holds \d\d tokens of its budget of [\d,]+")
    expect(page.locator(".tokens")).to_contain_text(held)


def test_the_cache_of_experts_is_shown_with_its_hits(
    page: Page, serve: Serve, tmp_path: Path
) -> None:
    model, script = tmp_path / "mixture.gguf", ROOT / "scripts/random-model"
    subprocess.run([script, model, "--shape=qwen3-coder-30b", "--layers=1", "--hollow"], check=True)
    server = serve(str(model), "--cpu-moe", "--ctx-size=512", "--expert-cache=100MiB", mib="2048")
    request = {"prompt": [1000] * 20, "max_tokens": 8, "ignore_eos": True}
    assert page.request.post(f"{server.url}/v1/completions", data=request).ok
    expect(page.locator("#devices")).to_contain_text(re.compile(r"cached experts \d"))
    expect(page.locator("#devices")).to_contain_text(re.compile(r"[1-9]\d% of lookups have hit"))


def test_a_sweep_is_started_watched_and_stopped(page: Page, serve: Serve) -> None:
    serve("talker")
    page.get_by_label("up to").fill("512")
    click(page, "Start the sweep")
    expect(page.locator("#sweep-status")).to_have_text("The sweep of talker has finished.")
    depths = page.locator("#sweep-rows [data-column=Context]")
    expect(depths).to_have_text([str(depth) for depth in range(64, 513, 64)])
    page.get_by_label("up to").fill("250000")
    page.get_by_role("button", name="Start the sweep").dblclick()
    expect(page.locator("#sweep-status")).to_contain_text("Measuring talker at")
    expect(page.locator("#sweep-error")).to_be_empty()
    say(page, "Hello")
    expect(page.locator("#status")).to_have_text("talker: sweeping, 1 waiting")
    page.get_by_label("up to").fill("")
    click(page, "Stop the sweep")
    expect(page.locator("#sweep-status")).to_have_text("The sweep of talker has stopped.")
    expect(page.locator("#requests")).to_contain_text(re.compile("waited .* for a sweep"))


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [1200, 360])
def test_the_keyboard_is_enough_and_nothing_overflows(
    page: Page, serve: Serve, scheme: Literal["light", "dark"], width: int
) -> None:
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    serve("writer", "--alias=an-owner/a-model-with-a-long-name-30B-A3B-Instruct-GGUF:UD-Q4_K_XL")
    page.keyboard.type("Show me\n")
    expect(page.locator("#requests tbody tr")).to_have_count(1)
    tab_to(page, "#sweep-depth")
    page.keyboard.type("64\n")
    expect(page.locator("#sweep-status")).to_contain_text("finished")
    for control in ["#new-chat", "#model", "pre", "#models button", "#requests", "#retry"]:
        tab_to(page, control)
    page.keyboard.press("Enter")
    expect(page.locator("#requests tbody tr")).to_have_count(2)
    expect(page.locator(".device")).not_to_have_count(0)

    page.screenshot(path=ROOT / f"target/tmp/dashboard/{scheme}-{width}.png", full_page=True)
    boxes = page.locator("html, section, .scrolls, #transcript")
    assert (
        boxes.evaluate_all("all => all.filter(box => box.scrollWidth > box.clientWidth).length")
        == 0
    )
    paper = {"light": "rgb(245, 244, 240)", "dark": "rgb(21, 22, 26)"}
    expect(page.locator("body")).to_have_css("background-color", paper[scheme])


def test_a_conversation_on_disk_is_listed_pinned_removed_and_warmed(
    page: Page, serve: Serve
) -> None:
    serve("talker")
    say(page, MARKUP)
    rows = page.locator("#conversations tbody tr")
    expect(rows).to_contain_text([MARKUP])
    click(page, f"Pin {MARKUP}")
    expect(rows).to_contain_text(["Unpin"])

    saved = b'{"messages": [{"role": "user", "content": "Saved"}]}'
    with page.expect_file_chooser() as chooser:
        click(page, "Warm from a saved request")
    chooser.value.set_files({"name": "saved.json", "mimeType": "application/json", "buffer": saved})
    expect(rows).to_have_count(2)
    page.get_by_label("Unused for").fill("0")
    click(page, "Remove those")
    expect(page.locator("#cache-status")).to_have_text("Conversations removed: 1.")
    click(page, f"Remove {MARKUP}")
    expect(rows).to_have_count(0)
    expect(page.locator("#cache")).to_contain_text("in all")
