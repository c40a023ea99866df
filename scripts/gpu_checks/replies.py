"""Whether replies are right under load, when KV is shared, moved, preempted, saved and restored."""

import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from random_models.decoders import decoder
from random_models.shapes import Gains, Quant, Shape

from .rig import Finding, Rig, letters
from .scale import Scale
from .server import Json, Server, at_once, logprobs

CLIENTS = 8
# For the mean difference between a reply's logprobs and its judge's. Rounding stays well below it.
TOLERANCE = 0.025
# The control spoils so many tokens near the end of a prompt, but not the very last.
SPOILED, SPARED = 16, 16

# Small and unquantised, so that rounding is slight, and with heads that each attend to few tokens,
# so that a few wrong ones show.
PLAIN = Shape(
    layers=4,
    width=256,
    feed_forward=256,
    heads=2,
    kv_heads=1,
    vocab=512,
    context=8192,
    architecture="qwen3",
    quant=Quant.F16,
    gains=Gains(query=2, router=4),
)
PROBES = {
    "plain": PLAIN,
    "window": replace(PLAIN, architecture="gemma3", layers=6, window=128),
    "hybrid": replace(PLAIN, architecture="qwen35", head=256, states=2, has_mtp_head=True),
    "experts": replace(PLAIN, architecture="qwen3moe", feed_forward=64, experts=16, experts_used=8),
}


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    usage: Json

    def gap(self, judge: Server) -> float:
        scores = judge.score(self.prompt + self.tokens)[-len(self.tokens) :]
        return statistics.mean(abs(a - b) for a, b in zip(scores, self.logprobs, strict=True))

    def spoiled(self) -> "Reply":
        """As if a few rows of its KV had been another chat's."""
        prompt = self.prompt.copy()
        prompt[-SPOILED - SPARED : -SPARED] = letters(SPOILED, "wrong")
        return replace(self, prompt=prompt)


@dataclass
class Crowd:
    """Clients that each go on with any of the latest chats, whoever began it."""

    scale: Scale
    replies: list[Reply] = field(default_factory=list)
    cancelled: list[list[int]] = field(default_factory=list)

    def visit(self, server: Server) -> None:
        at_once(lambda seed: self.talk(server, seed), range(CLIENTS))

    def talk(self, server: Server, client: int) -> None:
        dice = random.Random(len(self.replies) * CLIENTS + client)
        for turn in range(self.scale.turns):
            prompt = self.next_prompt(dice)
            if (client + turn) % CLIENTS == 0:
                # Dropping the stream at its first text hangs up. The next request finds its KV.
                next(server.stream(prompt, 200), None)
                self.cancelled.append(prompt)
            length, temperature = dice.choice([8, 24, 64]), dice.choice([0, 1])
            answer = server.complete(
                prompt, length, temperature=temperature, logprobs=0, return_token_ids=True
            )
            tokens = answer["choices"][0]["token_ids"]
            self.replies.append(Reply(prompt, tokens, logprobs(answer), answer["usage"]))

    def next_prompt(self, dice: random.Random) -> list[int]:
        longest = self.scale.longest_chat
        chats = [reply.prompt + reply.tokens for reply in self.replies[-2 * CLIENTS :]]
        chat = dice.choice(chats or [letters(longest // 4, "system")])
        if len(chat) > longest or dice.random() < 0.25:
            chat = chat[: dice.randrange(SPOILED + SPARED, min(len(chat), longest))]
        message = letters(dice.choice([2, 30, longest // 8, longest // 3]), dice.random())
        # Text that repeats itself sets the drafters going.
        return chat + (message[:5] * 12 if dice.random() < 0.25 else message)


def prepare(family: str, rig: Rig) -> Path:
    rig.require_numbers()
    return rig.file(family, decoder(PROBES[family]))


def run(family: str, rig: Rig, model: Path) -> Iterator[Finding]:
    context = 2 * rig.scale.longest_chat
    flags = [f"--ctx-size={context}", "--kv-reserve=256", rig.new_cache()]
    if PROBES[family].experts:
        # The card caches about half of them. The judges keep all in one place.
        flags += ["--cpu-moe", f"--expert-cache={model.stat().st_size // 3}"]
    crowd = Crowd(rig.scale)
    with rig.longwick.serving(model, *flags) as server:
        crowd.visit(server)
        ledger, on_card = server.ledger(), server.gpu_bytes()
    # Too little for all the clients, so that they have to make way for each other.
    budget = context * ledger["kv_bytes_per_token"] + 4 * ledger["fixed_bytes_per_sequence"]
    with rig.longwick.serving(model, *flags, f"--kv-budget={budget}", "--draft-length=3") as server:
        crowd.visit(server)
    yield coverage(crowd, on_card > 0)

    replies = crowd.replies
    afresh = [f"--ctx-size={context}", f"--kv-reserve={context}", "--parallel=1", "--cache-size=0"]
    with rig.longwick.serving(model, *afresh, "--speculate=off") as judge:
        yield agreement("afresh", [reply.gap(judge) for reply in replies])
        control = statistics.median(reply.spoiled().gap(judge) for reply in replies[::4])
    detail = f"with {SPOILED} wrong tokens in its prompt, a typical reply differs by {control:.4f}"
    yield Finding("control", detail, control > TOLERANCE)
    # A card whose arithmetic is wrong would agree with itself.
    with rig.longwick.serving_on_cpu(model, *afresh, "--speculate=off") as judge:
        yield agreement("on the CPU", [reply.gap(judge) for reply in replies[::CLIENTS]])


def coverage(crowd: Crowd, is_on_card: bool) -> Finding:
    """Right replies prove nothing if they were all computed from the start."""
    usages = [reply.usage for reply in crowd.replies]
    reused = sum(usage["cached_tokens"] > 0 for usage in usages)
    restored = sum(usage["longwick"]["cache_disk_hit"] for usage in usages)
    preempted = sum(usage["longwick"]["times_parked"] > 0 for usage in usages)
    drafted = sum(usage["draft_tokens"] > 0 for usage in usages)
    detail = (
        f"{len(usages)} replies{'' if is_on_card else ', but not on the card'}: {reused} reused KV,"
        f" {restored} from disk, {preempted} were preempted, {drafted} drafted,"
        f" {len(crowd.cancelled)} followed a cancel"
    )
    return Finding("load", detail, is_on_card and restored > 0)


def agreement(name: str, gaps: list[float]) -> Finding:
    detail = (
        f"the logprobs of {len(gaps)} replies differ by {statistics.median(gaps):.4f} typically,"
        f" and {max(gaps):.4f} at worst"
    )
    return Finding(name, detail, max(gaps) < TOLERANCE)
