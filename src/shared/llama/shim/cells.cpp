#include "cells.h"

#include <algorithm>
#include <map>

namespace {

// A context never leaves its thread.
thread_local std::map<const llama_kv_cells *, CellIndex> indexes;

size_t rows_of_all(llama_kv_cache &cache) {
    size_t rows = 0;
    for (uint32_t sequence = 0; sequence < cache.n_seq_max; sequence++) {
        rows += cells_of(cache).seq_pos_get(sequence).size();
    }
    return rows;
}

// A step's cells are rounded up to this. Each new count makes llama.cpp build its graph anew, and
// CUDA capture it, which comes the sooner the more sequences there are. Against that stand the
// cells that are read in vain, half as many at every step. It is doubled for as long as that pays.
uint32_t padding_for(const llama_kv_cache &cache, size_t sequences, size_t tokens) {
    // A prompt has a new count at every pass.
    if (tokens > CellIndex::PAGE) {
        return cache.n_pad;
    }
    // What a card could read in the time that a new graph takes.
    constexpr double NEW_GRAPH_BYTES = 8e9;
    constexpr uint32_t WIDEST = 4096;
    double row_bytes = 0;
    for (const auto &layer : cache.layers) {
        if (ggml_backend_buffer_is_host(layer.k->buffer)) {
            return cache.n_pad;
        }
        row_bytes += layer.k->nb[1] + (layer.v ? layer.v->nb[1] : 0);
    }
    uint32_t padding = std::max(cache.n_pad, 256u);
    while (padding < std::min<size_t>(WIDEST, 512 * sequences) &&
           row_bytes * padding * padding < NEW_GRAPH_BYTES * sequences) {
        padding *= 2;
    }
    return padding;
}

// Makes it the numbers below `count`, given that it is such a set already.
void fill_up_to(std::set<uint32_t> &numbers, uint32_t count) {
    numbers.erase(numbers.lower_bound(count), numbers.end());
    while (numbers.size() < count) {
        numbers.insert(numbers.end(), numbers.size());
    }
}

} // namespace

CellIndex &CellIndex::of(llama_kv_cache &cache) {
    return indexes.try_emplace(&cells_of(cache), cells_of(cache)).first->second;
}

void CellIndex::forget(llama_kv_cache &cache) { indexes.erase(&cells_of(cache)); }

void CellIndex::touch(uint32_t cell) {
    if (cell / PAGE < summaries.size()) {
        summaries[cell / PAGE].is_stale = true;
    }
}

const std::vector<CellIndex::Page> &CellIndex::pages() {
    // llama.cpp removes cells by itself when a step fails, or when a window moves within one.
    if (refresh() != cells.get_used()) {
        touch_all();
        refresh();
    }
    return summaries;
}

uint32_t CellIndex::end_of(const Sequences &sequences) {
    const std::vector<Page> &all = pages();
    const auto has_some = [&](const Page &page) { return (page.any & sequences).any(); };
    const uint32_t page_end =
        (all.rend() - std::find_if(all.rbegin(), all.rend(), has_some)) * PAGE;
    uint32_t end = std::min(page_end, cells.size());
    while (end > 0 && (cells.seq_get_all(end - 1) & sequences).none()) {
        end--;
    }
    return end;
}

uint32_t CellIndex::count_of(const Sequences &sequences) {
    uint32_t count = 0;
    uint32_t start = 0;
    for (const Page &page : pages()) {
        if ((page.all & sequences).any() || (page.any & ~sequences).none()) {
            count += page.used;
        } else if ((page.any & sequences).any()) {
            for (uint32_t cell = start; cell < std::min(start + PAGE, cells.size()); cell++) {
                count += (cells.seq_get_all(cell) & sequences).any();
            }
        }
        start += PAGE;
    }
    return count;
}

std::vector<uint32_t> CellIndex::free_cells(size_t count) {
    const std::vector<Page> &all = pages();
    std::vector<uint32_t> found;
    for (uint32_t cell = 0; cell < cells.size() && found.size() < count; cell++) {
        if (all[cell / PAGE].used == PAGE) {
            cell += PAGE - 1;
        } else if (cells.is_empty(cell)) {
            found.push_back(cell);
        }
    }
    return found;
}

