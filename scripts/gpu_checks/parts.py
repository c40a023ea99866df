"""The parts of the full run, and how one is run within its time."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from . import brim, dna, drafts, kinds, mixture, overhead, race, replies, theft
from .results import Outcome
from .rig import Finding, Rig, Skipped
from .server import ServerError

Files = TypeVar("Files")


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Part(Generic[Files]):
    name: str
    allowance: int
    # Writes its models, or says why it is skipped. The disk's time is not counted against the card.
    prepare: Callable[[Rig], Files]
    run: Callable[[Rig, Files], Iterator[Finding]]
    uses_peer: bool = False
    uses_timed_model: bool = False

    def attempt(self, rig: Rig, time_factor: float) -> Outcome:
        findings: list[Finding] = []
        seconds, start = self.allowance * time_factor, time.monotonic()
        try:
            files = self.prepare(rig)
            start = time.monotonic()
            with deadline(seconds):
                findings.extend(self.run(rig, files))
        except Skipped as reason:
            return Outcome(None, str(reason), [])
        except OutOfTime:
            findings.append(Finding("stopped", "its time ran out; see --time-factor", False))
        except (OSError, ServerError) as error:
            findings.append(Finding("stopped", str(error), False))
        except Exception as error:  # noqa: BLE001
            # An answer of an unforeseen form must not cost the other parts their turn.
            traceback.print_exc(file=rig.longwick.log)
            findings.append(Finding("stopped", repr(error), False))
        passed = all(finding.passed is not False for finding in findings)
        return Outcome(passed, f"{time.monotonic() - start:.0f} s of {seconds:.0f}", findings)


# Those that can find a fault come first. The allowances come to 19 minutes.
PARTS: list[Part[Any]] = [
    *(
        Part(family, 45, partial(replies.prepare, family), partial(replies.run, family))
        for family in replies.PROBES
    ),
    Part("kinds", 45, kinds.prepare, kinds.run),
    Part("brim", 90, brim.prepare, brim.run),
    Part("theft", 105, brim.prepare, theft.run),
    Part("mixture", 210, mixture.prepare, mixture.run, uses_peer=True),
    Part("drafts", 120, drafts.prepare, drafts.run),
    Part("evo2", 120, dna.prepare, dna.run),
    Part("overhead", 45, overhead.prepare, overhead.run, uses_timed_model=True),
    Part("race", 135, race.prepare, race.run_alone, uses_peer=True, uses_timed_model=True),
    Part("crowd", 90, race.prepare, race.run_crowded, uses_peer=True, uses_timed_model=True),
]


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
