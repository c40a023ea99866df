"""Whether Evo2's filters are right on the card, and how many bases a second it writes there."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from random_models.evo2 import BASES, TINY_EVO2, evo2

from .kinds import TOLERANCE, distance
from .rig import Finding, Rig
from .server import Server

PUBLISHED = "the real 7B is published with 33 for one prompt on an H100, and about 440 at best"


def prepare(rig: Rig) -> tuple[Path, Path]:
    rig.require_numbers()
    return rig.file("tiny-evo2", evo2(TINY_EVO2)), rig.file("evo2", evo2(rig.scale.evo2))


def run(rig: Rig, files: tuple[Path, Path]) -> Iterator[Finding]:
    tiny, timed = files
    yield compared(rig, tiny)
    most = max(rig.scale.dna_crowds)
    flags = [f"--parallel={most}", f"--ctx-size={4 * most * rig.scale.reply}", "--cache-size=0"]
    with rig.longwick.serving(timed, *flags) as server:
        for count in rig.scale.dna_crowds:
            # The first round grows the context.
            rate = [bases_per_second(server, count, rig.scale.reply) for _ in range(2)][-1]
            yield Finding(f"{count} at once", f"{rate:.0f} bases a second")
    yield Finding("", PUBLISHED)


def compared(rig: Rig, model: Path) -> Finding:
    flags = ["--ctx-size=2048", "--cache-size=0"]
    with rig.longwick.serving_on_cpu(model, *flags) as cpu:
        expected, other = scores(cpu, 0), scores(cpu, 1)
    gaps = []
    for passes in [[], ["--ubatch-size=1", "--parallel=1"]]:
        with rig.longwick.serving(model, *flags, *passes) as card:
            gaps.append(distance(scores(card, 0), expected))
            if not card.gpu_bytes():
                return Finding("filters", "none of the model is on the card", False)
    control = distance(other, expected)
    detail = (
        f"they differ from the CPU's by {gaps[0]:.4f} at once and by {gaps[1]:.4f} token by token,"
        f" and another input would by {control:.4f}"
    )
    return Finding("filters", detail, max(gaps) < TOLERANCE < control)


def scores(server: Server, seed: int) -> list[float]:
    reply = server.complete(bases(300, seed), 0, echo=True, logprobs=0)
    return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def bases_per_second(server: Server, count: int, length: int) -> float:
    """Of all prompts together, with the time that reading them takes."""

    def write(seed: int) -> int:
        reply = server.complete(bases(length // 3, seed), length)
        return int(reply["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(count) as clients:
        return sum(clients.map(write, range(count))) / (time.perf_counter() - start)


def bases(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(BASES, k=count)
