// Loads an Evo2. models/convert/evo2/ writes its file.

#include "evo2.h"
#include "gguf.h"
#include "llama-impl.h"
#include "llama-model-loader.h"

#include <algorithm>
#include <stdexcept>

namespace {

// llama.cpp chooses a model's memory, its kind of RoPE and the room for its graph by architecture.
// This one's suit Evo2.
constexpr llm_arch LIKE = LLM_ARCH_QWEN3NEXT;
// The filters' names are suffixes of this one's, since llama.cpp loads no tensor that it cannot
// name.
constexpr llm_tensor FILTER = LLM_TENSOR_SSM_D;
constexpr int64_t FIRST_TAPS = 3;
constexpr int64_t SHORT_TAPS = 7;
constexpr int64_t MEDIUM_TAPS = 128;
constexpr int64_t POLES = 16;
constexpr int64_t HEAD = 128;

// llama.cpp looks for the settings under the architecture's name.
void repeat_settings(gguf_context *metadata) {
    const std::string own = "evo2.";
    for (int64_t at = 0, count = gguf_get_n_kv(metadata); at < count; at++) {
        const std::string key = gguf_get_key(metadata, at);
        if (key.rfind(own, 0) != 0) {
            continue;
        }
        const std::string name = llm_arch_name(LIKE) + key.substr(own.size() - 1);
        if (gguf_get_kv_type(metadata, at) == GGUF_TYPE_UINT32) {
            gguf_set_val_u32(metadata, name.c_str(), gguf_get_val_u32(metadata, at));
        } else if (gguf_get_kv_type(metadata, at) == GGUF_TYPE_FLOAT32) {
            gguf_set_val_f32(metadata, name.c_str(), gguf_get_val_f32(metadata, at));
        }
    }
}

} // namespace

// llama.cpp gives every recurrent layer two rows of state, and some layers a third, whose sizes it
// takes from other architectures' settings. The first is for the first filter, the second for a
// short filter or the poles, and the third for a medium filter.
void Evo2::load_arch_hparams(llama_model_loader &loader) {
    if (hparams.n_head() == 0 || hparams.n_embd != hparams.n_head() * HEAD) {
        throw std::runtime_error("an Evo2's heads must be 128 wide");
    }
    hparams.ssm_d_inner = hparams.n_embd;
    hparams.ssm_d_conv = 3 * (FIRST_TAPS - 1) + 1;
    hparams.ssm_d_state = std::max(POLES, SHORT_TAPS - 1);
    hparams.ple_conv_kernel = MEDIUM_TAPS;
    hparams.ple_n_heads = hparams.ple_ngram_size = hparams.dsv4_hc_mult = 1;
    for (uint32_t layer = 0; layer < hparams.n_layer(); layer++) {
        const auto filter = [&](const char *name) {
            return loader.get_tensor_meta(tn(FILTER, name, layer).str().c_str());
        };
        const ggml_tensor *taps = filter("filter_second");
        hparams.is_recr_impl[layer] = filter("filter_first") != nullptr;
        hparams.is_ple_impl[layer] = taps && taps->ne[1] == MEDIUM_TAPS;
        hparams.n_head_kv_arr[layer] = hparams.is_recr(layer) ? 0 : hparams.n_head();
    }
}

void Evo2::load_arch_tensors(llama_model_loader &loader) {
    const int64_t width = hparams.n_embd;
    const int64_t inner = hparams.n_ff();
    const int64_t tokens = vocab.n_tokens();
    tok_embd = create_tensor(tn(LLM_TENSOR_TOKEN_EMBD, "weight"), {width, tokens}, 0);
    output = create_tensor(tn(LLM_TENSOR_TOKEN_EMBD, "weight"), {width, tokens}, TENSOR_DUPLICATED);
    output_norm = create_tensor(tn(LLM_TENSOR_OUTPUT_NORM, "weight"), {width}, 0);

    filters.resize(hparams.n_layer());
    for (uint32_t at = 0; at < hparams.n_layer(); at++) {
        const auto weight = [&](llm_tensor name, std::initializer_list<int64_t> shape) {
            return create_tensor(tn(name, "weight", at), shape, 0);
        };
        const auto filter = [&](const char *name, std::initializer_list<int64_t> shape) {
            ggml_tensor *tensor = create_tensor(tn(FILTER, name, at), shape, 0);
            if (tensor->type != GGML_TYPE_F32) {
                throw std::runtime_error(std::string(tensor->name) + " must be in f32");
            }
            return tensor;
        };
        // A Hyena layer's projections go by the names of attention's.
        llama_layer &layer = layers[at];
        layer.attn_norm = weight(LLM_TENSOR_ATTN_NORM, {width});
        layer.wqkv = weight(LLM_TENSOR_ATTN_QKV, {width, 3 * width});
        layer.wo = weight(LLM_TENSOR_ATTN_OUT, {width, width});
        layer.wo_b = create_tensor(tn(LLM_TENSOR_ATTN_OUT, "bias", at), {width}, 0);
        layer.ffn_norm = weight(LLM_TENSOR_FFN_NORM, {width});
        layer.ffn_gate = weight(LLM_TENSOR_FFN_GATE, {width, inner});
        layer.ffn_up = weight(LLM_TENSOR_FFN_UP, {width, inner});
        layer.ffn_down = weight(LLM_TENSOR_FFN_DOWN, {inner, width});
        if (!hparams.is_recr(at)) {
            continue;
        }

        Filters &own = filters[at];
        own.first_taps = filter("filter_first", {3 * width, FIRST_TAPS});
        if (loader.get_tensor_meta(tn(FILTER, "filter_poles", at).str().c_str())) {
            own.poles = filter("filter_poles", {width, POLES});
            own.log_poles = filter("filter_log_poles", {width, POLES});
            own.residues = filter("filter_residues", {width, POLES});
        } else {
            const int64_t taps = hparams.is_ple(at) ? MEDIUM_TAPS : SHORT_TAPS;
            own.second_taps = filter("filter_second", {width, taps});
        }
        if (own.poles || hparams.is_ple(at)) {
            own.skip = filter("filter_skip", {width});
        }
    }
}

// As `llama_model_load_from_file`, which knows only llama.cpp's own architectures. The parameters
// must name their devices.
extern "C" llama_model *lw_load_evo2(const char *path, const llama_model_params *params,
                                     lw_filter_kernels kernels) noexcept {
    try {
        std::vector<std::string> parts;
        llama_model_loader loader(nullptr, nullptr, nullptr, path, parts, nullptr,
                                  params->load_mode, params->check_tensors, params->no_alloc, false,
                                  nullptr, params->tensor_buft_overrides);
        repeat_settings(loader.metadata);
        loader.llm_kv = LLM_KV(LIKE);

        auto model = std::make_unique<Evo2>(*params, kernels);
        model->arch = LIKE;
        model->hparams.no_alloc = params->no_alloc;
        for (ggml_backend_dev_t *device = params->devices; *device; device++) {
            model->devices.push_back({false, *device});
        }
        model->load_hparams(loader);
        model->load_vocab(loader);
        model->load_stats(loader);
        return model->load_tensors(loader) ? model.release() : nullptr;
    } catch (const std::exception &error) {
        LLAMA_LOG_ERROR("%s: %s\n", __func__, error.what());
        return nullptr;
    }
}
