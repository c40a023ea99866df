#pragma once

// The caches of experts of this process's models, for the rest of the shim.

#include "expert_cache.h"

// One for each card that computes a layer whose experts are in RAM.
std::vector<ExpertCache *> expert_caches_of(const llama_model *model);

// The one that serves this card, if it is this thread's.
ExpertCache *expert_cache_on(ggml_backend_dev_t card);
