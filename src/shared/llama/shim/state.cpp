// Saves and loads sequences' state: rows by their positions, and the rest whole.
//
// Rows have the format that llama.cpp gives one sequence of one cache:
//   a count of streams, which is 1, and a count of rows;
//   for each row its position, a count of owners, which is 1, perhaps an extension, and an owner;
//   whether the values are transposed, the count of layers, and the two sizes of rotation;
//   for each plane its type, the size of a cell, and its bytes.
// llama.cpp's own code for it takes only whole sequences, and scans every cell several times.
//
// A head's rows may follow those of its target: a magic number, its identity, and the same format.

#include "cells.h"
#include "companion.h"
#include "shim.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace {

// What llama.cpp writes before a sequence's state.
constexpr uint32_t STATE_MAGIC = 0xaf143cd8;

struct Counter {
    size_t size = 0;

    template <typename Value> void fixed(Value value) { size += sizeof value; }
    void rows(const Plane &plane, size_t count) { size += count * plane.row_bytes(); }
};

struct Writer {
    Download &download;

    template <typename Value> void fixed(Value value) { download.write(&value, sizeof value); }
    void rows(const Plane &plane, size_t) { download.write_rows(plane); }
};

// Throws at whatever is not this cache's.
struct Reader {
    const uint8_t *next;
    size_t left;
    // Each with the place of its bytes.
    std::vector<std::pair<Plane, const uint8_t *>> planes = {};

    const uint8_t *skip(size_t bytes) {
        require(bytes <= left);
        left -= bytes;
        next += bytes;
        return next - bytes;
    }

    template <typename Value> Value read() {
        Value value;
        std::memcpy(&value, skip(sizeof value), sizeof value);
        return value;
    }

    template <typename Value> void fixed(Value value) { require(read<Value>() == value); }

    void rows(const Plane &plane, size_t count) {
        planes.emplace_back(plane, skip(count * plane.row_bytes()));
    }

    static void require(bool holds) {
        if (!holds) {
            throw std::runtime_error("foreign rows");
        }
    }
};

// Counts, writes or reads all that follows the positions.
template <typename Stream> void pass_planes(Stream &stream, llama_kv_cache &cache, size_t rows) {
    for (uint32_t value :
         {uint32_t{cache.v_trans}, static_cast<uint32_t>(key_planes_of(cache).size()),
          cache.n_rot_k, cache.n_rot_v}) {
        stream.fixed(value);
    }
    for (const Plane &plane : planes_of(cache)) {
        stream.fixed(static_cast<int32_t>(plane.tensor->type));
        if (plane.is_transposed) {
            stream.fixed(static_cast<uint32_t>(plane.cell_bytes));
            stream.fixed(static_cast<uint32_t>(plane.lanes));
        } else {
            stream.fixed(static_cast<uint64_t>(plane.cell_bytes));
        }
        stream.rows(plane, rows);
    }
}

size_t saved_size(llama_kv_cache &cache, size_t rows) {
    Counter counter{8 + rows * (12 + (cache.has_cell_ext() ? sizeof(llama_kv_cell_ext) : 0))};
    pass_planes(counter, cache, rows);
    return counter.size;
}

// By rising position.
std::vector<Place> places_of(llama_kv_cache &cache, lw_span span) {
    const auto &held = cells_of(cache).seq_pos_get(span.sequence);
    std::vector<Place> places;
    for (auto at = held.lower_bound({span.start, 0}); at != held.end() && at->first < span.end;
         at++) {
        places.push_back({at->second, static_cast<uint32_t>(places.size())});
    }
    return places;
}

void save(llama_kv_cache &cache, lw_span span, Download &download) {
    std::vector<Place> places = places_of(cache, span);
    const uint32_t count = places.size();
    Writer writer{download};
    writer.fixed(uint32_t{1});
    writer.fixed(count);
    for (const Place &place : places) {
        writer.fixed(cells_of(cache).pos_get(place.cell));
        writer.fixed(uint32_t{1});
        if (cache.has_cell_ext()) {
            writer.fixed(cells_of(cache).ext_get(place.cell));
        }
        writer.fixed(llama_seq_id{0});
    }
    std::sort(places.begin(), places.end(), [](Place a, Place b) { return a.cell < b.cell; });
    download.select(std::move(places));
    pass_planes(writer, cache, count);
}

