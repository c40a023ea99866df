#include "packing.h"
#include "shim.h"
#include "transfers.h"

#include <algorithm>
#include <utility>

namespace {

// llama.cpp rounds a step's cells up to this, so fewer cost next to nothing.
constexpr uint32_t PADDING = 256;
// A step may attend over this fraction more than its own cells before any row is moved.
constexpr uint32_t TOLERATED_SHARE = 16;
// Each copy makes the host wait, on Vulkan for tens of microseconds. Replies that were decoded
// together lie in runs of one cell, which cost more to move than to attend over.
constexpr size_t COPIES_IN_A_STEP = 1024;
constexpr size_t SHORTEST_RUN = 16;

using Cells = std::vector<uint32_t>;

struct Allowance {
    size_t rows;
    // Of neighbouring cells. Each takes a copy for each plane.
    size_t runs;
};

// Moves the rows in `from` to `to`, in order, as far as the shorter goes. Returns how many it
// moved.
size_t move_rows(llama_kv_cache &cache, Cells from, Cells to, Allowance &allowance) {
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
    from.resize(moved);
    to.resize(moved);
    llama_kv_cells &cells = cells_of(cache);
    cells.set(to, cells.cp(from));
    for (uint32_t cell : from) {
        cells.rm(cell);
    }
    return moved;
}

// Brings the rows of `running` below the boundary, and the others above it. Returns whether it
// moved any.
bool sort_out(llama_kv_cache &cache, const Sequences &running, uint32_t boundary,
              size_t shortest_run, Allowance allowance) {
    const llama_kv_cells &cells = cells_of(cache);
    const size_t allowed_rows = allowance.rows;
    const auto find = [&](uint32_t begin, uint32_t end, auto matches) {
        Cells found;
        for (uint32_t cell = begin, run = 0; cell <= end; cell++) {
            if (cell < end && matches(cell)) {
                found.push_back(cell);
                run++;
            } else {
                found.resize(found.size() - (run < shortest_run ? run : 0));
                run = 0;
            }
        }
        return found;
    };
    const auto is_free = [&](uint32_t cell) { return cells.is_empty(cell); };
    const auto runs = [&](uint32_t cell) { return (cells.seq_get_all(cell) & running).any(); };
    const auto idles = [&](uint32_t cell) { return !is_free(cell) && !runs(cell); };
    // Each way frees the cells that the other needs.
    for (size_t moved = 1; moved > 0;) {
        Cells strays = find(boundary, cells.size(), runs);
        Allowance up = {strays.empty() ? allowance.rows : allowance.rows / 2, allowance.runs / 2};
        const size_t runs_up = up.runs;
        moved =
            move_rows(cache, find(0, boundary, idles), find(boundary, cells.size(), is_free), up);
        allowance = {allowance.rows - moved, allowance.runs - (runs_up - up.runs)};
        // The highest are those that a step pays for.
        const Cells room = find(0, boundary, is_free);
        const size_t count = std::min({strays.size(), room.size(), allowance.rows});
        strays.erase(strays.begin(), strays.end() - count);
        moved += move_rows(cache, strays, room, allowance);
    }
    return allowance.rows < allowed_rows;
}

// Returns false if there is something to gain, and no move that gains it.
bool pack(llama_kv_cache &cache, const Sequences &running, uint32_t incoming, size_t max_bytes) {
    drop_rows_behind_windows(cache);
    const llama_kv_cells &cells = cells_of(cache);
    const uint32_t free = cells.size() - cells.get_used();
    bool has_idle = false;
    size_t longest = 0;
    for (uint32_t sequence = 0; sequence < cache.n_seq_max; sequence++) {
        const size_t length = cells.seq_pos_get(sequence).size();
        has_idle |= !running[sequence] && length > 0;
        longest = std::max(longest, running[sequence] ? length : 0);
    }
    const auto is_tolerable = [&](uint32_t span, uint32_t own) {
        return span <= own + incoming + PADDING + own / TOLERATED_SHARE;
    };
    // This spares most steps a look at every cell.
    if (is_tolerable(cells.used_max_p1(), has_idle ? longest : cells.get_used())) {
        return true;
    }
    uint32_t own = 0, span = 0;
    for (uint32_t cell = 0, placed = 0; cell < cells.size(); cell++) {
        const bool is_own = (cells.seq_get_all(cell) & running).any();
        own += is_own;
        if (is_own || (cells.is_empty(cell) && placed++ < incoming)) {
            span = cell + 1;
        }
    }
    if (is_tolerable(span, own)) {
        return true;
    }
    const std::vector<Plane> planes = planes_of(cache);
    size_t row_bytes = 1;
    for (const Plane &plane : planes) {
        row_bytes += plane.row_bytes();
    }
    // It must keep up with the step itself, whatever that comes to.
    const size_t rows = std::max<size_t>(max_bytes / row_bytes, 2 * incoming);
    return sort_out(cache, running, own + std::min(incoming + PADDING, free), SHORTEST_RUN,
                    {rows, std::max<size_t>(COPIES_IN_A_STEP / (planes.size() + 1), 8)});
}

} // namespace

