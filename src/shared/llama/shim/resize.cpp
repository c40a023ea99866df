// Resizes a context in place.
//
// Each tensor gets a buffer of its own, and is moved to a larger one within its device. So growth
// needs room for one more tensor and not for a second cache, and steps may run between two moves.
// Only when every tensor has its room does the context change its size, which cannot fail.

#include "cells.h"
#include "companion.h"
#include "packing.h"
#include "shim.h"
#include "transfers.h"

#include <algorithm>
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace {

using Buffers = std::vector<std::pair<ggml_context_ptr, ggml_backend_buffer_ptr>>;
using Params = llama_context_params;

// On a card, each takes half a millisecond for its buffers alone.
constexpr size_t MOVES_IN_A_STEP = 32;

// A tensor of KV or of recurrent state, and what is to become of it.
struct Move {
    ggml_tensor *tensor;
    // A cache also keeps a view of all of it.
    ggml_tensor *view;
    // llama.cpp frees and counts these. One that has no ggml context is a single tensor's.
    Buffers *buffers;
    ggml_backend_buffer_type_t memory;
    int64_t rows;
    // Those after these hold nothing.
    size_t live_bytes;
};

ggml_tensor with_rows(ggml_tensor tensor, int64_t rows) {
    tensor.ne[1] = rows;
    tensor.nb[2] = tensor.nb[3] = tensor.nb[1] * rows;
    return tensor;
}

size_t bytes_for(const Move &move, int64_t rows) {
    const ggml_tensor sized = with_rows(*move.tensor, rows);
    return GGML_PAD(ggml_backend_buft_get_alloc_size(move.memory, &sized),
                    ggml_backend_buft_get_alignment(move.memory));
}

Buffers::iterator own_buffer(Buffers &buffers, const ggml_tensor *tensor) {
    return std::find_if(buffers.begin(), buffers.end(), [&](const auto &entry) {
        return !entry.first && entry.second.get() == tensor->buffer;
    });
}

size_t room_of(const Move &move) {
    const bool is_alone = own_buffer(*move.buffers, move.tensor) != move.buffers->end();
    return is_alone ? move.tensor->buffer->size : bytes_for(move, move.tensor->ne[1]);
}

uint32_t batch_of(const Params &params) { return std::min(params.n_ctx, params.n_batch); }
uint32_t ubatch_of(const Params &params) { return std::min(batch_of(params), params.n_ubatch); }

// As llama.cpp sizes it in a new context, so that a plan holds.
uint32_t cells_for(const Parts &parts, const llama_kv_cache &cache, const Params &params) {
    const uint32_t windows = cache.n_swa * params.n_seq_max + ubatch_of(params);
    return &cache == parts.window ? GGML_PAD(std::min(params.n_ctx, windows), 256) : params.n_ctx;
}

std::vector<Move> moves_for(const llama_context *context, const Params &params) {
    const auto memory_of = [&](int layer) {
        return params.offload_kqv ? ggml_backend_dev_buffer_type(context->model.dev_layer(layer))
                                  : ggml_backend_cpu_buffer_type();
    };
    const Parts parts(context);
    std::vector<Move> moves;
    std::vector<std::pair<llama_kv_cache *, uint32_t>> caches;
    for (llama_kv_cache *cache : parts.own_caches()) {
        const uint32_t used = cells_of(*cache).used_max_p1();
        caches.emplace_back(cache, used);
        if (const Indexer *indexer = Indexer::of(*cache)) {
            caches.emplace_back(&indexer->cache(), used);
        }
    }
    for (const auto &entry : caches) {
        llama_kv_cache *const cache = entry.first;
        const uint32_t used = entry.second;
        const auto add = [&](int layer, ggml_tensor *tensor, ggml_tensor *view, uint32_t live) {
            moves.push_back({tensor, view, &cache->ctxs_bufs, memory_of(layer),
                             cells_for(parts, *cache, params), live * tensor->nb[1]});
        };
        for (const auto &layer : cache->layers) {
            add(layer.il, layer.k, layer.k_stream[0], used);
            if (layer.v) {
                add(layer.il, layer.v, layer.v_stream[0], cache->v_trans ? layer.v->ne[1] : used);
            }
        }
    }
    llama_memory_recurrent *state = parts.recurrent;
    for (size_t layer = 0; state && layer < state->r_l.size(); layer++) {
        for (ggml_tensor *tensor : {state->r_l[layer], state->s_l[layer], state->p_l[layer]}) {
            if (tensor && !ggml_is_empty(tensor)) {
                moves.push_back({tensor, nullptr, &state->ctxs_bufs, memory_of(layer),
                                 params.n_seq_max, ggml_nbytes(tensor)});
            }
        }
    }
    return moves;
}

// The buffer that llama.cpp made for all of them goes when the last has left it.
void release_if_unused(Buffers &buffers, ggml_backend_buffer_type_t memory) {
    for (auto &[tensors, buffer] : buffers) {
        if (!tensors || buffer->buft != memory) {
            continue;
        }
        std::vector<ggml_tensor *> left;
        for (ggml_tensor *tensor = ggml_get_first_tensor(tensors.get()); tensor;
             tensor = ggml_get_next_tensor(tensors.get(), tensor)) {
            if (own_buffer(buffers, tensor) == buffers.end()) {
                left.push_back(tensor);
            }
        }
        if (std::all_of(left.begin(), left.end(), ggml_is_empty)) {
            buffer.reset(ggml_backend_buft_alloc_buffer(memory, 0));
            for (ggml_tensor *tensor : left) {
                tensor->buffer = buffer.get();
            }
        }
    }
}

// Moves the tensor, as it is, to a buffer of this size. Returns false if that is refused.
bool rehouse(const Move &move, size_t bytes) {
    ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(move.memory, bytes));
    if (!buffer) {
        return false;
    }
    if (ggml_backend_buft_is_host(move.memory)) {
        prepare_to_fill(ggml_backend_buffer_get_base(buffer.get()), bytes);
    }
    // Attention reads free cells too, and a NaN there would spread.
    ggml_backend_buffer_clear(buffer.get(), 0);
    ggml_tensor moved = *move.tensor;
    moved.buffer = nullptr;
    moved.data = nullptr;
    ggml_backend_tensor_alloc(buffer.get(), &moved, ggml_backend_buffer_get_base(buffer.get()));
    copy_bytes(move.tensor, 0, &moved, 0, std::min(move.live_bytes, ggml_nbytes(&moved)));

    const Buffers::iterator own = own_buffer(*move.buffers, move.tensor);
    const ggml_backend_buffer_type_t left = move.tensor->buffer->buft;
    *move.tensor = moved;
    if (move.view) {
        move.view->buffer = moved.buffer;
        move.view->data = moved.data;
    }
    if (own != move.buffers->end()) {
        own->second = std::move(buffer);
    } else {
        move.buffers->emplace_back(nullptr, std::move(buffer));
        release_if_unused(*move.buffers, left);
    }
    return true;
}

