"""The tensors and settings that llama.cpp expects of a model that writes text."""

from dataclasses import replace

from .gguf import Model, Value, described
from .shapes import LIFELIKE, Quant, Shape
from .tensors import Tensor, Type, matrix, norm, prefixed
from .vocabulary import OTHER_BYTES, vocabulary

# A recurrent state is a square of this size.
STATE_SIZE = 128
MOST_KEY_HEADS = 16
NORMS = {
    "gemma3": ["ffn_norm", "post_attention_norm", "post_ffw_norm"],
    "gemma4": ["ffn_norm", "post_attention_norm", "post_ffw_norm", "post_norm"],
    "qwen35": ["post_attention_norm"],
}


def decoder(shape: Shape) -> Model:
    metadata = described(shape.architecture, settings(shape))
    metadata["general.file_type"] = shape.quant.value
    metadata["tokenizer.chat_template"] = "chatml"
    return Model(metadata | vocabulary(shape.vocab, shape.has_template), tensors(shape))


def key_heads(shape: Shape) -> int:
    return min(shape.states // 2, MOST_KEY_HEADS)


def settings(shape: Shape) -> dict[str, Value]:
    own: dict[str, Value] = {
        "context_length": shape.context,
        "block_count": shape.layers + shape.has_mtp_head,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head,
        "attention.value_length": shape.head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
    }
    if shape.window:
        own["attention.sliding_window"] = shape.window
    if shape.architecture == "gemma4":
        own |= gemma4_attention(shape, [not is_wide(shape, at) for at in range(shape.layers)])
        own["attention.shared_kv_layers"] = shape.shared_layers
        own["embedding_length_per_layer_input"] = shape.layer_embedding
        # The cap takes its time as the real one does, but is too high to bend the logits.
        own["final_logit_softcapping"] = 1000.0
    if shape.experts:
        own |= {
            "expert_count": shape.experts,
            "expert_used_count": shape.experts_used,
            "expert_feed_forward_length": shape.feed_forward,
        }
    if shape.states:
        own |= {
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.dimension_count": 64,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": shape.states * STATE_SIZE,
            "ssm.state_size": STATE_SIZE,
            "ssm.time_step_rank": shape.states,
            "ssm.group_count": key_heads(shape),
        }
    if shape.has_mtp_head:
        own["nextn_predict_layers"] = 1
    return own


def is_wide(shape: Shape, layer: int) -> bool:
    """Every sixth layer of Gemma 4 has no window, and heads that are twice as wide."""
    return shape.architecture == "gemma4" and layer % 6 == 5


def gemma4_attention(shape: Shape, has_window: list[bool]) -> dict[str, Value]:
    keys = ["attention.key_length", "attention.value_length", "rope.dimension_count"]
    return {
        **dict.fromkeys(keys, 2 * shape.head),
        **{f"{key}_swa": shape.head for key in keys},
        "attention.sliding_window_pattern": has_window,
    }


def usual_type(shape: Shape) -> Type:
    return {Quant.F16: Type.F16, Quant.Q4_0: Type.Q4_0, Quant.Q4_K_M: Type.Q4_K}[shape.quant]


def finest_type(shape: Shape) -> Type:
    return Type.Q6_K if shape.quant is Quant.Q4_K_M else usual_type(shape)


def sensitive_type(shape: Shape, layer: int) -> Type:
    """Q4_K_M spends more bits on the first and last eighth of the layers, and on every third."""
    first, last = shape.layers // 8, 7 * shape.layers // 8
    is_fine = layer not in range(first, last) or (layer - first) % 3 == 2
    return finest_type(shape) if is_fine else usual_type(shape)


def tensors(shape: Shape) -> list[Tensor]:
    output_type = Type.Q6_K if shape.has_fine_output else usual_type(shape)
    input_type = output_type if shape.is_tied else usual_type(shape)
    parts = [
        matrix("token_embd", input_type, shape.width, shape.vocab, gain=shape.gains.embedding),
        norm("output_norm", shape.width, shape.gains.logits),
    ]
    if shape.architecture == "gemma4":
        all_layers = shape.layers * shape.layer_embedding
        parts += [
            matrix("per_layer_token_embd", input_type, all_layers, shape.vocab),
            matrix("per_layer_model_proj", Type.F16, shape.width, all_layers),
            norm("per_layer_proj_norm", shape.layer_embedding),
            norm("rope_freqs", shape.head),
        ]
    for at in range(shape.layers + shape.has_mtp_head):
        parts += prefixed(f"blk.{at}", block(shape, at))
    if not shape.is_tied:
        output = matrix("output", output_type, shape.width, shape.vocab)
        # llama-server fails a reply that is not UTF-8, so stray bytes are made unlikely.
        unlikely = OTHER_BYTES if shape.gains == LIFELIKE else range(0)
        parts.append(replace(output, constant_rows=dict.fromkeys(unlikely, 0)))
    return parts


def block(shape: Shape, layer: int) -> list[Tensor]:
    """A hybrid attends in every fourth layer, and in its MTP head, which comes after the last."""
    is_head = layer == shape.layers
    attends = not shape.states or layer % 4 == 3 or is_head
    return [
        norm("attn_norm", shape.width),
        *(attention(shape, layer) if attends else recurrence(shape)),
        *(norm(name, shape.width) for name in NORMS.get(shape.architecture, ["ffn_norm"])),
        *feed_forward(shape, layer),
        *(layer_embedding(shape) if shape.layer_embedding else []),
        *(mtp_head(shape) if is_head else []),
    ]


def attention(shape: Shape, layer: int) -> list[Tensor]:
    usual, width = usual_type(shape), shape.width
    head = 2 * shape.head if is_wide(shape, layer) else shape.head
    queries, keys = shape.heads * head, shape.kv_heads * head
    gates = queries if shape.architecture == "qwen35" else 0
    matrices = [
        matrix("attn_q", usual, width, queries + gates, gain=shape.gains.query),
        matrix("attn_k", usual, width, keys),
        matrix("attn_v", sensitive_type(shape, layer), width, keys),
        matrix("attn_output", usual, queries, width, gain=shape.gains.residual),
    ]
    norms = [norm("attn_q_norm", head, shape.gains.query), norm("attn_k_norm", head)]
    return matrices if shape.architecture == "llama" else matrices + norms


def recurrence(shape: Shape) -> list[Tensor]:
    usual, width, inner = usual_type(shape), shape.width, shape.states * STATE_SIZE
    channels = inner + 2 * key_heads(shape) * STATE_SIZE
    return [
        matrix("attn_qkv", finest_type(shape), width, channels),
        matrix("attn_gate", usual, width, inner),
        matrix("ssm_beta", usual, width, shape.states),
        matrix("ssm_alpha", usual, width, shape.states),
        matrix("ssm_out", usual, inner, width, gain=shape.gains.residual),
        norm("ssm_norm", STATE_SIZE),
        Tensor("ssm_conv1d.weight", (4, channels), constant=0.25),
        Tensor("ssm_dt.bias", (shape.states,), constant=0),
        Tensor("ssm_a", (shape.states,), constant=-0.01),
    ]


def feed_forward(shape: Shape, layer: int) -> list[Tensor]:
    usual, down = usual_type(shape), sensitive_type(shape, layer)
    width, wide = shape.width, shape.feed_forward
    suffix, experts = ("_exps", [shape.experts]) if shape.experts else ("", [])
    router = matrix("ffn_gate_inp", Type.F32, width, shape.experts, gain=shape.gains.router)
    return [
        *([router] if shape.experts else []),
        matrix(f"ffn_gate{suffix}", usual, width, wide, *experts),
        matrix(f"ffn_up{suffix}", usual, width, wide, *experts),
        matrix(f"ffn_down{suffix}", down, wide, width, *experts, gain=shape.gains.residual),
    ]


def layer_embedding(shape: Shape) -> list[Tensor]:
    return [
        matrix("inp_gate", usual_type(shape), shape.width, shape.layer_embedding),
        matrix("proj", usual_type(shape), shape.layer_embedding, shape.width),
    ]


def mtp_head(shape: Shape) -> list[Tensor]:
    return [
        matrix("nextn.eh_proj", usual_type(shape), 2 * shape.width, shape.width),
        *(norm(f"nextn.{name}", shape.width) for name in ["enorm", "hnorm", "shared_head_norm"]),
    ]
