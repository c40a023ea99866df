"""`longwick run` on a terminal, and huggingface_hub on the cache that it shares with longwick."""

import os
import subprocess
from pathlib import Path

import pexpect
import pytest
from conftest import ROOT
from huggingface_hub import scan_cache_dir

RUN = str(ROOT / "scripts/run")


def test_a_chat_takes_commands_several_lines_and_an_interruption(url: str) -> None:
    arguments = ["run", "smollm2-360m", "--url", url, "--temp", "0"]
    chat = pexpect.spawn(RUN, arguments, timeout=120, encoding="utf-8")
    steps = [
        ("/help", "/clear +starts afresh"),
        ("/sytem", "there is no command /sytem"),
        ("/system Answer in one word.", ""),
        ("/system", r"\nAnswer in one word"),
        ('"""What is the capital\nof France?"""', "Paris"),
        ("/clear", ""),
        ("/system Write at length.", ""),
    ]
    for line, answer in steps:
        chat.expect_exact("> ")
        chat.sendline(line)
        chat.expect(answer or r"\n")

    chat.expect_exact("> ")
    # The bar shows only after a second, and each digit is a token.
    chat.sendline("Add these up: " + "1234567890" * 260)
    chat.expect(r"reading the prompt.*\d+/\d+")
    chat.sendintr()
    chat.expect_exact("> ")
    chat.sendline("/bye")
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_huggingface_hub_reads_the_cache_after_pull_and_rm(tmp_path: Path) -> None:
    cache = tmp_path / "hub"
    environment = os.environ | {"LONGWICK_HOME": str(tmp_path), "HF_HUB_CACHE": str(cache)}

    def branches_after(*arguments: str) -> list[str]:
        subprocess.run([RUN, *arguments], env=environment, check=True)
        found = scan_cache_dir(cache)
        assert found.warnings == []
        return [branch for repo in found.repos for branch in repo.refs]

    assert branches_after("pull", "smollm2-135m", "smollm2-135m:f16") == ["main"]
    assert branches_after("rm", "smollm2-135m") == ["main"]
    assert branches_after("rm", "smollm2-135m:f16") == []


@pytest.mark.parametrize("answer", ["n", ""])
def test_a_first_run_offers_the_best_model(tmp_path: Path, answer: str) -> None:
    stores = {"LONGWICK_HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path), "LONGWICK_URL": ""}
    # Only the smallest models fit in that.
    chat = pexpect.spawn(
        RUN, ["run", "--ram-budget=310MB"], timeout=120, encoding="utf-8", env=os.environ | stores
    )
    chat.expect(r"the best for this machine is smollm2-135m, a download of .*\[Y/n\] ")
    chat.sendline(answer)
    chat.expect_exact("`longwick pull smollm2-135m` fetches it" if answer else "Ctrl-D leaves")
    chat.close()
    assert bool(list(tmp_path.glob("models/*.gguf"))) == (not answer)
