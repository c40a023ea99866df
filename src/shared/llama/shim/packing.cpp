#include "packing.h"
#include "cells.h"
#include "shim.h"
#include "transfers.h"

#include <algorithm>
#include <optional>

namespace {

// llama.cpp rounds a step's cells up to this, so fewer cost next to nothing.
constexpr uint32_t PADDING = 256;
// A step may attend over this fraction more than its own cells before any row is moved.
constexpr uint32_t TOLERATED_SHARE = 16;
// Each copy makes the host wait, on Vulkan for tens of microseconds. Replies that were decoded
// together lie in runs of one cell, which cost more to move than to attend over.
constexpr size_t COPIES_IN_A_STEP = 1024;
constexpr size_t SHORTEST_RUN = 16;
// On a card, it is the host's bookkeeping for the rows that takes the time.
constexpr size_t MOST_ROWS_ON_A_CARD = 8192;

using Cells = std::vector<uint32_t>;

struct Allowance {
    size_t rows;
    // Of neighbouring cells. Each takes a copy for each plane.
    size_t runs;
};

enum Kind { FREE, RUNNING, IDLE };

// Finds cells of one kind that lie in runs, and looks only into the pages that may have some.
struct Finder {
    llama_kv_cache &cache;
    const Sequences &running;
    size_t shortest_run;

    // At most `limit`, by rising place. Running rows are found from the top, since the highest are
    // those that a step pays for.
    Cells find(Kind kind, uint32_t begin, uint32_t end, size_t limit) const {
        const std::vector<CellIndex::Page> &pages = CellIndex::of(cache).pages();
        Cells found;
        size_t run = 0;
        const auto end_run = [&] { found.resize(found.size() - (run < shortest_run ? run : 0)); };
        for (uint32_t passed = 0; begin + passed < end; passed++) {
            const uint32_t cell = kind == RUNNING ? end - 1 - passed : begin + passed;
            if (found.size() >= limit && run >= shortest_run) {
                break;
            }
            if (kind_of(cell) == kind) {
                found.push_back(cell);
                run++;
                continue;
            }
            end_run();
            run = 0;
            if (!may_have(pages[cell / CellIndex::PAGE], kind)) {
                const uint32_t within = cell % CellIndex::PAGE;
                passed += kind == RUNNING ? within : CellIndex::PAGE - 1 - within;
            }
        }
        end_run();
        found.resize(std::min(found.size(), limit));
        std::sort(found.begin(), found.end());
        return found;
    }

    Kind kind_of(uint32_t cell) const {
        const llama_kv_cells &cells = cells_of(cache);
        if (cells.is_empty(cell)) {
            return FREE;
        }
        return (cells.seq_get_all(cell) & running).any() ? RUNNING : IDLE;
    }

