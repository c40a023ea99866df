#pragma once

// A step attends over every cell up to the highest that is in use, whoever's it is. So the rows of
// running sequences are kept in the lowest cells, and `Focus` hides those above them during a step.

#include "parts.h"

// Empties the cells from `size` on. Those below must have room.
void pack_below(llama_kv_cache &cache, uint32_t size);
