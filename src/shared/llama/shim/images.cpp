// What a projector takes, and steps whose RoPE positions are not their cells' positions.
//
// With M-RoPE an image's tokens share positions, and the text after it goes on from a lower one.
// Rows are saved, shared and cut by position, so llama.cpp is given one position for each cell as
// ever, and only the operations that turn queries and keys see the real ones.

#include "mtmd.h"
#include "parts.h"
#include "shim.h"

#include <set>

namespace {

struct Turning {
    const int32_t *angles;
    size_t bytes;
    // Each device has a copy of its own.
    std::set<const ggml_tensor *> written;
    bool was_split = false;
};

// The scheduler asks this of each node, after it has copied a device's inputs and before it
// computes.
bool turn(ggml_tensor *node, bool, void *state) {
    Turning &turning = *static_cast<Turning *>(state);
    const bool has_sections = node->op == GGML_OP_ROPE && node->op_params[2] & GGML_ROPE_TYPE_MROPE;
    if (has_sections && turning.written.insert(node->src[1]).second) {
        turning.was_split |= ggml_nbytes(node->src[1]) != turning.bytes;
        if (!turning.was_split) {
            ggml_backend_tensor_set(node->src[1], turning.angles, 0, turning.bytes);
        }
    }
    return false;
}

void watch_nodes(llama_context *context, ggml_backend_sched_eval_callback watch, void *state) {
    context->cparams.cb_eval = watch;
    context->cparams.cb_eval_user_data = state;
    ggml_backend_sched_set_eval_callback(context->sched.get(), watch, state);
}

} // namespace

// No bytes if it cannot be read.
lw_projector_needs lw_projector_needs_of(const char *path) noexcept {
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = false;
    const mtmd_memory_usage usage = mtmd_get_memory_usage(path, params);
    lw_projector_needs needs{0, usage.image_max_tokens, !usage.use_non_causal};
    for (const auto &[device, bytes] : usage.backend_mem_usage) {
        needs.bytes += bytes;
    }
    return needs;
}

// The batch is one pass of one sequence. `angles` has four sections, each with a position for each
// token.
int32_t lw_launch_turned(llama_context *context, const llama_batch *batch, const int32_t *sequences,
                         bool shortlists, const int32_t *angles) noexcept {
    Turning turning{angles, 4 * sizeof *angles * batch->n_tokens, {}};
    watch_nodes(context, turn, &turning);
    const int32_t status = lw_launch(context, batch, sequences, shortlists);
    watch_nodes(context, nullptr, nullptr);
    return turning.was_split ? -1 : status;
}
