// Evo2's network. Activations have their channels first, then a sequence's tokens, then sequences.
//
// Every filter is made of ggml's depthwise convolution, which CUDA, Metal and Vulkan all have, and
// compute in single precision. On the CPU our own kernels take its place.

#include "evo2.h"
#include "llama-graph.h"
#include "llama-memory-hybrid.h"

#include <algorithm>
#include <cmath>

namespace {

// Evo2 adds 1e-6 to the root of a mean square, and ggml adds this under the root.
constexpr float NORM_EPSILON = 1e-12f;
constexpr float LEAST_SIZE = 1e-30f;
// The tokens, of all sequences together, for which a recurrence is unrolled at once. Its work for
// a token grows with this, and the number of its operations shrinks.
constexpr int64_t CHUNK = 32;

const llama_memory_recurrent_context &states_of(const llama_memory_context_i *memory) {
    return *static_cast<const llama_memory_hybrid_context *>(memory)->get_recr();
}

// llama.cpp's graphs gather the states anew at each step, though few steps find them out of order.
// With many sequences that would take longer than the filters do.
struct Gathering : llm_graph_input_i {
    explicit Gathering(const llm_graph_params &params) : is_needed(is_needed_for(params)) {}

    static bool is_needed_for(const llm_graph_params &params) {
        const llama_memory_recurrent_context &states = states_of(params.mctx);
        bool is_needed = states.get_rs_z() >= 0 || states.get_n_rs() != params.ubatch.n_seqs;
        for (uint32_t place = 0; !is_needed && place < states.get_n_rs(); place++) {
            is_needed = states.s_copy(place) != static_cast<int32_t>(states.get_head() + place);
        }
        return is_needed;
    }

    void set_input(const llama_ubatch *) override {}
    bool can_reuse(const llm_graph_params &params) override {
        return is_needed == is_needed_for(params);
    }

    const bool is_needed;
};

class Graph : public llm_graph_context {
public:
    Graph(const Evo2 &model, const llm_graph_params &params);

private:
    ggml_tensor *normed(ggml_tensor *inputs, ggml_tensor *scale) const;
    ggml_tensor *product(ggml_tensor *weights, ggml_tensor *inputs) const;
    ggml_tensor *unbounded_product(ggml_tensor *weights, ggml_tensor *inputs) const;
    ggml_tensor *attention(ggml_tensor *projected, int layer) const;
    ggml_tensor *hyena(ggml_tensor *projected, int layer) const;
    ggml_tensor *feed_forward(ggml_tensor *inputs, int layer) const;

    ggml_tensor *state_in(ggml_tensor *all, int64_t channels, int64_t rows) const;
    ggml_tensor *convolved(ggml_tensor *inputs, ggml_tensor *taps, ggml_tensor *all_states) const;
    ggml_tensor *recurred(ggml_tensor *inputs, const Filters &own, ggml_tensor *all_states) const;
    ggml_tensor *powers_of(ggml_tensor *log_poles, int64_t highest) const;
    ggml_tensor *depthwise(ggml_tensor *inputs, ggml_tensor *taps, int padding) const;
    ggml_tensor *on_cpu(ggml_custom_op_t kernel, std::vector<ggml_tensor *> sources) const;
    ggml_tensor *rows_of(ggml_tensor *tensor, int64_t first, int64_t count) const;