void drop_rows_behind_windows(llama_kv_cache &cache) {
    llama_kv_cells &cells = cells_of(cache);
    for (uint32_t sequence = 0; cache.n_swa > 0 && sequence < cache.n_seq_max; sequence++) {
        const auto &held = cells.seq_pos_get(sequence);
        while (!held.empty() &&
               llama_hparams::is_masked_swa(cache.n_swa, cache.swa_type, held.begin()->first,
                                            held.rbegin()->first)) {
            cells.seq_rm(held.begin()->second, sequence);
        }
    }
}

void pack_below(llama_kv_cache &cache, uint32_t size) {
    sort_out(cache, Sequences().set(), size, 1, {SIZE_MAX, SIZE_MAX});
}

// llama.cpp takes the number of cells from its set of those in use, and from nothing else.
Focus::Focus(const llama_context *context, const Sequences &sequences) {
    const Parts parts(context);
    for (llama_kv_cache *cache : {parts.rows, parts.window}) {
        if (!cache) {
            continue;
        }
        llama_kv_cells &cells = cells_of(*cache);
        const uint32_t all = cells.used_max_p1();
        const bool has_holes = cells.get_used() < all;
        cache->v_heads[0] =
            has_holes ? std::find(cells.pos.begin(), cells.pos.end(), -1) - cells.pos.begin() : all;
        uint32_t span = all;
        while (span > 0 && (cells.seq_get_all(span - 1) & sequences).none()) {
            span--;
        }
        if (span + PADDING > all) {
            continue;
        }
        // A window may lose its highest cell during the step, so there one cannot stand for all.
        const auto end = cells.used.lower_bound(span);
        const bool needs_all = cache == parts.window || span == 0;
        std::set<uint32_t> shown(needs_all ? cells.used.begin() : std::prev(end), end);
        narrowed.emplace_back(cache, std::exchange(cells.used, std::move(shown)));
    }
}

Focus::~Focus() {
    for (auto &[cache, all] : narrowed) {
        llama_kv_cells &cells = cells_of(*cache);
        all.merge(cells.used);
        for (auto cell = all.begin(); cache->n_swa > 0 && cell != all.end();) {
            cell = cells.is_empty(*cell) ? all.erase(cell) : std::next(cell);
        }
        cells.used = std::move(all);
    }
}

extern "C" {

// Before a step of `incoming` tokens. It moves about `max_bytes` at most, so it may take several
// steps to finish. Returns false if the next step need not try.
bool lw_pack(llama_context *context, const llama_seq_id *running, size_t count, uint32_t incoming,
             size_t max_bytes) noexcept {
    // An MTP head may still be computing.
    context->synchronize();
    const Parts parts(context);
    bool is_hopeful = true;
    for (llama_kv_cache *cache : parts.own_caches()) {
        // A window is small, and so is soon searched.
        is_hopeful &=
            pack(*cache, set_of(running, count), incoming, max_bytes) || cache == parts.window;
    }
    return is_hopeful;
}

// `sequences` has each token's.
int32_t lw_decode(llama_context *context, const llama_batch *batch,
                  const llama_seq_id *sequences) noexcept {
    const Focus focus(context, set_of(sequences, batch->n_tokens));
    const int32_t status = llama_decode(context, *batch);
    llama_synchronize(context);
    return status;
}
}
