#include "draft_vocabulary.h"
#include "streams.h"
#include "transfers.h"

#include <algorithm>
#include <utility>

namespace {

constexpr int64_t MOST_ROWS = 32768;
// A shortlist is quickest to pick from a multiple of this.
constexpr int64_t ROW_STEP = 256;

} // namespace

std::unique_ptr<DraftVocabulary> DraftVocabulary::of(llama_context *head, ggml_backend_t stream) {
    const ggml_tensor *product = head->gf_res_reserve->get_logits();
    const ggml_backend_buffer_type_t memory = ggml_backend_get_default_buffer_type(stream);
    if (!product || product->op != GGML_OP_MUL_MAT || !product->src[0]->buffer ||
        product->src[0]->buffer->buft != memory) {
        return nullptr;
    }
    const ggml_tensor *whole = product->src[0];
    const int64_t rows = std::min(MOST_ROWS, whole->ne[1] / 4 / ROW_STEP * ROW_STEP);
    std::unique_ptr<DraftVocabulary> made(new DraftVocabulary(head, whole));
    made->shortlist = Shortlist::on(stream, rows);
    if (!made->shortlist) {
        return nullptr;
    }
    made->shortlist_bytes = made->shortlist->bytes_for(head->cparams.n_outputs_max);
    made->builder.reset(ggml_init({ggml_tensor_overhead(), nullptr, true}));
    made->matrix = ggml_new_tensor_2d(made->builder.get(), whole->type, whole->ne[0], rows);
    if (head->model.hparams.no_alloc) {
        return made;
    }
    made->buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(made->builder.get(), memory));
    if (!made->buffer) {
        return nullptr;
    }
    ggml_backend_buffer_set_usage(made->buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    made->copy_rows(0, 0, rows);
    return made;
}

void DraftVocabulary::reserve() { has_shortlist = shortlist->reserve(head->cparams.n_outputs_max); }

void DraftVocabulary::put(int64_t row, llama_token token) { copy_rows(token, row, 1); }

void DraftVocabulary::copy_rows(int64_t from, int64_t to, int64_t count) {
    const size_t row_bytes = matrix->nb[1];
    ggml_tensor source = part_of(whole, from * row_bytes, count * row_bytes);
    ggml_tensor target = part_of(matrix, to * row_bytes, count * row_bytes);
    ggml_backend_tensor_copy_async(shortlist->stream, shortlist->stream, &source, &target);
}

void DraftVocabulary::expect(bool is_narrow) {
    if (std::exchange(was_narrow, is_narrow) != is_narrow) {
        lw_forget_graphs(head);
        logits = nullptr;
    }
}

bool DraftVocabulary::launch_narrow(const std::function<int32_t()> &launch) {
    on_new_graph = [this] { narrow_graph(); };
    const int32_t status = launch();
    on_new_graph = nullptr;
    return status == 0 && logits && shortlist->launch(logits);
}

// llama.cpp would fetch a whole vocabulary of logits, so it is told that the graph has none.
void DraftVocabulary::narrow_graph() {
    if (ggml_tensor *product = std::exchange(head->get_gf_res_prev()->t_logits, nullptr)) {
        product->src[0] = matrix;
        product->ne[0] = size();
        for (int axis = 1; axis < GGML_MAX_DIMS; axis++) {
            product->nb[axis] = product->nb[axis - 1] * product->ne[axis - 1];
        }
        logits = product;
    }
}
