#pragma once

// Evo2, as one more of llama.cpp's hybrid architectures. So it has the same memory, placement and
// dry runs as the others, and nothing else in longwick needs a second way for it.
//
// A few of its layers attend. The others are Hyena layers, which filter a projection of the tokens
// with three taps, multiply two thirds of that, filter the product again, and gate it with the last
// third. The second filter is a convolution with 7 or 128 taps, or a recurrence over 16 poles.

#include "llama-model.h"
#include "shim.h"

#include <vector>

// Each has a value for every channel, in a row for each tap or pole. The last tap meets the newest
// token.
struct Filters {
    ggml_tensor *first_taps = nullptr;
    ggml_tensor *second_taps = nullptr;
    ggml_tensor *poles = nullptr;
    ggml_tensor *log_poles = nullptr;
    ggml_tensor *residues = nullptr;
    // So much of the second filter's input is added to its output.
    ggml_tensor *skip = nullptr;
};

struct Evo2 : llama_model_base {
    Evo2(const llama_model_params &params, lw_filter_kernels kernels)
        : llama_model_base(params), kernels(kernels) {}

    void load_arch_hparams(llama_model_loader &loader) override;
    void load_arch_tensors(llama_model_loader &loader) override;
    std::unique_ptr<llm_graph_context>
    build_arch_graph(const llm_graph_params &params) const override;

    const lw_filter_kernels kernels;
    // By layer.
    std::vector<Filters> filters;
};
