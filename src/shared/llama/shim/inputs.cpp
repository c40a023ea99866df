// What a model is given beside its tokens: a text's segment, and an adapter.

#include "llama-adapter.h"
#include "parts.h"
#include "shim.h"

namespace {

void add_row(const ggml_tensor *table, int64_t row, float sign, float *sum) {
    std::vector<uint8_t> stored(table->nb[1]);
    ggml_backend_tensor_get(table, stored.data(), row * table->nb[1], stored.size());
    std::vector<float> values(table->ne[0]);
    if (table->type == GGML_TYPE_F32) {
        memcpy(values.data(), stored.data(), stored.size());
    } else {
        ggml_get_type_traits(table->type)->to_float(stored.data(), values.data(), values.size());
    }
    for (size_t at = 0; at < values.size(); at++) {
        sum[at] += sign * values[at];
    }
}

} // namespace

lw_classifier lw_classifier_of(const llama_model *model) noexcept {
    return {
        model->cls != nullptr,
        model->cls_out != nullptr,
        model->type_embd && model->type_embd->ne[1] > 1,
    };
}

// llama.cpp adds the first segment's row to every token, so for the second that is taken off here.
void lw_embed_token(const llama_model *model, int32_t token, bool is_second, float *out) noexcept {
    add_row(model->tok_embd, token, 1, out);
    if (is_second) {
        add_row(model->type_embd, 1, 1, out);
        add_row(model->type_embd, 0, -1, out);
    }
}

// llama.cpp's own function would also allocate the compute buffers anew, at every change.
void lw_use_adapter(llama_context *context, llama_adapter_lora *adapter) noexcept {
    llama_adapter_loras &active = *context->loras;
    if (adapter ? active.count(adapter) == 0 : !active.empty()) {
        active.clear();
        if (adapter) {
            active[adapter] = 1;
        }
        lw_forget_graphs(context);
    }
}