    const Evo2 &model;
    llm_graph_input_mem_hybrid *memory = nullptr;
    ggml_tensor *positions = nullptr;
    bool gathers = false;
};

Graph::Graph(const Evo2 &model, const llm_graph_params &params)
    : llm_graph_context(params), model(model) {
    ggml_tensor *stream = build_inp_embd(model.tok_embd);
    memory = build_inp_mem_hybrid();
    positions = build_inp_pos();
    ggml_tensor *wanted = build_inp_out_ids();
    auto gathering = std::make_unique<Gathering>(params);
    gathers = gathering->is_needed;
    res->add_input(std::move(gathering));
    // llama.cpp fills this in even for a step that does not gather.
    ggml_build_forward_expand(gf, memory->get_recr()->s_copy);

    for (int at = 0; at < n_layer; at++) {
        const llama_layer &layer = model.layers[at];
        ggml_tensor *projected = product(layer.wqkv, normed(stream, layer.attn_norm));
        ggml_tensor *mixed = hparams.is_recr(at) ? hyena(projected, at) : attention(projected, at);
        ggml_build_forward_expand(gf, mixed);
        if (at == n_layer - 1 && wanted) {
            mixed = ggml_get_rows(ctx0, mixed, wanted);
            stream = ggml_get_rows(ctx0, stream, wanted);
        }
        mixed = ggml_add(ctx0, unbounded_product(layer.wo, mixed), layer.wo_b);
        stream = ggml_add(ctx0, stream, mixed);
        stream = ggml_add(ctx0, stream, feed_forward(normed(stream, layer.ffn_norm), at));
        cb(stream, "l_out", at);
    }
    res->t_embd = normed(stream, model.output_norm);
    cb(res->t_embd, "result_norm", -1);
    res->t_logits = product(model.output, res->t_embd);
    cb(res->t_logits, "result_output", -1);
    ggml_build_forward_expand(gf, res->t_logits);
}

ggml_tensor *Graph::normed(ggml_tensor *inputs, ggml_tensor *scale) const {
    return ggml_mul(ctx0, ggml_rms_norm(ctx0, inputs, NORM_EPSILON), scale);
}

// A card would sum a batch in half precision, which moves a logprob by as much as a variant may.
ggml_tensor *Graph::product(ggml_tensor *weights, ggml_tensor *inputs) const {
    ggml_tensor *result = build_lora_mm(weights, inputs);
    ggml_prec_set_acc(result, GGML_PREC_F32);
    return result;
}

// For inputs that no norm has bounded. Evo2 was trained in a format with the range of single
// precision, but a product's inputs pass through half precision. So they are scaled for it.
ggml_tensor *Graph::unbounded_product(ggml_tensor *weights, ggml_tensor *inputs) const {
    ggml_tensor *total = ggml_sum_rows(ctx0, ggml_abs(ctx0, inputs));
    ggml_tensor *size = ggml_scale_bias(ctx0, total, 1.0f / inputs->ne[0], LEAST_SIZE);
    return ggml_mul(ctx0, product(weights, ggml_div(ctx0, inputs, size)), size);
}

ggml_tensor *Graph::attention(ggml_tensor *projected, int layer) const {
    const int64_t head = n_embd / n_head;
    const auto third = [&](int which) {
        return ggml_view_3d(ctx0, projected, head, n_head, n_tokens, head * sizeof(float),
                            projected->nb[1], which * n_embd * sizeof(float));
    };
    const auto rotated = [&](ggml_tensor *heads) {
        return ggml_rope_ext(ctx0, heads, positions, nullptr, n_rot, rope_type, n_ctx_orig,
                             freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow);
    };
    return build_attn(memory->get_attn(), nullptr, nullptr, nullptr, rotated(third(0)),
                      rotated(third(1)), third(2), nullptr, nullptr, nullptr,
                      1 / std::sqrt(static_cast<float>(head)), layer);
}

ggml_tensor *Graph::hyena(ggml_tensor *projected, int layer) const {
    const Filters &own = model.filters[layer];
    const llama_memory_recurrent_context &states = states_of(mctx);
    projected = ggml_reshape_3d(ctx0, projected, 3 * n_embd, ubatch.n_seq_tokens, ubatch.n_seqs);
    ggml_tensor *smoothed = convolved(projected, own.first_taps, states.get_r_l(layer));
    const auto third = [&](int which) {
        return ggml_view_3d(ctx0, smoothed, n_embd, smoothed->ne[1], smoothed->ne[2],
                            smoothed->nb[1], smoothed->nb[2], which * n_embd * sizeof(float));
    };
    ggml_tensor *paired = ggml_mul(ctx0, third(1), third(2));
    ggml_tensor *state = hparams.is_ple(layer) ? states.get_p_l(layer) : states.get_s_l(layer);
    ggml_tensor *filtered =
        own.poles ? recurred(paired, own, state) : convolved(paired, own.second_taps, state);
    if (own.skip) {
        filtered = ggml_add(ctx0, filtered, ggml_mul(ctx0, paired, own.skip));
    }
    return ggml_reshape_2d(ctx0, ggml_mul(ctx0, filtered, third(0)), n_embd, n_tokens);
}

ggml_tensor *Graph::feed_forward(ggml_tensor *inputs, int layer) const {
    const llama_layer &own = model.layers[layer];
    ggml_tensor *gate = product(own.ffn_gate, inputs);
    if (layer == 0) {
        gate = ggml_gelu_erf(ctx0, gate);
    }
    return unbounded_product(own.ffn_down, ggml_mul(ctx0, gate, product(own.ffn_up, inputs)));
}

// The state of this pass's sequences, where it lies among `all`.
ggml_tensor *Graph::state_in(ggml_tensor *all, int64_t channels, int64_t rows) const {
    const size_t offset = states_of(mctx).get_head() * all->nb[1];
    ggml_tensor *own = ggml_view_2d(ctx0, all, all->ne[0], ubatch.n_seqs, all->nb[1], offset);
    if (gathers) {
        own = ggml_cpy(ctx0, build_rs(memory->get_recr(), all, all->ne[0], ubatch.n_seqs), own);
    }
    return ggml_view_3d(ctx0, own, channels, rows, ubatch.n_seqs, channels * sizeof(float),
                        all->nb[1], 0);
}

// Its state is its last inputs.
ggml_tensor *Graph::convolved(ggml_tensor *inputs, ggml_tensor *taps,
                              ggml_tensor *all_states) const {
    ggml_tensor *earlier = state_in(all_states, taps->ne[0], taps->ne[1] - 1);
    if (ggml_tensor *outputs = on_cpu(model.kernels.convolve, {inputs, earlier, taps})) {
        return outputs;
    }
    ggml_tensor *joined = ggml_concat(ctx0, earlier, inputs, 1);
    ggml_tensor *latest = rows_of(joined, inputs->ne[1], earlier->ne[1]);
    ggml_build_forward_expand(gf, ggml_cpy(ctx0, latest, earlier));
    return depthwise(joined, taps, 0);
}

// At each token, a pole's state is multiplied by the pole, and the input is added. The output is
// the sum of the states times their residues. So a chunk's states are a convolution of the state
// before it and of its inputs with the poles' powers.
ggml_tensor *Graph::recurred(ggml_tensor *inputs, const Filters &own,
                             ggml_tensor *all_states) const {
    const int64_t poles = own.poles->ne[1];
    const int64_t tokens = inputs->ne[1];
    const int64_t sequences = inputs->ne[2];
    ggml_tensor *const stored = state_in(all_states, n_embd * poles, 1);
    if (ggml_tensor *outputs =
            on_cpu(model.kernels.recur, {inputs, stored, own.poles, own.residues})) {
        return outputs;
    }
    const int64_t chunk = std::clamp<int64_t>(CHUNK / sequences, 1, tokens);
    ggml_tensor *powers = powers_of(own.log_poles, chunk);
    ggml_tensor *state = stored;
    ggml_tensor *outputs = nullptr;
    for (int64_t start = 0; start < tokens; start += chunk) {
        const int64_t length = std::min(chunk, tokens - start);
        ggml_tensor *part = ggml_view_4d(ctx0, inputs, n_embd, 1, length, sequences, inputs->nb[1],
                                         inputs->nb[1], inputs->nb[2], start * inputs->nb[1]);
        part = ggml_repeat_4d(ctx0, part, n_embd, poles, length, sequences);
        part = ggml_reshape_3d(ctx0, part, n_embd * poles, length, sequences);
        ggml_tensor *states = depthwise(ggml_concat(ctx0, state, part, 1),
                                        rows_of(powers, chunk - length, length + 1), length - 1);
        if (length > 1) {
            states = ggml_cont(ctx0, rows_of(states, 0, length));
        }
        state = rows_of(states, length - 1, 1);
        states = ggml_reshape_3d(ctx0, states, n_embd, poles, length * sequences);
        ggml_tensor *sums =
            ggml_reshape_3d(ctx0, depthwise(states, own.residues, 0), n_embd, length, sequences);
        outputs = outputs ? ggml_concat(ctx0, outputs, sums, 1) : sums;
        // In this order, a chunk's memory is free before the next needs any.
        ggml_build_forward_expand(gf, outputs);
    }
    ggml_build_forward_expand(gf, ggml_cpy(ctx0, state, stored));
    return outputs;
}

// A row for each power, from the highest down to the zeroth.
ggml_tensor *Graph::powers_of(ggml_tensor *log_poles, int64_t highest) const {
    const int64_t count = ggml_nelements(log_poles);
    ggml_tensor *logs = ggml_reshape_1d(ctx0, log_poles, count);
    logs = ggml_repeat_4d(ctx0, logs, count, highest + 1, 1, 1);
    ggml_tensor *falling = ggml_scale_bias(ctx0, ggml_arange(ctx0, 0, highest + 1, 1), -1, highest);
    return ggml_exp(ctx0, ggml_mul(ctx0, logs, ggml_reshape_2d(ctx0, falling, 1, highest + 1)));
}

// Slides each channel's taps along its rows, which have so many zeros before and after them. ggml
// takes the rows for an image's width, and finds from the strides that the channels lie first.
ggml_tensor *Graph::depthwise(ggml_tensor *inputs, ggml_tensor *taps, int padding) const {
    const int64_t channels = inputs->ne[0];
    ggml_tensor *kernel = ggml_reshape_4d(ctx0, taps, channels, 1, taps->ne[1], 1);
    ggml_tensor *image = ggml_reshape_4d(ctx0, inputs, channels, inputs->ne[1], 1, inputs->ne[2]);
    ggml_tensor *result =
        ggml_conv_2d_dw_direct(ctx0, ggml_permute(ctx0, kernel, 3, 2, 0, 1),
                               ggml_permute(ctx0, image, 2, 0, 1, 3), 1, 1, padding, 0, 1, 1);
    const size_t row_bytes = channels * sizeof(float);
    return ggml_view_3d(ctx0, result, channels, result->ne[0], inputs->ne[2], row_bytes,
                        row_bytes * result->ne[0], 0);
}

// The sources are the inputs, the state and the weights. Null unless the CPU has all but the first,
// since the kernel changes the state where it lies.
ggml_tensor *Graph::on_cpu(ggml_custom_op_t kernel, std::vector<ggml_tensor *> sources) const {
    const auto is_in_ram = [](const ggml_tensor *tensor) {
        return ggml_backend_buffer_is_host((tensor->view_src ? tensor->view_src : tensor)->buffer);
    };
    if (!kernel || !std::all_of(sources.begin() + 1, sources.end(), is_in_ram)) {
        return nullptr;
    }
    const int64_t *sizes = sources[0]->ne;
    ggml_tensor *outputs =
        ggml_custom_4d(ctx0, GGML_TYPE_F32, sizes[0], sizes[1], sizes[2], 1, sources.data(),
                       sources.size(), kernel, GGML_N_TASKS_MAX, nullptr);
    ggml_backend_sched_set_tensor_backend(sched, outputs, backend_cpu);
    return outputs;
}

// Of each sequence.
ggml_tensor *Graph::rows_of(ggml_tensor *tensor, int64_t first, int64_t count) const {
    return ggml_view_3d(ctx0, tensor, tensor->ne[0], count, tensor->ne[2], tensor->nb[1],
                        tensor->nb[2], first * tensor->nb[1]);
}

} // namespace

std::unique_ptr<llm_graph_context> Evo2::build_arch_graph(const llm_graph_params &params) const {
    return std::make_unique<Graph>(*this, params);
}
