#include "companion.h"
#include "cells.h"
#include "llama-impl.h"
#include "refusals.h"
#include "scratch.h"
#include "streams.h"

#include <algorithm>
#include <utility>

namespace {

// A context never leaves its thread.
thread_local std::map<const llama_context *, Companion> companions;

bool reserve_buffers(llama_context *context) {
    try {
        if (context->sched_need_reserve) {
            context->sched_reserve();
            measure_largest_step(context);
        }
    } catch (const std::exception &error) {
        LLAMA_LOG_ERROR("%s\n", error.what());
        lw_release_compute(context);
        return false;
    }
    const auto &shortlist = Companion::of(context).shortlist;
    if (shortlist && !shortlist->reserve(context->cparams.n_outputs_max)) {
        LLAMA_LOG_ERROR("failed to allocate the buffer for the likeliest tokens\n");
        return false;
    }
    return true;
}

// A step can do with less than a whole reserve, and without the scratch memory and the graphs of
// earlier steps, but not without its buffers.
bool retry_from_reserves(llama_context *context) {
    std::vector<ggml_backend_t> streams;
    std::copy_if(context->backend_ptrs.begin(), context->backend_ptrs.end(),
                 std::back_inserter(streams),
                 [](ggml_backend_t stream) { return has_scratch_pool(stream->device); });
    for (ggml_backend_t stream : streams) {
        empty_pool(stream);
        let_go_of_reserve(stream->device);
    }
    const bool is_reserved = !streams.empty() && reserve_buffers(context);
    for (ggml_backend_t stream : streams) {
        take_reserve_back(stream->device);
    }
    return is_reserved;
}

} // namespace

Companion &Companion::of(const llama_context *context) { return companions.at(context); }

bool is_in_base_tier(const llama_context *context) {
    return Companion::of(context).is_in_base_tier;
}

void measure_largest_step(llama_context *context) {
    Companion &companion = Companion::of(context);
    llm_graph_result &largest = *context->gf_res_reserve;
    companion.scratch_bytes = scratch_bytes(largest.get_gf());
    if (companion.shortlist) {
        companion.shortlist_bytes = companion.shortlist->bytes_for(context->cparams.n_outputs_max);
    }
    for (const auto &fused : largest.get_fused_nodes()) {
        if (fused.tensor->op == GGML_OP_FLASH_ATTN_EXT &&
            !ggml_backend_dev_supports_op(context->model.dev_layer(fused.il), fused.tensor)) {
            companion.unsupported_head = fused.tensor->src[0]->ne[0];
        }
    }
}

extern "C" {

// For a context that has just been made.
void lw_adopt(llama_context *context, bool is_in_base_tier) noexcept {
    Companion &companion = companions[context];
    companion.is_in_base_tier = is_in_base_tier;
    if (auto *indexed = exactly<llama_memory_hybrid_idx>(context->get_memory());
        indexed && !is_in_base_tier) {
        Indexer::add(*indexed);
    }
    companion.downloader = std::make_unique<Downloader>(Parts(context), nullptr);
    measure_largest_step(context);
}

// Readies a context whose steps sample, before its compute buffers are next reserved. A card that
// has pinned memory is one whose logits would have to cross a link.
void lw_add_shortlist(llama_context *context) noexcept {
    Companion &companion = Companion::of(context);
    for (ggml_backend_t stream : context->backend_ptrs) {
        if (stream->device == context->model.dev_output() &&
            ggml_backend_dev_host_buffer_type(stream->device)) {
            companion.shortlist = Shortlist::on(stream, context->model.vocab.n_tokens());
        }
    }
    if (companion.shortlist) {
        companion.shortlist_bytes = companion.shortlist->bytes_for(context->cparams.n_outputs_max);
    }
}

void lw_prepare_to_serve(llama_context *context) noexcept {
    Companion &companion = Companion::of(context);
    companion.holds_reserves = true;
    ggml_backend_buffer_type_t &on_host = context->backend_buft.back();
    if (on_host != ggml_backend_cpu_buffer_type() && !context->model.hparams.no_alloc) {
        companion.downloader = std::make_unique<Downloader>(Parts(context), on_host->device);
        companion.host_compute = std::make_unique<KeptPinnedMemory>(on_host);
        on_host = &companion.host_compute->type;
        lw_release_compute(context);
        // Otherwise it is pinned anew whenever a step has more rows than any before it.
        context->output_reserve(context->cparams.n_outputs_max);
    }
}

void lw_free(llama_context *context) noexcept {
    Companion &companion = Companion::of(context);
    companion.downloader.reset();
    context->synchronize();
    for (ggml_backend_t stream : context->backend_ptrs) {
        if (companion.holds_reserves && !context->model.hparams.no_alloc) {
            drop_reserve(stream->device);
        }
    }
    for (llama_kv_cache *cache : Parts(context).own_caches()) {
        CellIndex::forget(*cache);
        Indexer::forget(*cache);
    }
    // The context's buffers point into the companion.
    const auto kept = companions.extract(context);
    llama_free(context);
}

// No step may run until `lw_reserve_compute` has succeeded.
void lw_release_compute(llama_context *context) noexcept {
    lw_forget_graphs(context);
    context->synchronize();
    context->sched.reset(ggml_backend_sched_new(context->backend_ptrs.data(),
                                                context->backend_buft.data(),
                                                context->backend_ptrs.size(), 1, false, false));
    context->sched_need_reserve = true;
    if (Companion &companion = Companion::of(context); companion.tape) {
        companion.tape->release();
        companion.has_tried_tape = false;
    }
}

// Takes all that a step needs beside the KV, as far as it does not have it yet.
bool lw_reserve_compute(llama_context *context) noexcept {
    Companion &companion = Companion::of(context);
    // A head's turn comes after its target's, whose reserve may have taken all that was free.
    const bool has_claim = companion.holds_reserves || context->cparams.embeddings_nextn;
    if (!reserve_buffers(context) && !(has_claim && retry_from_reserves(context))) {
        return false;
    }
    for (ggml_backend_t stream : context->backend_ptrs) {
        const size_t scratch = companion.scratch_bytes;
        if (companion.holds_reserves && has_scratch_pool(stream->device) &&
            !hold_reserve(stream->device, scratch - std::min(scratch, pooled_bytes(stream)))) {
            note_refusal();
            LLAMA_LOG_ERROR("failed to allocate scratch memory on %s\n", ggml_backend_name(stream));
            return false;
        }
    }
    if (companion.draft_vocabulary) {
        companion.draft_vocabulary->reserve();
    }
    return true;
}

// Steps can do without drafts, so this comes after all other buffers, and its refusal is no error.
void lw_reserve_tape(llama_context *context) noexcept {
    Companion &companion = Companion::of(context);
    if (companion.tape && !std::exchange(companion.has_tried_tape, true)) {
        companion.tape->reserve();
    }
}

int32_t lw_unsupported_head(const llama_context *context) noexcept {
    return Companion::of(context).unsupported_head;
}
}
