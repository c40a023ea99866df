#pragma once

#include "llama.h"

#include <functional>

// Has `launch` start a step that asks for so many `rows` of logits. A card then keeps them, and
// picks their shortlists. With zero rows, all logits go to the host.
int32_t launch_and_shortlist(llama_context *context, int64_t rows,
                             const std::function<int32_t()> &launch);
