"""The GGUF file format."""

import random
import struct
from dataclasses import dataclass
from pathlib import Path

from .tensors import Tensor

ALIGNMENT = 32

Value = bool | int | float | str | list[bool] | list[int] | list[float] | list[str]


@dataclass
class Model:
    metadata: dict[str, Value]
    tensors: list[Tensor]

    def byte_count(self) -> int:
        return sum(aligned(tensor.byte_count()) for tensor in self.tensors)

    def header(self) -> bytes:
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(self.metadata))]
        for key, value in self.metadata.items():
            kind, data = encode(value)
            parts += [encode(key)[1], struct.pack("<I", kind), data]
        offset = 0
        for tensor in self.tensors:
            rank = len(tensor.sizes)
            place = struct.pack(f"<I{rank}QIQ", rank, *tensor.sizes, tensor.type.number, offset)
            parts += [encode(tensor.name)[1], place]
            offset += aligned(tensor.byte_count())
        return b"".join(parts)

    def write(self, path: Path, is_hollow: bool = False) -> None:
        """A hollow file's weights are a hole, which reads as zeros and takes no disk."""
        source = random.Random(7)
        with path.open("wb") as out:
            out.write(self.header())
            end = aligned(out.tell()) + self.byte_count()
            for tensor in [] if is_hollow else self.tensors:
                out.seek(aligned(out.tell()))
                tensor.write(out, source)
            out.truncate(end)


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def described(architecture: str, settings: dict[str, Value]) -> dict[str, Value]:
    own = {f"{architecture}.{key}": value for key, value in settings.items()}
    return {"general.architecture": architecture, **own}


def encode(value: Value) -> tuple[int, bytes]:
    """GGUF's number for the value's type, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, bool):
        return 7, struct.pack("<?", value)
    if isinstance(value, float):
        return 6, struct.pack("<f", value)
    if isinstance(value, int):
        return 4, struct.pack("<I", value)
    # llama.cpp wants a list's integers signed.
    kind = 5 if type(value[0]) is int else encode(value[0])[0]
    return 9, struct.pack("<IQ", kind, len(value)) + b"".join(encode(item)[1] for item in value)
