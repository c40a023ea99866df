"""Starts the real binary for the official clients to talk to."""

import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@dataclass
class Server:
    process: subprocess.Popen[str]
    url: str

    def stop(self) -> None:
        self.process.terminate()
        # It may have been suspended.
        self.process.send_signal(signal.SIGCONT)
        self.process.wait()


@contextmanager
def started(folders: pytest.TempPathFactory, *arguments: str, **variables: str) -> Iterator[Server]:
    """The README's own command, with a fresh prompt cache."""
    cache = f"--cache-dir={folders.mktemp('cache')}"
    command = [str(ROOT / "scripts/run"), "serve", "--port=0", cache, *arguments]
    environment = os.environ | {"LONGWICK_HOME": str(ROOT / "target/tmp/models")} | variables
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        log = ""
        for line in server.stderr:
            log += line
            if address := re.search(r" at (http://\S+)", line):
                threading.Thread(target=server.stderr.read, daemon=True).start()
                running = Server(server, address[1])
                try:
                    yield running
                finally:
                    running.stop()
                return
        pytest.fail(f"the server did not start:\n{log}")


@contextmanager
def serving(folders: pytest.TempPathFactory, *arguments: str) -> Iterator[str]:
    with started(folders, *arguments) as server:
        yield server.url


@pytest.fixture(scope="session")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with serving(tmp_path_factory, "smollm2-360m") as address:
        yield address
