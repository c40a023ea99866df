"""The sizes and quants of the models that can be written."""

from dataclasses import dataclass, replace
from enum import Enum


class Quant(Enum):
    """The values are those of GGUF's `general.file_type`."""

    F16 = 1
    Q4_0 = 2
    Q4_K_M = 15


@dataclass(frozen=True)
class Gains:
    """How much larger than usual some of the weights are."""

    embedding: float = 1
    # What a layer adds to the stream that runs through all layers.
    residual: float = 1
    # The larger, the fewer tokens a head attends to.
    query: float = 1
    # The larger, the less it matters which of two unlikely experts is picked.
    router: float = 1
    logits: float = 1


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    # In a mixture, that of one expert.
    feed_forward: int
    heads: int
    kv_heads: int
    vocab: int
    context: int
    head: int = 128
    architecture: str = "llama"
    quant: Quant = Quant.Q4_0
    gains: Gains = Gains()
    window: int = 0
    experts: int = 0
    experts_used: int = 0
    # A hybrid's recurrent layers have so many states each.
    states: int = 0
    # Gemma 4's last layers read the KV of earlier ones, and each layer has an embedding of its own.
    shared_layers: int = 0
    layer_embedding: int = 0
    has_mtp_head: bool = False
    has_template: bool = False
    # llama-quantize keeps the output in Q6_K.
    has_fine_output: bool = False
    # The embeddings serve as the output too.
    is_tied: bool = False


# A token keeps its own character through the layers, so it picks experts of its own. And few tokens
# are likely to come next, which is what a sampler's speed depends on.
LIFELIKE = Gains(embedding=64, residual=0.2, logits=4)

LIGHT = Shape(
    layers=48, width=128, feed_forward=128, heads=4, kv_heads=4, vocab=512, context=131072
)

QWEN35_9B = Shape(
    layers=32,
    width=4096,
    feed_forward=12288,
    heads=16,
    kv_heads=4,
    vocab=248320,
    context=262144,
    head=256,
    architecture="qwen35",
    quant=Quant.Q4_K_M,
    gains=LIFELIKE,
    states=32,
    has_template=True,
    has_fine_output=True,
)

SHAPES = {
    "plain": LIGHT,
    "window": replace(LIGHT, heads=8, kv_heads=8, head=256, architecture="gemma3", window=1024),
    "hybrid": replace(LIGHT, layers=32, head=256, architecture="qwen35", states=32),
    "8b": Shape(
        layers=32,
        width=4096,
        feed_forward=14336,
        heads=32,
        kv_heads=8,
        vocab=128256,
        context=131072,
        has_template=True,
    ),
    # Its KV has to fit the 128 MiB that a software Vulkan device allows a tensor.
    "tiny": Shape(
        layers=2,
        width=256,
        feed_forward=512,
        heads=4,
        kv_heads=2,
        vocab=512,
        context=16384,
        head=64,
    ),
    "qwen3.5-9b": QWEN35_9B,
    "qwen3.8-27b": replace(
        QWEN35_9B, layers=64, width=5120, feed_forward=17408, heads=24, states=48
    ),
    "qwen3-coder-30b": Shape(
        layers=48,
        width=2048,
        feed_forward=768,
        heads=32,
        kv_heads=4,
        vocab=151936,
        context=262144,
        architecture="qwen3moe",
        quant=Quant.Q4_K_M,
        gains=LIFELIKE,
        experts=128,
        experts_used=8,
        has_template=True,
        has_fine_output=True,
    ),
    "gemma3-12b": Shape(
        layers=48,
        width=3840,
        feed_forward=15360,
        heads=16,
        kv_heads=8,
        vocab=262144,
        context=131072,
        head=256,
        architecture="gemma3",
        quant=Quant.Q4_K_M,
        # With tied embeddings that were any larger, each token would predict itself.
        gains=Gains(embedding=0.25, logits=16),
        window=1024,
        has_template=True,
        has_fine_output=True,
        is_tied=True,
    ),
    "gemma4-e4b": Shape(
        layers=42,
        width=2560,
        feed_forward=10240,
        heads=8,
        kv_heads=2,
        vocab=262144,
        context=131072,
        head=256,
        architecture="gemma4",
        # Its attention is scaled by the queries' norm alone.
        gains=Gains(embedding=0.25, query=1 / 16, logits=16),
        window=512,
        shared_layers=18,
        layer_embedding=256,
        has_template=True,
        is_tied=True,
    ),
    "llama2-7b": Shape(
        layers=32,
        width=4096,
        feed_forward=11008,
        heads=32,
        kv_heads=32,
        vocab=32000,
        context=4096,
        gains=LIFELIKE,
        has_template=True,
        has_fine_output=True,
    ),
}
