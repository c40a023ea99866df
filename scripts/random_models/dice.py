"""Models that roll a loaded die, and heads that always guess its likeliest face.

At a temperature of 1 such a head is right as often as that face comes up, at each place of a draft.
The work is a real model's, since only a few rows and norms are not random: each face's embedding is
a long vector of equal values, which no layer can turn, and its row of the output points the same way.
"""

import math
from dataclasses import replace

from .gguf import Model
from .tensors import Tensor

FACES = range(300, 331)
LIKELIEST = FACES[0]
ACCEPTANCE = 0.7
EMBEDDING = 8
# Every token that is no face has a logit near 0.
TOP_LOGIT = 24
# A head's logits are so many times the model's, which leaves it no doubt.
CERTAINTY = 16


def die(model: Model) -> Model:
    """Its MTP head, if it has one, is the guesser. A prompt must end with a face."""
    return replace(model, tensors=[loaded(tensor, 1) for tensor in model.tensors])


def guesser(head: Model) -> Model:
    """Of a head in a file of its own."""
    return replace(head, tensors=[loaded(tensor, CERTAINTY) for tensor in head.tensors])


def loaded(tensor: Tensor, certainty: float) -> Tensor:
    width = tensor.sizes[0]
    match tensor.name.removesuffix(".weight").rpartition(".")[2]:
        case "token_embd" | "output":
            rows = {face: EMBEDDING * logit(face) / TOP_LOGIT for face in FACES}
            return replace(tensor, constant_rows=rows)
        case "output_norm":
            return replace(tensor, constant=certainty * TOP_LOGIT / (EMBEDDING * width))
        case "shared_head_norm":
            return replace(tensor, constant=CERTAINTY * TOP_LOGIT / (EMBEDDING * width))
        case "eh_proj" | "pre_projection":
            return replace(tensor, constant=2 * EMBEDDING / width)
    return tensor


def logit(face: int) -> float:
    chance = ACCEPTANCE if face == LIKELIEST else (1 - ACCEPTANCE) / (len(FACES) - 1)
    return TOP_LOGIT + math.log(chance / ACCEPTANCE)
