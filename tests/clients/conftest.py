"""Starts the real binary for the official clients to talk to."""

import os
import re
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The README's own command, with a fresh prompt cache."""
    cache = tmp_path_factory.mktemp("cache")
    command = [str(ROOT / "scripts/run"), "serve", "smollm2-360m", "--port=0", f"--cache-dir={cache}"]
    environment = os.environ | {"LONGWICK_HOME": str(ROOT / "target/tmp/smollm2")}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        log = ""
        for line in server.stderr:
            log += line
            if address := re.search(r" at (http://\S+)", line):
                threading.Thread(target=server.stderr.read, daemon=True).start()
                yield address[1]
                server.terminate()
                return
        pytest.fail(f"the server did not start:\n{log}")
