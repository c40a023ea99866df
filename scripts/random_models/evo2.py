"""Evo2, as longwick converts it."""

import itertools
import math
from dataclasses import replace

from .gguf import Model, Value, described
from .shapes import Quant, Shape
from .tensors import Tensor, Type, matrix, norm, prefixed
from .vocabulary import CONTROL, NORMAL

BASES = list(b"ACGT")
POLES = 16
LOG_POLE = -0.05
# The 7B's. The other layers take turns with filters of 7 taps, of 128, and of poles.
ATTENDING = [3, 10, 17, 24, 31]
EVO2_7B = Shape(
    layers=32,
    width=4096,
    feed_forward=11264,
    heads=32,
    kv_heads=32,
    vocab=512,
    context=1 << 20,
    architecture="evo2",
    quant=Quant.Q4_K_M,
)
TINY_EVO2 = replace(
    EVO2_7B, layers=4, width=256, feed_forward=256, heads=2, kv_heads=2, quant=Quant.F16
)


def evo2(shape: Shape) -> Model:
    settings: dict[str, Value] = {
        "context_length": shape.context,
        "block_count": shape.layers,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
    }
    usual = Type.F16 if shape.quant is Quant.F16 else Type.Q4_K
    width, inner = shape.width, shape.feed_forward
    tensors = [matrix("token_embd", usual, width, shape.vocab), norm("output_norm", width)]
    taps = itertools.cycle([7, 128, None])
    for at in range(shape.layers):
        layer = [
            norm("attn_norm", width),
            matrix("attn_qkv", usual, width, 3 * width),
            matrix("attn_output", usual, width, width),
            Tensor("attn_output.bias", (width,)),
            norm("ffn_norm", width),
            matrix("ffn_gate", usual, width, inner),
            matrix("ffn_up", usual, width, inner),
            matrix("ffn_down", usual, inner, width),
            *([] if at in ATTENDING else filters(width, next(taps))),
        ]
        tensors += prefixed(f"blk.{at}", layer)
    return Model(described(shape.architecture, settings) | vocabulary(shape.vocab), tensors)


def filters(width: int, taps: int | None) -> list[Tensor]:
    def rows(name: str, channels: int, count: int) -> Tensor:
        return Tensor(f"ssm_d.filter_{name}", (channels, count), gain=math.sqrt(channels / count))

    first, skip = rows("first", 3 * width, 3), rows("skip", width, 1)
    if taps:
        return [first, rows("second", width, taps), *([skip] if taps > 7 else [])]
    return [
        first,
        replace(rows("poles", width, POLES), constant=math.exp(LOG_POLE)),
        replace(rows("log_poles", width, POLES), constant=LOG_POLE),
        rows("residues", width, POLES),
        skip,
    ]


def vocabulary(size: int) -> dict[str, Value]:
    """A byte's token is its value. Those that are no printable character get any spelling."""
    texts = [chr(at) if 32 < at < 127 else f"<{at}>" for at in range(1, size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": ["<|endoftext|>", *texts],
        "tokenizer.ggml.token_type": [CONTROL, *[NORMAL] * (size - 1)],
        "tokenizer.ggml.merges": ["Q Z"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
    }
