// What kind of memory a model has, and what it takes of each device.

#include "companion.h"
#include "experts.h"
#include "llama-ext.h"
#include "scratch.h"
#include "shim.h"
#include "streams.h"

#include <algorithm>

namespace {

// Null for the host's RAM.
const char *device_name(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    const bool on_host = !device || ggml_backend_buft_is_host(type) ||
                         ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ||
                         ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_ACCEL;
    return on_host ? nullptr : ggml_backend_dev_name(device);
}

// What a card's driver adds to the tensors of KV, each of which has a buffer of its own.
size_t kv_rounding(const llama_context *context, ggml_backend_dev_t card) {
    const Parts parts(context);
    std::vector<ggml_tensor *> tensors = parts.recurrent_tensors();
    for (const llama_kv_cache *cache : parts.own_caches()) {
        for (const Plane &plane : planes_of(*cache)) {
            tensors.push_back(plane.tensor);
        }
    }
    size_t bytes = 0;
    for (const ggml_tensor *tensor : tensors) {
        if (tensor->buffer && tensor->buffer->buft == ggml_backend_dev_buffer_type(card)) {
            bytes += rounding_bytes(ggml_nbytes(tensor));
        }
    }
    return bytes;
}

void report_experts(const llama_model &model, lw_usage_report report, void *target) {
    for (const ExpertCache *cache : expert_caches_of(&model)) {
        lw_usage on_card{};
        on_card.compute = cache->fixed_bytes();
        on_card.expert_cache = cache->figures().bytes;
        on_card.experts = cache->figures().expert_bytes;
        report(target, ggml_backend_dev_name(cache->card), on_card);
        lw_usage on_host{};
        on_host.overhead = cache->pinned_bytes();
        report(target, nullptr, on_host);
    }
}

// All that llama.cpp does not count.
void report_the_rest(const llama_context *context, lw_usage_report report, void *target) {
    const Companion &companion = Companion::of(context);
    if (companion.shortlist) {
        lw_usage usage{};
        usage.compute = companion.shortlist_bytes +
                        (companion.draft_vocabulary ? companion.draft_vocabulary->bytes() : 0);
        report(target, ggml_backend_dev_name(companion.shortlist->stream->device), usage);
    }
    if (companion.tape) {
        for (const auto &[memory, bytes] : companion.tape->held()) {
            lw_usage usage{};
            usage.compute = bytes;
            report(target, device_name(memory), usage);
        }
    }
    if (!companion.holds_reserves) {
        return;
    }
    report_experts(context->model, report, target);
    for (ggml_backend_t stream : context->backend_ptrs) {
        if (has_scratch_pool(stream->device)) {
            lw_usage usage{};
            usage.overhead = pooled_bytes(stream) + kv_rounding(context, stream->device);
            usage.reserve = context->model.hparams.no_alloc
                                ? full_reserve(stream->device, companion.scratch_bytes)
                                : held_reserve(stream->device);
            usage.overhead += usage.reserve;
            report(target, ggml_backend_dev_name(stream->device), usage);
        }
    }
    if (context->backend_buft.back() != ggml_backend_cpu_buffer_type()) {
        lw_usage usage{};
        usage.overhead = Downloader::pinned_bytes(Parts(context));
        usage.overhead += companion.host_compute ? companion.host_compute->unused_bytes() : 0;
        report(target, nullptr, usage);
    }
}

} // namespace

extern "C" {

lw_layout lw_memory_layout(const llama_context *context) noexcept {
    const Parts parts(context);
    if (!parts.rows) {
        return parts.recurrent ? LW_RECURRENT : LW_OPAQUE;
    }
    if (parts.recurrent) {
        return LW_SPLIT;
    }
    if (parts.window) {
        const bool slides =
            parts.window->swa_type == LLAMA_SWA_TYPE_STANDARD && parts.window->n_swa > 1;
        return slides ? LW_WINDOWED : LW_SPLIT;
    }
    return LW_PLAIN;
}

// Whatever the context's tier.
lw_memory_class lw_class_of_memory(const llama_context *context) noexcept {
    if (exactly<llama_memory_hybrid_idx>(context->get_memory())) {
        return LW_INDEXED_CLASS;
    }
    return Parts(context->get_memory()).is_opaque() ? LW_UNKNOWN_CLASS : LW_USUAL_CLASS;
}

// Vulkan cannot compute with a tensor that is larger than one of its buffers may be.
size_t lw_max_cells(const llama_context *context) noexcept {
    size_t cells = SIZE_MAX;
    if (const llama_kv_cache *cache = Parts(context).rows) {
        for (const Plane &plane : planes_of(*cache)) {
            const auto memory = ggml_backend_buffer_get_type(plane.tensor->buffer);
            cells = std::min(cells, ggml_backend_buft_get_max_size(memory) / plane.tensor->nb[1]);
        }
    }
    return cells;
}

uint32_t lw_max_outputs(const llama_context *context) noexcept {
    return context->cparams.n_outputs_max;
}

// Some architectures set this themselves, whatever the file says.
bool lw_is_causal(const llama_model *model) noexcept { return model->hparams.causal_attn; }

uint32_t lw_learned_positions(const llama_model *model) noexcept {
    return model->pos_embd ? model->hparams.n_ctx_train : 0;
}

uint32_t lw_short_rope_cells(const llama_model *model) noexcept {
    const bool has_two =
        !model->layers.empty() && model->layers[0].rope_long && !model->layers[0].rope_freqs;
    return has_two ? model->hparams.n_ctx_orig_yarn : 0;
}

// Reports each kind of buffer with its device.
void lw_memory_usage(const llama_context *context, lw_usage_report report, void *target) noexcept {
    const llama_kv_cache *cache = Parts(context).rows;
    auto rows = cache ? cache->memory_breakdown() : std::map<ggml_backend_buffer_type_t, size_t>{};
    if (const Indexer *indexer = cache ? Indexer::of(*cache) : nullptr) {
        for (const auto &[type, bytes] : indexer->cache().memory_breakdown()) {
            rows[type] += bytes;
        }
    }
    for (const auto &[type, bytes] : llama_get_memory_breakdown(context)) {
        report(target, device_name(type),
               {bytes.model, bytes.context, rows[type], bytes.compute, 0, 0, 0, 0});
    }
    report_the_rest(context, report, target);
}

// Reports the weights that one token reads: of an embedding next to nothing, and of a mixture only
// the experts that are used. Those that a card may cache count as the host's, and as `experts`.
void lw_weights_read(const llama_model *model, lw_usage_report report, void *target) noexcept {
    const llama_hparams &sizes = model->hparams;
    const std::vector<ExpertCache *> caches = expert_caches_of(model);
    for (const auto &[name, tensor] : model->tensors_by_name) {
        size_t bytes = ggml_nbytes(tensor);
        if (name.find("token_embd.weight") != name.npos && tensor != model->output) {
            bytes = 0;
        } else if (name.find("exps.") != name.npos && sizes.n_expert > 0) {
            bytes = bytes / sizes.n_expert * sizes.n_expert_used_max();
        }
        const auto has_it = [weights = tensor](ExpertCache *cache) { return cache->has(weights); };
        lw_usage usage{};
        usage.weights = bytes;
        if (std::any_of(caches.begin(), caches.end(), has_it)) {
            usage.experts = bytes;
            report(target, nullptr, usage);
        } else if (tensor->buffer) {
            report(target, device_name(ggml_backend_buffer_get_type(tensor->buffer)), usage);
        }
    }
}
}