    bool may_have(const CellIndex::Page &page, Kind kind) const {
        if (kind == IDLE) {
            return (page.all & running).none() && (page.any & ~running).any();
        }
        return kind == FREE ? page.used < CellIndex::PAGE : (page.any & running).any();
    }
};

// llama.cpp's own functions for this would try each of 256 possible owners three times.
void move_owners(llama_kv_cache &cache, uint32_t from, uint32_t to) {
    llama_kv_cells &cells = cells_of(cache);
    const Sequences owners = cells.seq_get_all(from);
    cells.pos_set(to, cells.pos_get(from));
    cells.ext_set(to, cells.ext_get(from));
    for (uint32_t sequence = 0; !cells.is_empty(from); sequence++) {
        if (owners[sequence]) {
            cells.seq_add(to, sequence);
            cells.seq_rm(from, sequence);
        }
    }
    CellIndex &index = CellIndex::of(cache);
    index.touch(from);
    index.touch(to);
    note_changed_cells(cache);
}

// Moves the rows in `from` to `to`, in order, as far as the shorter goes. Returns how many it
// moved.
size_t move_rows(llama_kv_cache &cache, const Cells &from, const Cells &to, Allowance &allowance) {
    const std::vector<Plane> planes = planes_of(cache);
    const size_t count = std::min({from.size(), to.size(), allowance.rows});
    size_t moved = 0;
    for (size_t length; moved < count && allowance.runs > 0; moved += length, allowance.runs--) {
        length = 1;
        while (moved + length < count && from[moved + length] == from[moved] + length &&
               to[moved + length] == to[moved] + length) {
            length++;
        }
        for (const Plane &plane : planes) {
            move_cells(plane, from[moved], to[moved], length);
        }
    }
    allowance.rows -= moved;
    for (size_t at = 0; at < moved; at++) {
        move_owners(cache, from[at], to[at]);
    }
    return moved;
}

// Brings the rows of `running` below the boundary, and the others above it. Returns whether it
// moved any.
bool sort_out(const Finder &finder, uint32_t boundary, Allowance allowance) {
    llama_kv_cache &cache = finder.cache;
    const uint32_t size = cells_of(cache).size();
    const size_t allowed_rows = allowance.rows;
    // Each way frees the cells that the other needs.
    for (size_t moved = 1; moved > 0 && allowance.rows > 0;) {
        Cells strays = finder.find(RUNNING, boundary, size, allowance.rows);
        Allowance up = {strays.empty() ? allowance.rows : allowance.rows / 2, allowance.runs / 2};
        const size_t runs_up = up.runs;
        const Cells idle = finder.find(IDLE, 0, boundary, up.rows);
        moved = move_rows(cache, idle, finder.find(FREE, boundary, size, idle.size()), up);
        allowance = {allowance.rows - moved, allowance.runs - (runs_up - up.runs)};
        const Cells room = finder.find(FREE, 0, boundary, std::min(strays.size(), allowance.rows));
        strays.erase(strays.begin(), strays.end() - room.size());
        moved += move_rows(cache, strays, room, allowance);
    }
    return allowance.rows < allowed_rows;
}

// The place below which the running rows should lie, unless they lie well enough.
std::optional<uint32_t> boundary_for(llama_kv_cache &cache, const Sequences &running,
                                     uint32_t incoming) {
    // Attention then reads only the cells that the indexer picks.
    if (Indexer::of(cache)) {
        return std::nullopt;
    }
    const llama_kv_cells &cells = cells_of(cache);
    CellIndex &index = CellIndex::of(cache);
    const auto is_tolerable = [&](uint32_t span, uint32_t own) {
        return span <= own + incoming + PADDING + own / TOLERATED_SHARE;
    };
    const Cells room = index.free_cells(incoming);
    const uint32_t span = std::max(index.end_of(running), room.empty() ? 0 : room.back() + 1);
    size_t longest = 0;
    for (uint32_t sequence = 0; sequence < cache.n_seq_max; sequence++) {
        longest = std::max(longest, running[sequence] ? cells.seq_pos_get(sequence).size() : 0);
    }
    // This spares most steps the count.
    if (is_tolerable(span, longest)) {
        return std::nullopt;
    }
    const uint32_t own = index.count_of(running);
    if (is_tolerable(span, own)) {
        return std::nullopt;
    }
    return own + std::min(incoming + PADDING, cells.size() - cells.get_used());
}

Allowance allowance_for(const llama_kv_cache &cache, uint32_t incoming, size_t max_bytes) {
    const std::vector<Plane> planes = planes_of(cache);
    size_t row_bytes = 1;
    bool stays_on_cards = true;
    for (const Plane &plane : planes) {
        row_bytes += plane.row_bytes();
        stays_on_cards &=
            !plane.is_transposed && !ggml_backend_buffer_is_host(plane.tensor->buffer);
    }
    size_t rows = max_bytes / row_bytes;
    if (stays_on_cards) {
        rows = std::min(rows * CARD_SPEEDUP, MOST_ROWS_ON_A_CARD);
    }
    // It must keep up with the step itself, whatever that comes to.
    return {std::max<size_t>(rows, 2 * incoming),
            std::max<size_t>(COPIES_IN_A_STEP / (planes.size() + 1), 8)};
}

} // namespace

void pack_below(llama_kv_cache &cache, uint32_t size) {
    sort_out({cache, Sequences().set(), 1}, size, {SIZE_MAX, SIZE_MAX});
}

extern "C" {

// Whether a step of `incoming` tokens would attend over many rows of other sequences.
bool lw_is_scattered(llama_context *context, const llama_seq_id *running, size_t count,
                     uint32_t incoming) noexcept {
    bool is_scattered = false;
    for (llama_kv_cache *cache : Parts(context).own_caches()) {
        drop_rows_behind_windows(*cache);
        is_scattered |= boundary_for(*cache, set_of(running, count), incoming).has_value();
    }
    return is_scattered;
}

// It moves about `max_bytes` at most, so it may take several steps to finish. Returns whether it
// found any row to move.
bool lw_pack(llama_context *context, const llama_seq_id *running, size_t count, uint32_t incoming,
             size_t max_bytes) noexcept {
    // An MTP head may still be computing.
    context->synchronize();
    const Sequences sequences = set_of(running, count);
    bool has_moved = false;
    for (llama_kv_cache *cache : Parts(context).own_caches()) {
        if (const auto boundary = boundary_for(*cache, sequences, incoming)) {
            has_moved |= sort_out({*cache, sequences, SHORTEST_RUN}, *boundary,
                                  allowance_for(*cache, incoming, max_bytes));
        }
    }
    return has_moved;
}
}
