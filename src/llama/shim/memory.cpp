// Access to the full-attention part of a context's memory, by position.
//
// llama.h can only copy a range through a spare sequence. That sequence costs a whole window or
// recurrent state, and every copy drags that state along. Going to the attention cache itself
// costs neither. A memory class that is not listed here is left alone and reported as opaque.

#include "llama-cparams.h"
#include "llama-ext.h"
#include "llama-io.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-memory-recurrent.h"
#include "llama-model.h"
#include "shim.h"
#include "transfers.h"

#include <cstring>
#include <stdexcept>
#include <typeinfo>

namespace {

// A unified cache accepts this id whatever its n_seq_max, and gives it no memory of its own.
constexpr llama_seq_id SCRATCH = LLAMA_MAX_SEQ - 1;

// Subclasses keep further state, so only the exact class will do.
template <typename Memory> Memory *exactly(llama_memory_i *memory) {
    return memory && typeid(*memory) == typeid(Memory) ? static_cast<Memory *>(memory) : nullptr;
}

llama_kv_cache *full_attention(const llama_context *context) {
    llama_memory_i *memory = llama_get_memory(context);
    if (auto *windowed = exactly<llama_kv_cache_iswa>(memory)) {
        return windowed->get_base();
    }
    if (auto *hybrid = exactly<llama_memory_hybrid>(memory)) {
        return hybrid->get_mem_attn();
    }
    if (auto *both = exactly<llama_memory_hybrid_iswa>(memory)) {
        return both->get_mem_attn()->get_base();
    }
    return exactly<llama_kv_cache>(memory);
}

// Writes llama.cpp's own format, or only measures it when `out` is null.
//
// The format opens with a stream count and a cell count; then each cell has a position, a count of
// owners, perhaps an extension, and its owners. llama.cpp lists no owner for the scratch id but
// reads only cells that have exactly one, so this writer supplies it.
class RowWriter : public llama_io_write_i {
public:
    RowWriter(uint8_t *out, size_t capacity, bool has_extension)
        : out(out), capacity(capacity), fields_per_cell(has_extension ? 3 : 2) {}

    void write(const void *data, size_t size) override {
        const uint32_t one_owner = 1;
        const llama_seq_id owner = 0;
        const size_t field = fields++;
        if (field == 1) {
            std::memcpy(&cells, data, sizeof cells);
        }
        const bool in_cell = field >= 2 && field - 2 < cells * fields_per_cell;
        const size_t within = in_cell ? (field - 2) % fields_per_cell : 0;
        append(in_cell && within == 1 ? &one_owner : data, size);
        if (in_cell && within == fields_per_cell - 1) {
            append(&owner, sizeof owner);
        }
    }

    void write_tensor(ggml_tensor *tensor, size_t offset, size_t size) override {
        if (uint8_t *place = claim(size)) {
            transfers.add(tensor, offset, size, place);
        }
    }

    size_t n_bytes() override { return written; }

    Transfers transfers;

private:
    uint8_t *claim(size_t size) {
        if (out && size > capacity - written) {
            throw std::length_error("rows overflow their buffer");
        }
        written += size;
        return out ? out + written - size : nullptr;
    }

    void append(const void *data, size_t size) {
        if (uint8_t *place = claim(size)) {
            std::memcpy(place, data, size);
        }
    }

    uint8_t *out;
    size_t capacity;
    size_t fields_per_cell;
    size_t fields = 0;
    size_t written = 0;
    uint32_t cells = 0;
};

class RowReader : public llama_io_read_i {
public:
    RowReader(const uint8_t *data, size_t size) : data(data), total(size) {}

    void read(void *out, size_t size) override { std::memcpy(out, take(size), size); }

    void read_tensor(ggml_tensor *tensor, size_t offset, size_t size) override {
        transfers.add(tensor, offset, size, const_cast<uint8_t *>(take(size)));
    }

    size_t n_bytes() override { return taken; }

    Transfers transfers;

private:
    const uint8_t *take(size_t size) {
        if (size > total - taken) {
            throw std::length_error("rows end early");
        }
        taken += size;
        return data + taken - size;
    }

    const uint8_t *data;
    size_t total;
    size_t taken = 0;
};

// Null for the host's RAM.
const char *device_name(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    const bool on_host = !device || ggml_backend_buft_is_host(type) ||
                         ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ||
                         ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_ACCEL;
    return on_host ? nullptr : ggml_backend_dev_name(device);
}

} // namespace

