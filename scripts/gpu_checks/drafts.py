"""What speculation gains, with heads whose acceptance is known."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from random_models import dice
from random_models.assistant import assistant
from random_models.decoders import decoder
from random_models.shapes import Shape

from .rig import Finding, Rig, letters
from .server import Json, Server

UNCUT: dict[str, object] = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0}
RIGHT_AT_TIMES = f"right {dice.ACCEPTANCE:.0%}"
# A drafter does not know a request's bias.
SAMPLERS: dict[str, dict[str, object]] = {
    RIGHT_AT_TIMES: UNCUT,
    "always right": {"temperature": 0},
    "never right": UNCUT | {"logit_bias": {str(dice.LIKELIEST): -100}},
}


@dataclass(frozen=True)
class Pairing:
    name: str
    model: Path
    # They name the head, unless the model holds it.
    flags: list[str]


def prepare(rig: Rig) -> list[Pairing]:
    rig.require_numbers()
    return [pairing(rig, name, shape) for name, shape in rig.scale.with_heads.items()]


def pairing(rig: Rig, name: str, shape: Shape) -> Pairing:
    model = rig.file(name, dice.die(decoder(shape)))
    if shape.has_mtp_head:
        return Pairing(name, model, [])
    head = rig.file(f"{name}-assistant", dice.guesser(assistant(shape)))
    return Pairing(name, model, [f"--draft={head}"])


def run(rig: Rig, pairings: list[Pairing]) -> Iterator[Finding]:
    common = [f"--ctx-size={rig.scale.depth // 2}", "--cache-size=0"]
    for one in pairings:
        with rig.longwick.serving(one.model, *common, "--speculate=off") as server:
            plain = {case: replies(rig, server, case) for case in SAMPLERS}
        # Lookup would guess a loaded die too.
        with rig.longwick.serving(one.model, *common, *one.flags, "--speculate=mtp") as server:
            for case in SAMPLERS:
                yield compared(one.name, case, plain[case], replies(rig, server, case))


def replies(rig: Rig, server: Server, case: str) -> list[Json]:
    prompt = [*letters(rig.scale.depth // 16, "drafts"), dice.LIKELIEST]
    sampler = SAMPLERS[case] | {"return_token_ids": True}
    return [server.complete(prompt, 2 * rig.scale.reply, seed=seed, **sampler) for seed in range(3)]


def compared(name: str, case: str, plain: list[Json], drafted: list[Json]) -> Finding:
    pairs = [
        pair
        for a, b in zip(plain, drafted, strict=True)
        for pair in zip(ids(a), ids(b), strict=True)
    ]
    same = statistics.mean(a == b for a, b in pairs)
    right = statistics.mean(b == dice.LIKELIEST for _, b in pairs)
    tokens = sum(reply["usage"]["draft_tokens"] for reply in drafted)
    accepted = sum(reply["usage"]["draft_tokens_accepted"] for reply in drafted)
    detail = (
        f"{case}: {rate(drafted):.0f} tokens/s against {rate(plain):.0f},"
        f" {rate(drafted) / rate(plain):.2f} times as fast; {right:.0%} of the tokens could be"
        f" guessed, {accepted} of {tokens} drafted were accepted, and {same:.0%} are the plain ones"
    )
    # Rounding differs with a step's width, and may decide a close draw.
    return Finding(name, detail, same > 0.95)


def ids(reply: Json) -> list[int]:
    return list(reply["choices"][0]["token_ids"])


def rate(replies: list[Json]) -> float:
    return float(statistics.median(one["usage"]["completion_tokens_per_second"] for one in replies))
