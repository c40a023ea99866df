// A step's launch, and its logits. llama.cpp returns as soon as a card has the last graph in its
// queue, so the host is free until it asks for them.

#include "step.h"
#include "cells.h"
#include "companion.h"
#include "experts.h"
#include "mask.h"
#include "queued_inputs.h"
#include "shim.h"
#include "streams.h"

#include <algorithm>

// The logits of an earlier pass than the last would be overwritten, and so cannot stay on the card.
int32_t launch_and_shortlist(llama_context *context, int64_t rows,
                             const std::function<int32_t()> &launch) {
    Companion &companion = Companion::of(context);
    companion.left_logits.reset();
    if (!companion.shortlist || rows == 0) {
        return launch();
    }
    const int64_t vocabulary = context->model.vocab.n_tokens();
    const ggml_tensor *logits = nullptr;
    takes_download = [&](ggml_backend_t stream, const ggml_tensor *tensor, void *host) {
        const bool is_last = stream == companion.shortlist->stream && context->gf_res_prev_active &&
                             tensor == context->gf_res_prev_active->get_logits() &&
                             host == context->logits.data + (rows - tensor->ne[1]) * vocabulary;
        logits = is_last ? tensor : logits;
        return is_last;
    };
    const int32_t status = launch();
    takes_download = nullptr;
    if (status != 0 || !logits) {
        return status;
    }
    const int64_t first_row = rows - logits->ne[1];
    // Rows that came out of order are sorted on the host, so they have to be there.
    if (context->output_swaps.empty() && companion.shortlist->launch(logits)) {
        companion.left_logits.reset(
            new Companion::LeftLogits{*logits, first_row, std::vector<bool>(logits->ne[1])});
    } else {
        ggml_backend_tensor_get_async(companion.shortlist->stream, logits,
                                      context->logits.data + first_row * vocabulary, 0,
                                      ggml_nbytes(logits));
    }
    return status;
}

namespace {

// Among the rows that have stayed on the card, or negative.
int64_t left_row(const llama_context *context, int32_t index) {
    const auto &left = Companion::of(context).left_logits;
    return left ? context->output_ids.at(index) - left->first_row : -1;
}

} // namespace

extern "C" {

// `sequences` has each token's. With `shortlists`, the batch's last token must want logits.
int32_t lw_launch(llama_context *context, const llama_batch *batch, const llama_seq_id *sequences,
                  bool shortlists) noexcept {
    Companion &companion = Companion::of(context);
    const Focus focus(context, sequences, batch->n_tokens);
    const auto uncounted_us = [] {
        const lw_times times = lw_device_times();
        return ggml_time_us() - times.gpu_us - times.cpu_us - times.pending_us;
    };
    const int64_t before = uncounted_us();
    on_new_graph = [&] { take_over_mask(context); };
    QueuedInputs::are_allowed = true;
    if (companion.tape) {
        companion.tape->begin(sequences, batch->n_tokens);
    }
    const int64_t rows =
        shortlists ? std::count(batch->logits, batch->logits + batch->n_tokens, 1) : 0;
    const int32_t status =
        launch_and_shortlist(context, rows, [&] { return llama_decode(context, *batch); });
    if (companion.tape) {
        companion.tape->end();
    }
    QueuedInputs::are_allowed = false;
    on_new_graph = nullptr;
    if (is_node(context->backend_ptrs[0]->device)) {
        count_node_time(uncounted_us() - before);
    }
    return status;
}

// Whether the latest step was one graph for each card, so that its launch did not wait for any.
bool lw_launches_at_once(const llama_context *context) noexcept {
    const auto has_queue = [](ggml_backend_t stream) { return stream->iface.event_record; };
    const int cards =
        std::count_if(context->backend_ptrs.begin(), context->backend_ptrs.end(), has_queue);
    const bool ends_on_one =
        ggml_backend_dev_type(context->model.dev_output()) != GGML_BACKEND_DEVICE_TYPE_CPU;
    // The CPU looks up the tokens' embeddings first.
    return cards > 0 && ends_on_one && expert_caches_of(&context->model).empty() &&
           context->model.dev_layer(0) == context->backend_ptrs[0]->device &&
           ggml_backend_sched_get_n_splits(context->sched.get()) <= 1 + cards;
}

// Returns false if the row has none. Otherwise it writes LW_SHORTLIST_LENGTH candidates.
bool lw_shortlist(const llama_context *context, int32_t index, lw_candidate *candidates) noexcept {
    const int64_t row = left_row(context, index);
    if (row >= 0) {
        Companion::of(context).shortlist->read(row, candidates);
    }
    return row >= 0;
}

// The whole row, which is fetched if it has stayed on the card.
const float *lw_logits(llama_context *context, int32_t index) noexcept {
    float *host = llama_get_logits_ith(context, index);
    const int64_t row = host ? left_row(context, index) : -1;
    const auto &left = Companion::of(context).left_logits;
    if (row >= 0 && !left->is_fetched[row]) {
        ggml_backend_tensor_get(&left->tensor, host, row * left->tensor.nb[1], left->tensor.nb[1]);
        left->is_fetched[row] = true;
    }
    return host;
}
}