enum class Gaps { REFUSED, ALLOWED };

struct Row {
    llama_pos position;
    llama_kv_cell_ext extension;
    uint32_t index;
};

// Those of `count` saved rows that lie in the span, and that the sequence lacks.
std::vector<Row> read_missing(Reader &reader, llama_kv_cache &cache, lw_span span, uint32_t count,
                              Gaps gaps) {
    const auto &held = cells_of(cache).seq_pos_get(span.sequence);
    std::vector<Row> missing;
    llama_pos in_span = 0;
    for (uint32_t index = 0; index < count; index++) {
        Row row{reader.read<llama_pos>(), {}, index};
        reader.fixed(uint32_t{1});
        if (cache.has_cell_ext()) {
            row.extension = reader.read<llama_kv_cell_ext>();
        }
        reader.read<llama_seq_id>();
        if (row.position >= span.start && row.position < span.end) {
            in_span++;
            const auto next = held.lower_bound({row.position, 0});
            if (next == held.end() || next->first != row.position) {
                missing.push_back(row);
            }
        }
    }
    Reader::require(gaps == Gaps::ALLOWED || in_span >= span.end - span.start);
    return missing;
}

void load(llama_context *context, llama_kv_cache &cache, lw_span span, Reader &reader, Gaps gaps) {
    reader.fixed(uint32_t{1});
    const uint32_t count = reader.read<uint32_t>();
    const std::vector<Row> missing = read_missing(reader, cache, span, count, gaps);
    pass_planes(reader, cache, count);

    drop_rows_behind_windows(cache);
    llama_kv_cells &cells = cells_of(cache);
    CellIndex &index = CellIndex::of(cache);
    const std::vector<uint32_t> room = index.free_cells(missing.size());
    Reader::require(room.size() == missing.size());
    std::vector<Place> places;
    for (const Row &row : missing) {
        const uint32_t cell = room[places.size()];
        cells.pos_set(cell, row.position);
        cells.ext_set(cell, row.extension);
        cells.seq_add(cell, span.sequence);
        index.touch(cell);
        places.push_back({cell, row.index});
    }
    note_changed_cells(cache);
    for (const auto &[plane, bytes] : reader.planes) {
        for (const Stretch &stretch : stretches_of(plane, places, count)) {
            queue_upload(context, stretch, bytes);
        }
    }
}

llama_kv_cache &cache_of(const llama_context *context, lw_cache which) {
    const Parts parts(context);
    return which == LW_WINDOW ? *parts.window : *parts.rows;
}

lw_span lagging(lw_span span, lw_head_rows head) {
    return {span.sequence, span.start - head.lag, span.end - head.lag};
}

// A head can do without any of its rows, so nothing here is a failure.
void load_head(lw_head_rows head, lw_span span, Reader reader) {
    try {
        reader.fixed(uint32_t{LW_HEAD_ROWS_MAGIC});
        reader.fixed(head.identity);
        load(head.context, cache_of(head.context, LW_ROWS), lagging(span, head), reader,
             Gaps::ALLOWED);
    } catch (const std::exception &) {
    }
}

// All that is not rows.
llama_state_seq_flags checkpoint_flags(const Parts &parts) {
    return parts.rows ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0;
}

lw_saved *start(const llama_context *context, std::shared_ptr<Download> download) {
    Companion::of(context).downloader->start(download);
    return new lw_saved{std::move(download)};
}

} // namespace

