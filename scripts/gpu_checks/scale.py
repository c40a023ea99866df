"""How large everything is: on a real card, and in a rehearsal."""

from dataclasses import dataclass, replace

from random_models.evo2 import EVO2_7B, TINY_EVO2
from random_models.shapes import LIFELIKE, SHAPES, Shape

from .report import MIB


@dataclass(frozen=True)
class Scale:
    name: str
    dense: Shape
    mixture: Shape
    # Models that have a head to draft with, by their names in the report.
    with_heads: dict[str, Shape]
    # Of the chats under load: the turns of each client before and after the restart, and the
    # length at which a chat is cut back.
    turns: int
    longest_chat: int
    small_card_bytes: int
    # For each theft, what it leaves free.
    left_bytes: tuple[int, ...]
    # How long a thief waits for a request before it gives the memory back.
    theft_seconds: float
    # The depth of a long chat, and the tokens of a timed reply.
    depth: int
    reply: int
    crowds: tuple[int, ...]
    evo2: Shape
    dna_crowds: tuple[int, ...]


REAL = Scale(
    name="real sizes",
    dense=replace(SHAPES["8b"], gains=LIFELIKE, has_fine_output=True),
    mixture=SHAPES["qwen3-coder-30b"],
    with_heads={
        "gemma4-e4b": SHAPES["gemma4-e4b"],
        "qwen3.5-9b": replace(SHAPES["qwen3.5-9b"], has_mtp_head=True),
    },
    turns=8,
    longest_chat=2048,
    small_card_bytes=12288 * MIB,
    left_bytes=(400 * MIB, 40 * MIB, MIB),
    theft_seconds=10,
    depth=16384,
    reply=96,
    crowds=(8, 32),
    evo2=EVO2_7B,
    dna_crowds=(1, 16, 128),
)

TINY = replace(SHAPES["tiny"], gains=LIFELIKE, heads=2, kv_heads=2, head=256, has_template=True)
# Its weights outgrow the small card, but all else fits that.
TINY_MIXTURE = replace(
    TINY,
    architecture="qwen3moe",
    layers=8,
    feed_forward=128,
    experts=128,
    experts_used=2,
    head=64,
    kv_heads=1,
    context=2048,
)
REHEARSAL = Scale(
    name="a rehearsal, whose speeds mean nothing",
    dense=TINY,
    mixture=TINY_MIXTURE,
    with_heads={
        "assistant": replace(
            SHAPES["gemma4-e4b"],
            layers=12,
            shared_layers=6,
            width=320,
            feed_forward=64,
            heads=2,
            kv_heads=1,
            vocab=512,
            layer_embedding=32,
        ),
        "mtp": replace(TINY, architecture="qwen35", layers=4, states=2, has_mtp_head=True),
    },
    turns=3,
    longest_chat=512,
    small_card_bytes=48 * MIB,
    # The same shares of the small card.
    left_bytes=tuple(left // 256 for left in REAL.left_bytes),
    theft_seconds=1,
    depth=1024,
    reply=16,
    crowds=(4,),
    evo2=TINY_EVO2,
    dna_crowds=(1, 4),
)
