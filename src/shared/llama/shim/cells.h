#pragma once

// What a step has to know of a cache's cells, without a look at each of them. llama.cpp finds these
// things by walking all cells, which takes milliseconds beside a long chat.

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

// A summary of each page of cells. Whoever changes a cell has to `touch` it, or `touch_all`.
class CellIndex {
public:
    static constexpr uint32_t PAGE = 256;

    struct Page {
        uint32_t used = 0;
        // The sequences that own any of its cells, and those that own all that are in use.
        Sequences any;
        Sequences all;
        bool is_stale = true;
    };

    // A head may look into its target's cells, and then shares the index too.
    static CellIndex &of(llama_kv_cache &cache);
    static void forget(llama_kv_cache &cache);

    explicit CellIndex(const llama_kv_cells &cells) : cells(cells) {}

    void touch(uint32_t cell);
    void touch_all() { summaries.clear(); }

    const std::vector<Page> &pages();
    // Within a `Focus`, which has brought them up to date.
    const std::vector<Page> &pages_before_the_step() const { return summaries; }
    // One past the highest cell of these sequences.
    uint32_t end_of(const Sequences &sequences);
    uint32_t count_of(const Sequences &sequences);
    // The lowest that are free, or all of them if there are fewer.
    std::vector<uint32_t> free_cells(size_t count);

    // For `Focus`, which keeps it from step to step.
    std::set<uint32_t> shown;

private:
    // Returns how many cells are in use.
    uint32_t refresh();

    const llama_kv_cells &cells;
    std::vector<Page> summaries;
};

// Drops the sequence's rows from position `start` up to `end`.
void remove_rows(llama_kv_cache &cache, llama_seq_id sequence, llama_pos start, llama_pos end);

// Frees the cells that a sliding window has passed. No draft may still be awaiting its verdict.
void drop_rows_behind_windows(llama_kv_cache &cache);

// While it lasts, llama.cpp sees no cell above the highest of these sequences, and puts new rows
// into the lowest that are free.
class Focus {
public:
    // Takes the sequence of each of the step's tokens.
    Focus(const llama_context *context, const llama_seq_id *of_tokens, size_t count);
    ~Focus();

private:
    struct Narrowed {
        llama_kv_cache *cache;
        uint32_t padding;
        // How many cells it shows, if that is not all of them.
        int64_t shown = -1;
        size_t rows = 0;
        // Each sequence, with its last position before the step.
        std::vector<std::pair<llama_seq_id, llama_pos>> ends;
    };

    std::vector<Narrowed> caches;
};