extern "C" {

uint32_t lw_rows_used(const llama_context *context) noexcept {
    return cells_of(cache_of(context, LW_ROWS)).get_used();
}

void lw_rows_share(llama_context *context, llama_seq_id from, llama_seq_id to,
                   llama_pos end) noexcept {
    cache_of(context, LW_ROWS).seq_cp(from, to, 0, end);
    CellIndex::of(cache_of(context, LW_ROWS)).touch_all();
    note_changed_cells(cache_of(context, LW_ROWS));
}

// Drops the sequence's rows outside the span.
void lw_rows_keep(llama_context *context, lw_cache which, lw_span span) noexcept {
    remove_rows(cache_of(context, which), span.sequence, span.end, INT32_MAX);
    remove_rows(cache_of(context, which), span.sequence, 0, span.start);
}

// Drops all of the sequence's state from this position on. Returns false if that cannot be done.
bool lw_truncate(llama_context *context, llama_seq_id sequence, llama_pos length) noexcept {
    const Parts parts(context);
    if (parts.is_opaque()) {
        return llama_memory_seq_rm(context->get_memory(), sequence, length, -1);
    }
    if (parts.recurrent && !parts.recurrent->seq_rm(sequence, length, -1)) {
        return false;
    }
    for (llama_kv_cache *cache : parts.own_caches()) {
        remove_rows(*cache, sequence, length, INT32_MAX);
    }
    return true;
}

// A step may be under way, unless it computes any of these rows or they are of a window.
lw_saved *lw_rows_save(llama_context *context, lw_cache which, lw_span span,
                       lw_head_rows head) noexcept {
    const auto download = std::make_shared<Download>();
    save(cache_of(context, which), span, *download);
    if (head.context) {
        // A download has a stream of its own, and the head may still be following the last step.
        head.context->synchronize();
        Writer writer{*download};
        writer.fixed(uint32_t{LW_HEAD_ROWS_MAGIC});
        writer.fixed(head.identity);
        save(cache_of(head.context, LW_ROWS), lagging(span, head), *download);
    }
    return start(context, download);
}

// Gives the sequence all the rows of the span, or changes nothing. The data must stay until the
// context and the head's have been synchronised.
bool lw_rows_load(llama_context *context, lw_cache which, lw_span span, lw_head_rows head,
                  const uint8_t *data, size_t size) noexcept {
    try {
        Reader reader{data, size};
        load(context, cache_of(context, which), span, reader, Gaps::REFUSED);
        if (head.context) {
            load_head(head, span, {reader.next, reader.left});
        }
        return true;
    } catch (const std::exception &) {
        return false;
    }
}

// No step may be under way, and the memory is not opaque.
lw_saved *lw_checkpoint_save(llama_context *context, llama_seq_id sequence) noexcept {
    // A tape may still be replaying, and a download has a stream of its own.
    context->synchronize();
    const auto download = std::make_shared<Download>();
    Writer writer{*download};
    writer.fixed(STATE_MAGIC);
    writer.fixed(sequence);
    context->state_seq_write_data(*download, sequence, checkpoint_flags(Parts(context)));
    return start(context, download);
}

bool lw_checkpoint_load(llama_context *context, llama_seq_id sequence, const uint8_t *data,
                        size_t size) noexcept {
    const Parts parts(context);
    for (const ggml_tensor *tensor : parts.recurrent_tensors()) {
        count_copy(tensor, tensor->nb[1]);
    }
    if (parts.window) {
        CellIndex::of(*parts.window).touch_all();
    }
    return llama_state_seq_set_data_ext(context, data, size, sequence, checkpoint_flags(parts)) > 0;
}

// The first layer is the last to go to a card.
bool lw_downloads_state(const llama_context *context) noexcept {
    return Companion::of(context).downloader->has_threads() && context->cparams.offload_kqv &&
           ggml_backend_dev_host_buffer_type(context->model.dev_layer(0));
}

// What saving all of it would come to. It is asked often, so it does not walk the rows.
size_t lw_state_bytes(llama_context *context, llama_seq_id sequence) noexcept {
    const Parts parts(context);
    if (!parts.rows) {
        return llama_state_seq_get_size(context, sequence);
    }
    const size_t rows = cells_of(*parts.rows).seq_pos_get(sequence).size();
    size_t bytes = saved_size(*parts.rows, rows);
    if (parts.window) {
        bytes += saved_size(*parts.window, std::min<size_t>(rows, parts.window->n_swa));
    }
    for (const ggml_tensor *tensor : parts.recurrent_tensors()) {
        bytes += rows > 0 ? tensor->nb[1] : 0;
    }
    return bytes;
}
}