void set_rows(const Move &move) {
    for (ggml_tensor *tensor : {move.tensor, move.view}) {
        if (tensor) {
            *tensor = with_rows(*tensor, move.rows);
        }
    }
}

// Its tensors must have room, and get their new sizes afterwards.
void resize_cache(llama_kv_cache &cache, uint32_t size, const Params &params) {
    const_cast<uint32_t &>(cache.n_seq_max) = params.n_seq_max;
    llama_kv_cells &cells = cells_of(cache);
    if (size == cells.size()) {
        return;
    }
    drop_rows_behind_windows(cache);
    // Only a head can have too many, with the rows of its drafts. It does without.
    if (cells.get_used() > size) {
        cache.clear(false);
        CellIndex::of(cache).touch_all();
    }
    if (cells.used_max_p1() > size) {
        pack_below(cache, size);
    }
    // The lanes of transposed values are as far apart as the cache is long.
    std::vector<Place> places(cache.v_trans ? cells.used_max_p1() : 0);
    for (uint32_t cell = 0; cell < places.size(); cell++) {
        places[cell] = {cell, cell};
    }
    for (const Plane &plane : planes_of(cache)) {
        if (plane.is_transposed) {
            std::vector<uint8_t> lanes(places.size() * plane.row_bytes());
            for (const Stretch &stretch : stretches_of(plane, places, places.size())) {
                download(stretch, lanes.data());
            }
            *plane.tensor = with_rows(*plane.tensor, size);
            for (const Stretch &stretch : stretches_of(plane, places, places.size())) {
                upload(stretch, lanes.data());
            }
        }
    }
    cells.pos.resize(size, -1);
    cells.ext.resize(size);
    cells.shift.resize(size);
    cells.seq.resize(size);
    cache.v_heads[0] = 0;
}

// Sequences' states on the host, while their places in the context change.
class SetAside {
public:
    explicit SetAside(llama_context *context) : context(context) {}

    void add(llama_seq_id sequence) {
        const std::unique_ptr<lw_saved> saved(lw_checkpoint_save(context, sequence));
        saved->download->read().wait();
        states.emplace_back(sequence, saved->download);
    }

    void put_back() {
        for (const auto &[sequence, state] : states) {
            GGML_ASSERT(lw_checkpoint_load(context, sequence, state->bytes(), state->n_bytes()));
        }
    }

private:
    llama_context *context;
    std::vector<std::pair<llama_seq_id, std::shared_ptr<Download>>> states;
};

// Only the states below the new size stay where they are.
void resize_recurrent(llama_memory_recurrent &state, uint32_t size, SetAside &aside) {
    for (uint32_t sequence = 0; size != state.size && sequence < state.size; sequence++) {
        const int32_t cell = state.cells[sequence].tail;
        if (cell >= 0 && std::max(cell, state.cells[cell].src) >= static_cast<int32_t>(size)) {
            aside.add(sequence);
            state.seq_rm(sequence, -1, -1);
        }
    }
    state.cells.resize(size);
    state.rs_idx.resize(size);
    state.head = 0;
    state.size = const_cast<uint32_t &>(state.n_seq_max) = size;
}

