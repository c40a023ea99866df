#pragma once

// A step attends over every cell up to the highest that is in use, whoever's it is. So the rows of
// running sequences are kept in the lowest cells, and those above them are hidden during a step.

#include "parts.h"

#include <set>

using Sequences = llama_kv_cells::seq_set_t;

inline Sequences set_of(const llama_seq_id *sequences, size_t count) {
    Sequences set;
    for (size_t at = 0; at < count; at++) {
        set.set(sequences[at]);
    }
    return set;
}

// Frees the cells that a sliding window has passed. No draft may still be awaiting its verdict.
void drop_rows_behind_windows(llama_kv_cache &cache);

// Empties the cells from `size` on. Those below must have room.
void pack_below(llama_kv_cache &cache, uint32_t size);

// While it lasts, llama.cpp sees no cell above the highest of these sequences, and puts new rows
// into the lowest that are free.
class Focus {
public:
    Focus(const llama_context *context, const Sequences &sequences);
    ~Focus();

private:
    // With all the cells that it has in use.
    std::vector<std::pair<llama_kv_cache *, std::set<uint32_t>>> narrowed;
};
