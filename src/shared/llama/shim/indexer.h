#pragma once

// The cache of keys by which some hybrids choose the cells to attend to. It has the same cells as
// the rows, so the shim takes its keys for further planes of those, and keeps its account of the
// cells in step with theirs.

#include "llama-memory-hybrid-idx.h"

class Indexer {
public:
    // Null for rows that have none.
    static Indexer *of(const llama_kv_cache &rows);
    static void add(llama_memory_hybrid_idx &memory);
    static void forget(const llama_kv_cache &rows);

    explicit Indexer(llama_memory_hybrid_idx &memory) : memory(memory) {}

    llama_kv_cache &cache() const { return *memory.get_mem_idx(); }
    // As the rows have just done. A rejected draft must not cost a copy of all cells.
    void remove(llama_seq_id sequence, llama_pos start, llama_pos end);
    // For any other change that the shim makes to the rows' cells.
    void fall_behind() { is_behind = true; }
    // Before llama.cpp next looks at it.
    void catch_up();

private:
    llama_memory_hybrid_idx &memory;
    bool is_behind = false;
};

inline void note_changed_cells(const llama_kv_cache &rows) {
    if (Indexer *indexer = Indexer::of(rows)) {
        indexer->fall_behind();
    }
}
