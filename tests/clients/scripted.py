"""Models that recite a script, whatever they are asked, as folders of safetensors."""

import json
import struct
from pathlib import Path

WIDTH = 64
CONTROLS = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = Path(__file__).parents[1] / "data/templates/qwen-style.jinja"


def spelled(text: bytes) -> str:
    """As a byte-level BPE spells it, which moves what cannot be printed past 255."""
    moved = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return "".join(chr(256 + moved.index(byte) if byte in moved else byte) for byte in text)


def write_model(folder: Path, pieces: list[str], *, is_endless: bool = False) -> None:
    """Each piece is one token. The layer adds nothing, so a token alone decides the next."""
    ordinary = CONTROLS + [spelled(bytes([byte])) for byte in range(256)] + ["QZ"]
    tokens = ordinary + [spelled(piece.encode()) for piece in pieces]
    first, end = len(ordinary), CONTROLS.index("<|im_end|>")
    embedding, output = ([0.0] * (len(tokens) * WIDTH) for _ in range(2))
    for token in range(len(tokens)):
        embedding[token * WIDTH + max(0, token + 1 - first)] = 1
    for step, following in enumerate([*range(first, len(tokens)), first if is_endless else end]):
        output[following * WIDTH + step] = 10

    tensors = {"model.embed_tokens": embedding, "lm_head": output, "model.norm": [1.0] * WIDTH}
    for norm in ["input_layernorm", "post_attention_layernorm"]:
        tensors[f"model.layers.0.{norm}"] = [1.0] * WIDTH
    for part in [*(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{part}_proj"] = [0.0] * WIDTH**2

    added = [{"id": at, "content": text, "special": True} for at, text in enumerate(CONTROLS)]
    files = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": len(tokens),
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "max_position_embeddings": 1 << 18,
            "rms_norm_eps": 1e-5,
        },
        "tokenizer.json": {
            "model": {"vocab": {name: at for at, name in enumerate(tokens)}, "merges": ["Q Z"]},
            "added_tokens": added,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        },
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": TEMPLATE.read_text()},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes(safetensors(tensors))


def safetensors(tensors: dict[str, list[float]]) -> bytes:
    index, data = {}, b""
    for name, values in tensors.items():
        start, rows = len(data), len(values) // WIDTH
        data += struct.pack(f"<{len(values)}f", *values)
        shape = [rows, WIDTH] if rows > 1 else [WIDTH]
        index[f"{name}.weight"] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [start, len(data)],
        }
    header = json.dumps(index).encode()
    return struct.pack("<Q", len(header)) + header + data
