"""The official Node clients, and their types."""

import subprocess

import pytest
from conftest import ROOT, serving


def test_every_reply_has_its_clients_type(tmp_path_factory: pytest.TempPathFactory) -> None:
    # This template opens the reasoning itself, so even a small model has some.
    template = ROOT / "tests/data/templates/coder-style.jinja"
    with serving(tmp_path_factory, "smollm2-135m", f"--chat-template={template}") as url:
        command = ["node", "tests/clients/sdks.js", url]
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
