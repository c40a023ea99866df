#include "indexer.h"
#include "cells.h"

#include <map>
#include <utility>

namespace {

// A context never leaves its thread.
thread_local std::map<const llama_kv_cache *, Indexer> indexers;

} // namespace

Indexer *Indexer::of(const llama_kv_cache &rows) {
    const auto found = indexers.find(&rows);
    return found == indexers.end() ? nullptr : &found->second;
}

void Indexer::add(llama_memory_hybrid_idx &memory) {
    if (memory.get_mem_idx()) {
        indexers.try_emplace(memory.get_mem_attn(), memory);
    }
}

void Indexer::forget(const llama_kv_cache &rows) {
    if (const Indexer *indexer = of(rows)) {
        CellIndex::forget(indexer->cache());
        indexers.erase(&rows);
    }
}

// llama.cpp pools the keys of neighbouring tokens, and does so anew from wherever it is told to.
void Indexer::remove(llama_seq_id sequence, llama_pos start, llama_pos end) {
    if (!is_behind) {
        remove_rows(cache(), sequence, start, end);
        // It keeps no pools while any cell is shared, and must find out whether one still is.
        const bool is_shared = memory.kpool_layout_shared();
        memory.mem_idx_stale_set(is_shared ? -1 : sequence, is_shared ? 0 : start);
    }
}

void Indexer::catch_up() {
    if (std::exchange(is_behind, false)) {
        llama_kv_cache &rows = *memory.get_mem_attn();
        cells_of(cache()) = cells_of(rows);
        const_cast<uint32_t &>(cache().n_seq_max) = rows.n_seq_max;
        cache().v_heads[0] = 0;
        memory.mem_idx_stale_set(-1, 0);
    }
}