void set_params(llama_context *context, const Params &params) {
    llama_cparams &own = context->cparams;
    own.n_ctx = own.n_ctx_seq = params.n_ctx;
    own.n_seq_max = params.n_seq_max;
    own.n_batch = batch_of(params);
    own.n_ubatch = ubatch_of(params);
    own.n_outputs_max = params.n_outputs_max;
    own.offload_kqv = params.offload_kqv;
    context->output_ids.assign(own.n_batch, -1);
    lw_release_compute(context);
}

// The host's compute buffer has the mask, with a place for each cell and each token of a pass.
bool has_pinned_for(const llama_context *context, const Params &params) {
    const llama_cparams &now = context->cparams;
    const auto &memory = Companion::of(context).host_compute;
    if (!memory || params.n_ctx <= now.n_ctx) {
        return true;
    }
    const size_t places =
        size_t{params.n_ctx} * ubatch_of(params) - size_t{now.n_ctx} * now.n_ubatch;
    const size_t masks = ggml_backend_sched_get_n_copies(context->sched.get());
    return memory->prepare_for(places * masks * (now.flash_attn ? 2 : 4));
}

} // namespace

extern "C" {

// Goes on towards the size and the place that `params` give, and returns after it has filled about
// `max_bytes` of new buffers. Unless it is then resized, it has its old size and all its sequences.
// Resizing it to that size gives back what a growth that was broken off has taken. The memory must
// not be opaque.
lw_resizing lw_resize(llama_context *context, const Params *params, size_t max_bytes) noexcept {
    const llama_cparams &now = context->cparams;
    const bool is_changed = now.n_ctx != params->n_ctx || now.n_seq_max != params->n_seq_max ||
                            now.offload_kqv != params->offload_kqv;
    [[maybe_unused]] const bool was_in_ram = !now.offload_kqv;
    // An MTP head may still be computing.
    context->synchronize();
    const Parts parts(context);
    lw_forget_graphs(context);
    const bool has_pinned = has_pinned_for(context, *params);
    const bool is_gradual = max_bytes != SIZE_MAX;
    size_t filled = 0;
    for (const Move &move : moves_for(context, *params)) {
        const size_t bytes = bytes_for(move, std::max(move.rows, move.tensor->ne[1]));
        if (move.tensor->buffer->buft == move.memory && room_of(move) >= bytes) {
            continue;
        }
        if (filled >= max_bytes && is_gradual) {
            return LW_UNFINISHED;
        }
        const bool was_on_host = ggml_backend_buffer_is_host(move.tensor->buffer);
        if (!rehouse(move, bytes)) {
            return LW_REFUSED;
        }
        const bool stays_on_card = !was_on_host && !ggml_backend_buft_is_host(move.memory);
        filled +=
            stays_on_card ? std::max(bytes / CARD_SPEEDUP, max_bytes / MOVES_IN_A_STEP) : bytes;
    }
    // New compute buffers are enough for a step of their own.
    if (is_gradual && (filled > 0 || !has_pinned)) {
        return LW_UNFINISHED;
    }
    if (is_changed) {
        const std::vector<Move> moves = moves_for(context, *params);
        SetAside aside(context);
        if (parts.recurrent) {
            resize_recurrent(*parts.recurrent, params->n_seq_max, aside);
        }
        for (llama_kv_cache *cache : parts.own_caches()) {
            resize_cache(*cache, cells_for(parts, *cache, *params), *params);
            if (Indexer *indexer = Indexer::of(*cache)) {
                indexer->fall_behind();
                indexer->catch_up();
            }
        }
        std::for_each(moves.begin(), moves.end(), set_rows);
        set_params(context, *params);
        aside.put_back();
    }
    for (const Move &move : moves_for(context, *params)) {
        if (room_of(move) > bytes_for(move, move.rows)) {
            rehouse(move, bytes_for(move, move.rows));
        }
    }
#ifdef __GLIBC__
    // Tensors in RAM may be small enough for the heap, which would keep what they have left.
    const std::vector<Move> moves = moves_for(context, *params);
    const auto is_in_ram = [](const Move &move) { return ggml_backend_buft_is_host(move.memory); };
    if (was_in_ram || std::any_of(moves.begin(), moves.end(), is_in_ram)) {
        malloc_trim(0);
    }
#endif
    return LW_RESIZED;
}

bool lw_overlaps_passes(const llama_context *context) noexcept {
    return context->cparams.pipeline_parallel;
}

// It holds from the next time that the compute buffers are reserved.
void lw_overlap_passes(llama_context *context, bool overlaps) noexcept {
    context->cparams.pipeline_parallel = overlaps;
}

// A graph that is kept for the next step has the old addresses of the tensors.
void lw_forget_graphs(llama_context *context) noexcept {
    for (auto &graph : context->gf_res_prev) {
        if (graph) {
            graph->reset();
        }
    }
    context->gf_res_prev_active = nullptr;
}
}
