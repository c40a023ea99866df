// Saves and loads sequences' state: rows by their positions, and the rest whole.
//
// Rows have the format that llama.cpp gives one sequence of one cache:
//   a count of streams, which is 1, and a count of rows;
//   for each row its position, a count of owners, which is 1, perhaps an extension, and an owner;
//   whether the values are transposed, the count of layers, and the two sizes of rotation;
//   for each plane its type, the size of a cell, and its bytes.
// llama.cpp's own code for it takes only whole sequences, and scans every cell several times.

#include "packing.h"
#include "shim.h"
#include "transfers.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace {

// Only measures while `out` is null.
struct Writer {
    uint8_t *out;
    size_t size = 0;

    uint8_t *skip(size_t bytes) {
        size += bytes;
        return out ? out + size - bytes : nullptr;
    }

    template <typename Value> void fixed(Value value) {
        if (uint8_t *place = skip(sizeof value)) {
            std::memcpy(place, &value, sizeof value);
        }
    }
};

// Throws at whatever is not this cache's.
struct Reader {
    const uint8_t *next;
    size_t left;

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

    static void require(bool holds) {
        if (!holds) {
            throw std::runtime_error("foreign rows");
        }
    }
};

// Writes or reads all that follows the positions. Returns each plane with the place of its bytes.
template <typename Stream> auto pass_planes(Stream &stream, llama_kv_cache &cache, size_t rows) {
    for (uint32_t value : {uint32_t{cache.v_trans}, static_cast<uint32_t>(cache.layers.size()),
                           cache.n_rot_k, cache.n_rot_v}) {
        stream.fixed(value);
    }
    std::vector<std::pair<Plane, decltype(stream.skip(0))>> planes;
    for (const Plane &plane : planes_of(cache)) {
        stream.fixed(static_cast<int32_t>(plane.tensor->type));
        if (plane.is_transposed) {
            stream.fixed(static_cast<uint32_t>(plane.cell_bytes));
            stream.fixed(static_cast<uint32_t>(plane.lanes));
        } else {
            stream.fixed(static_cast<uint64_t>(plane.cell_bytes));
        }
        planes.emplace_back(plane, stream.skip(rows * plane.row_bytes()));
    }
    return planes;
}

size_t saved_size(llama_kv_cache &cache, size_t rows) {
    Writer writer{nullptr};
    writer.skip(8 + rows * (12 + (cache.has_cell_ext() ? sizeof(llama_kv_cell_ext) : 0)));
    pass_planes(writer, cache, rows);
    return writer.size;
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

struct Row {
    llama_pos position;
    llama_kv_cell_ext extension;
    uint32_t index;
};

// Those of `count` saved rows that lie in the span, and that the sequence lacks.
std::vector<Row> read_missing(Reader &reader, llama_kv_cache &cache, lw_span span, uint32_t count) {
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
    Reader::require(in_span >= span.end - span.start);
    return missing;
}

void load(llama_kv_cache &cache, lw_span span, Reader reader) {
    reader.fixed(uint32_t{1});
    const uint32_t count = reader.read<uint32_t>();
    const std::vector<Row> missing = read_missing(reader, cache, span, count);
    const auto planes = pass_planes(reader, cache, count);

    drop_rows_behind_windows(cache);
    llama_kv_cells &cells = cells_of(cache);
    Reader::require(cells.get_used() + missing.size() <= cells.size());
    std::vector<Place> places;
    uint32_t cell = 0;
    for (const Row &row : missing) {
        while (!cells.is_empty(cell)) {
            cell++;
        }
        cells.pos_set(cell, row.position);
        cells.ext_set(cell, row.extension);
        cells.seq_add(cell, span.sequence);
        places.push_back({cell, row.index});
    }
    for (const auto &[plane, bytes] : planes) {
        upload(plane, places, bytes, count);
    }
}

llama_kv_cache &cache_of(const llama_context *context, lw_cache which) {
    const Parts parts(context);
    return which == LW_WINDOW ? *parts.window : *parts.rows;
}

// All that is not rows.
llama_state_seq_flags checkpoint_flags(const Parts &parts) {
    return parts.rows ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0;
}

void count_checkpoint(const Parts &parts) {
    for (const ggml_tensor *tensor : parts.recurrent_tensors()) {
        count_copy(tensor, tensor->nb[1]);
    }
}

} // namespace

extern "C" {

uint32_t lw_rows_used(const llama_context *context) noexcept {
    return cells_of(cache_of(context, LW_ROWS)).get_used();
}

void lw_rows_share(llama_context *context, llama_seq_id from, llama_seq_id to,
                   llama_pos end) noexcept {
    cache_of(context, LW_ROWS).seq_cp(from, to, 0, end);
}

// Drops the sequence's rows outside the span.
void lw_rows_keep(llama_context *context, lw_cache which, lw_span span) noexcept {
    cache_of(context, which).seq_rm(span.sequence, span.end, -1);
    if (span.start > 0) {
        cache_of(context, which).seq_rm(span.sequence, 0, span.start);
    }
}

// Returns their size, and writes them unless `out` is null.
size_t lw_rows_save(llama_context *context, lw_cache which, lw_span span, uint8_t *out) noexcept {
    llama_kv_cache &cache = cache_of(context, which);
    std::vector<Place> places = places_of(cache, span);
    if (!out) {
        return saved_size(cache, places.size());
    }
    prepare_to_fill(out, saved_size(cache, places.size()));
    Writer writer{out};
    writer.fixed(uint32_t{1});
    writer.fixed(static_cast<uint32_t>(places.size()));
    for (const Place &place : places) {
        writer.fixed(cells_of(cache).pos_get(place.cell));
        writer.fixed(uint32_t{1});
        if (cache.has_cell_ext()) {
            writer.fixed(cells_of(cache).ext_get(place.cell));
        }
        writer.fixed(llama_seq_id{0});
    }
    std::sort(places.begin(), places.end(), [](Place a, Place b) { return a.cell < b.cell; });
    for (const auto &[plane, bytes] : pass_planes(writer, cache, places.size())) {
        download(plane, places, bytes, places.size());
    }
    return writer.size;
}

// Gives the sequence all the rows of the span, or changes nothing.
bool lw_rows_load(llama_context *context, lw_cache which, lw_span span, const uint8_t *data,
                  size_t size) noexcept {
    try {
        load(cache_of(context, which), span, {data, size});
        return true;
    } catch (const std::exception &) {
        return false;
    }
}

// Returns its size, and writes it unless `out` is null.
size_t lw_checkpoint_save(llama_context *context, llama_seq_id sequence, uint8_t *out,
                          size_t size) noexcept {
    const Parts parts(context);
    if (!out) {
        return llama_state_seq_get_size_ext(context, sequence, checkpoint_flags(parts));
    }
    prepare_to_fill(out, size);
    count_checkpoint(parts);
    return llama_state_seq_get_data_ext(context, out, size, sequence, checkpoint_flags(parts));
}

bool lw_checkpoint_load(llama_context *context, llama_seq_id sequence, const uint8_t *data,
                        size_t size) noexcept {
    const Parts parts(context);
    count_checkpoint(parts);
    return llama_state_seq_set_data_ext(context, data, size, sequence, checkpoint_flags(parts)) > 0;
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