extern "C" {

lw_layout lw_memory_layout(const llama_context *context) noexcept {
    llama_memory_i *memory = llama_get_memory(context);
    if (const llama_kv_cache *cache = full_attention(context)) {
        return cache == memory ? LW_PLAIN : LW_SPLIT;
    }
    return exactly<llama_memory_recurrent>(memory) ? LW_RECURRENT : LW_OPAQUE;
}

// Some architectures set this themselves, whatever the file says.
bool lw_is_causal(const llama_model *model) noexcept { return model->hparams.causal_attn; }

uint32_t lw_short_rope_cells(const llama_model *model) noexcept {
    const bool has_two =
        !model->layers.empty() && model->layers[0].rope_long && !model->layers[0].rope_freqs;
    return has_two ? model->hparams.n_ctx_orig_yarn : 0;
}

// Reports each kind of buffer with its device.
void lw_memory_usage(const llama_context *context, lw_usage_report report, void *target) noexcept {
    const llama_kv_cache *cache = full_attention(context);
    auto rows = cache ? cache->memory_breakdown() : std::map<ggml_backend_buffer_type_t, size_t>{};
    for (const auto &[type, bytes] : llama_get_memory_breakdown(context)) {
        report(target, device_name(type), bytes.model, bytes.context, rows[type], bytes.compute);
    }
}

// Reports the weights that one token reads: of an embedding next to nothing, and of a mixture only
// the experts that are used.
void lw_weights_read(const llama_model *model, lw_usage_report report, void *target) noexcept {
    const llama_hparams &sizes = model->hparams;
    for (const auto &[name, tensor] : model->tensors_by_name) {
        size_t bytes = ggml_nbytes(tensor);
        if (name.find("token_embd.weight") != name.npos && tensor != model->output) {
            bytes = 0;
        } else if (name.find("exps.") != name.npos && sizes.n_expert > 0) {
            bytes = bytes / sizes.n_expert * sizes.n_expert_used_max();
        }
        if (tensor->buffer) {
            report(target, device_name(ggml_backend_buffer_get_type(tensor->buffer)), bytes, 0, 0,
                   0);
        }
    }
}

// The functions below need a plain or split layout.

uint32_t lw_rows_used(const llama_context *context) noexcept {
    return full_attention(context)->get_cells(0).get_used();
}

void lw_rows_share(llama_context *context, llama_seq_id from, llama_seq_id to,
                   llama_pos end) noexcept {
    full_attention(context)->seq_cp(from, to, 0, end);
}

void lw_rows_truncate(llama_context *context, llama_seq_id sequence, llama_pos end) noexcept {
    full_attention(context)->seq_rm(sequence, end, -1);
}

// Returns the size of the rows, or zero if they do not fit in `out`.
size_t lw_rows_save(llama_context *context, llama_seq_id sequence, llama_pos start, llama_pos end,
                    uint8_t *out, size_t capacity) noexcept {
    llama_kv_cache *cache = full_attention(context);
    RowWriter writer(out, capacity, cache->has_cell_ext());
    size_t size = 0;
    cache->seq_cp(sequence, SCRATCH, start, end);
    try {
        cache->state_write(writer, SCRATCH);
        writer.transfers.download();
        size = writer.n_bytes();
    } catch (const std::exception &) {
    }
    cache->seq_rm(SCRATCH, -1, -1);
    return size;
}

// Gives `sequence` those of the saved rows that lie in [start, end), or changes nothing.
bool lw_rows_load(llama_context *context, llama_seq_id sequence, llama_pos start, llama_pos end,
                  const uint8_t *data, size_t size) noexcept {
    llama_kv_cache *cache = full_attention(context);
    RowReader reader(data, size);
    bool loaded = false;
    try {
        cache->state_read(reader, SCRATCH);
        reader.transfers.upload();
        const llama_pos first = cache->seq_pos_min(SCRATCH);
        loaded = first >= 0 && first <= start && cache->seq_pos_max(SCRATCH) >= end - 1;
    } catch (const std::exception &) {
    }
    if (loaded) {
        cache->seq_cp(SCRATCH, sequence, start, end);
    }
    cache->seq_rm(SCRATCH, -1, -1);
    return loaded;
}
}
