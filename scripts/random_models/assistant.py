"""Gemma 4's assistant: a head in a file of its own, which reads the model's KV."""

from dataclasses import replace

from .decoders import NORMS, decoder, feed_forward, gemma4_attention, settings, usual_type
from .gguf import Model, described
from .shapes import Shape
from .tensors import Tensor, matrix, norm, prefixed

HAS_WINDOW = [True, True, True, False]


def assistant(target: Shape) -> Model:
    """Beside E4B it has the sizes of the real one."""
    shape = replace(
        target,
        layers=len(HAS_WINDOW),
        width=max(target.width // 10, 32),
        feed_forward=min(target.feed_forward, 2048),
        heads=target.heads // 2,
        shared_layers=len(HAS_WINDOW),
        layer_embedding=0,
    )
    own = settings(shape) | gemma4_attention(shape, HAS_WINDOW)
    own |= {"embedding_length_out": target.width, "nextn_predict_layers": shape.layers}
    tokenizer = {
        key: value for key, value in decoder(target).metadata.items() if "tokenizer" in key
    }
    usual = usual_type(shape)
    tensors = [
        matrix("token_embd", usual, shape.width, shape.vocab),
        norm("output_norm", shape.width),
        norm("rope_freqs", shape.head),
        matrix("nextn.pre_projection", usual, 2 * target.width, shape.width),
        matrix("nextn.post_projection", usual, shape.width, target.width),
    ]
    for at in range(shape.layers):
        tensors += prefixed(f"blk.{at}", block(shape, at))
    return Model(described("gemma4-assistant", own) | tokenizer, tensors)


def block(shape: Shape, layer: int) -> list[Tensor]:
    head = shape.head if HAS_WINDOW[layer] else 2 * shape.head
    return [
        *(norm(name, shape.width) for name in ["attn_norm", *NORMS["gemma3"]]),
        matrix("attn_q", usual_type(shape), shape.width, shape.heads * head),
        norm("attn_q_norm", head, shape.gains.query),
        matrix("attn_output", usual_type(shape), shape.heads * head, shape.width),
        norm("layer_output_scale", 1),
        *feed_forward(shape, layer),
    ]