uint32_t CellIndex::refresh() {
    summaries.resize((cells.size() + PAGE - 1) / PAGE);
    uint32_t used = 0;
    for (uint32_t at = 0; at < summaries.size(); at++) {
        Page &page = summaries[at];
        if (page.is_stale) {
            page = {0, {}, Sequences().set(), false};
            for (uint32_t cell = at * PAGE; cell < std::min((at + 1) * PAGE, cells.size());
                 cell++) {
                if (!cells.is_empty(cell)) {
                    page.used++;
                    page.any |= cells.seq_get_all(cell);
                    page.all &= cells.seq_get_all(cell);
                }
            }
        }
        used += page.used;
    }
    return used;
}

void remove_rows(llama_kv_cache &cache, llama_seq_id sequence, llama_pos start, llama_pos end) {
    llama_kv_cells &cells = cells_of(cache);
    CellIndex &index = CellIndex::of(cache);
    const auto &held = cells.seq_pos_get(sequence);
    const size_t before = held.size();
    for (auto row = held.lower_bound({start, 0}); row != held.end() && row->first < end;) {
        const uint32_t cell = row++->second;
        cells.seq_rm(cell, sequence);
        index.touch(cell);
    }
    if (Indexer *indexer = Indexer::of(cache); indexer && held.size() < before) {
        indexer->remove(sequence, start, end);
    }
}

void drop_rows_behind_windows(llama_kv_cache &cache) {
    llama_kv_cells &cells = cells_of(cache);
    for (uint32_t sequence = 0; cache.n_swa > 0 && sequence < cache.n_seq_max; sequence++) {
        const auto &held = cells.seq_pos_get(sequence);
        while (!held.empty() &&
               llama_hparams::is_masked_swa(cache.n_swa, cache.swa_type, held.begin()->first,
                                            held.rbegin()->first)) {
            remove_rows(cache, sequence, 0, held.begin()->first + 1);
        }
    }
}

// llama.cpp attends up to the highest in its set of used cells. It also searches for room from the
// first cell on, if that set is smaller than the place where it was told to start. So the set that
// it is shown has every cell up to the highest of the sequences.
Focus::Focus(const llama_context *context, const llama_seq_id *of_tokens, size_t count) {
    const Sequences sequences = set_of(of_tokens, count);
    const Parts parts(context);
    for (llama_kv_cache *cache : {parts.rows, parts.window}) {
        if (!cache) {
            continue;
        }
        llama_kv_cells &cells = cells_of(*cache);
        CellIndex &index = CellIndex::of(*cache);
        Narrowed narrowed{cache, cache->n_pad, -1, rows_of_all(*cache), {}};
        for (uint32_t sequence = 0; sequence < cache->n_seq_max; sequence++) {
            if (sequences[sequence]) {
                narrowed.ends.emplace_back(sequence, cells.seq_pos_max(sequence));
            }
        }
        const std::vector<uint32_t> first_free = index.free_cells(1);
        cache->v_heads[0] = first_free.empty() ? 0 : first_free[0];
        // An indexer's cache must show as many cells as the rows do.
        if (Indexer *indexer = Indexer::of(*cache)) {
            indexer->catch_up();
            caches.push_back(std::move(narrowed));
            continue;
        }
        const_cast<uint32_t &>(cache->n_pad) = padding_for(*cache, narrowed.ends.size(), count);
        const uint32_t end = index.end_of(sequences);
        if (end + CellIndex::PAGE <= cells.used_max_p1()) {
            narrowed.shown = end;
            fill_up_to(index.shown, end);
            std::swap(cells.used, index.shown);
        }
        caches.push_back(std::move(narrowed));
    }
}

Focus::~Focus() {
    for (auto &[cache, padding, shown, rows, ends] : caches) {
        llama_kv_cells &cells = cells_of(*cache);
        CellIndex &index = CellIndex::of(*cache);
        const_cast<uint32_t &>(cache->n_pad) = padding;
        if (shown >= 0) {
            std::swap(cells.used, index.shown);
            index.shown.erase(index.shown.lower_bound(shown), index.shown.end());
            if (static_cast<int64_t>(index.shown.size()) != shown) {
                index.shown.clear();
            }
        }
        for (const auto &[sequence, last] : ends) {
            const auto &held = cells.seq_pos_get(sequence);
            for (auto row = held.rbegin(); row != held.rend() && row->first > last; row++, rows++) {
                cells.used.insert(row->second);
                index.touch(row->second);
            }
        }
        // A window has moved on within the step, and llama.cpp has freed some of its cells.
        if (rows != rows_of_all(*cache)) {
            for (auto cell = cells.used.begin(); shown >= 0 && cell != cells.used.end();) {
                cell = cells.is_empty(*cell) ? cells.used.erase(cell) : std::next(cell);
            }
            index.touch_all();
        }
    }
}
