"""Starts the real binary for the official clients to talk to."""

import os
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@contextmanager
def serving(folders: pytest.TempPathFactory, *arguments: str) -> Iterator[str]:
    """The README's own command, with a fresh prompt cache. Gives the server's address."""
    cache = f"--cache-dir={folders.mktemp('cache')}"
    command = [str(ROOT / "scripts/run"), "serve", "--port=0", cache, *arguments]
    environment = os.environ | {"LONGWICK_HOME": str(ROOT / "target/tmp/models")}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        log = ""
        for line in server.stderr:
            log += line
            if address := re.search(r" at (http://\S+)", line):
                threading.Thread(target=server.stderr.read, daemon=True).start()
                try:
                    yield address[1]
                finally:
                    server.terminate()
                return
        pytest.fail(f"the server did not start:\n{log}")


@pytest.fixture(scope="session")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with serving(tmp_path_factory, "smollm2-360m") as address:
        yield address
