"""Tensors, and random bytes for them in each of ggml's types that real downloads use."""

import functools
import math
import random
import statistics
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import BinaryIO


class Type(Enum):
    """ggml's number for it, then the weights and the bytes in one block."""

    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q4_0 = 2, 32, 18
    Q4_K = 12, 256, 144
    Q6_K = 14, 256, 210

    def __init__(self, number: int, block_weights: int, block_bytes: int) -> None:
        self.number, self.block_weights, self.block_bytes = number, block_weights, block_bytes


# Four bits stand for -8 to 7. This turns each -8 into 0, since weights that lean one way would make
# every token alike.
CENTRED = bytes((byte & 0xF0 or 0x80) | (byte & 0x0F or 0x08) for byte in range(256))
FOUR_BIT_DEVIATION, SIX_BIT_DEVIATION = 4.18, 18.47
# A scale of 1 and a minimum of 8 for each eighth of a block of Q4_K, in its packing of six bits.
PLAIN_EIGHTHS = bytes([1] * 4 + [8] * 4 + [0x81] * 4)
# Turns a byte into 1 or -1.
SIGNS = bytes([1, 255] * 128)
NORMAL = [statistics.NormalDist().inv_cdf((at + 0.5) / 256) for at in range(256)]
# A prime above the largest vocabulary, so that no two rows of a matrix begin at the same block.
POOL_BLOCKS = 262_147
CHUNK_BLOCKS = 1 << 20


@dataclass(frozen=True)
class Tensor:
    name: str
    # Innermost first.
    sizes: tuple[int, ...]
    type: Type = Type.F32
    # Every value, if they are not random.
    constant: float | None = None
    # At 1, a matrix keeps its input's size.
    gain: float = 1
    # For some rows, the one value that fills each.
    constant_rows: dict[int, float] = field(default_factory=dict)

    def blocks(self) -> int:
        return math.prod(self.sizes) // self.type.block_weights

    def byte_count(self) -> int:
        return self.blocks() * self.type.block_bytes

    def write(self, out: BinaryIO, source: random.Random) -> None:
        start = out.tell()
        out.writelines(self.chunks(source))
        row_blocks = self.sizes[0] // self.type.block_weights
        for row, value in self.constant_rows.items():
            out.seek(start + row * row_blocks * self.type.block_bytes)
            out.write(constant_block(self.type, value) * row_blocks)
        out.seek(start + self.byte_count())

    def chunks(self, source: random.Random) -> Iterator[bytes | bytearray | memoryview]:
        deviation = self.gain * self.sizes[0] ** -0.5
        if self.constant is not None:
            yield constant_block(self.type, self.constant) * self.blocks()
        elif self.type in (Type.Q4_K, Type.Q6_K):
            # Models in these types are so large that drawing every block would take minutes.
            blocks, left = pool(self.type, deviation), self.byte_count()
            start = source.randrange(POOL_BLOCKS) * self.type.block_bytes
            while left:
                yield (chunk := blocks[start : start + left])
                start, left = 0, left - len(chunk)
        else:
            for start in range(0, self.blocks(), CHUNK_BLOCKS):
                yield draw(self.type, deviation, min(CHUNK_BLOCKS, self.blocks() - start), source)


def matrix(name: str, type: Type, *sizes: int, gain: float = 1) -> Tensor:
    return Tensor(f"{name}.weight", sizes, type, gain=gain)


def norm(name: str, size: int, value: float = 1) -> Tensor:
    return Tensor(f"{name}.weight", (size,), constant=value)


def prefixed(prefix: str, tensors: list[Tensor]) -> list[Tensor]:
    return [replace(tensor, name=f"{prefix}.{tensor.name}") for tensor in tensors]


def constant_block(type: Type, value: float) -> bytes:
    """In a quantised block every number stands for 1, and the scale is the value."""
    if type is Type.F32:
        return struct.pack("<f", value)
    scale = struct.pack("<e", value)
    return {
        Type.F16: scale,
        Type.Q4_0: scale + b"\x99" * 16,
        Type.Q4_K: scale + bytes(2) + PLAIN_EIGHTHS + b"\x11" * 128,
        Type.Q6_K: b"\x11" * 128 + b"\xaa" * 64 + b"\x01" * 16 + scale,
    }[type]


@functools.cache
def pool(type: Type, deviation: float) -> memoryview:
    return memoryview(draw(type, deviation, POOL_BLOCKS, random.Random(type.number)))


def draw(type: Type, deviation: float, count: int, source: random.Random) -> bytearray:
    """So many blocks, whose weights lie around zero."""
    size = type.block_bytes
    data = bytearray(source.randbytes(count * size))

    def fix(start: int, field: bytes) -> None:
        for at, byte in enumerate(field, start):
            data[at::size] = bytes([byte]) * count

    if type in (Type.F32, Type.F16):
        layout = "<256f" if type is Type.F32 else "<256e"
        values, picks = struct.pack(layout, *(deviation * value for value in NORMAL)), data[::size]
        for at in range(size):
            data[at::size] = picks.translate(values[at::size])
    elif type is Type.Q6_K:
        # The block ends with 16 small scales and an f16 one.
        for at in range(size - 18, size - 2):
            data[at::size] = data[at::size].translate(SIGNS)
        fix(size - 2, struct.pack("<e", deviation / SIX_BIT_DEVIATION))
    else:
        data, scale = data.translate(CENTRED), struct.pack("<e", deviation / FOUR_BIT_DEVIATION)
        fix(0, scale if type is Type.Q4_0 else scale + scale + PLAIN_EIGHTHS)
    return data
