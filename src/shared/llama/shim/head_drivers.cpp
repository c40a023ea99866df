// Only this source file declares these classes.
#include "speculative.cpp"

#include "head_drivers.h"
#include "parts.h"
#include "shim.h"

#include <utility>

namespace {

template <typename Impl> class Driven : public HeadDriver {
public:
    Driven(const common_params_speculative &params, uint32_t sequences)
        : impl(params, sequences), context(params.draft.ctx_dft) {}

    void refit() override { impl.batch = common_batch(context); }
    bool follow(const common_batch &batch) override { return impl.process(batch); }
    void keep(llama_seq_id sequence, int32_t kept) override {
        impl.accept(sequence, kept - 1, false);
    }
    int32_t longest(size_t) const override { return impl.n_max; }

protected:
    // The head's own hidden state from the pass before, or in the first pass the target's.
    std::vector<float> hidden_for(const Part &part, int32_t pass, const std::vector<float> &first) {
        const float *hidden =
            pass == 0 ? first.data() : llama_get_embeddings_nextn_ith(context, part.row);
        return {hidden, hidden + first.size()};
    }

    Impl impl;
    llama_context *const context;
};

// Multi-token prediction: each place reads a token, and the hidden state before that.
class Mtp : public Driven<common_speculative_impl_draft_mtp> {
public:
    using Driven::Driven;

    // One that shares the target's KV has none of its own to keep in step.
    void continue_at(llama_seq_id sequence, llama_pos position) override {
        if (!impl.is_mem_shared) {
            lw_truncate(context, sequence, position);
        }
    }

    void forget_hidden_state(llama_seq_id sequence) override {
        impl.pending_h[sequence].assign(impl.n_embd, 0.0f);
    }

    common_batch *batch_for(std::vector<Part> &parts, int32_t pass, int32_t) override {
        drafts.resize(parts.size());
        impl.batch.clear();
        for (size_t at = 0; at < parts.size(); at++) {
            Part &part = parts[at];
            std::vector<Input> &draft = drafts[at];
            draft.resize(pass);
            draft.push_back({part.token, hidden_for(part, pass, impl.pending_h[part.sequence])});
            // Each head of a chain has KV of its own, and so reads the whole draft.
            const int32_t first = is_chain() ? 0 : pass;
            if (first == 0) {
                continue_at(part.sequence, part.position);
            }
            for (int32_t place = first; place <= pass; place++) {
                const auto &[token, hidden] = draft[place];
                // One that shares the target's KV drafts every place from the same position.
                const llama_pos position = part.position + (impl.is_mem_shared ? 0 : place);
                part.row = impl.batch.add(token, position, part.sequence, place == pass);
                impl.batch.set_embd(part.row, {hidden.data(), 1, hidden.size()});
            }
        }
        return &impl.batch;
    }

    bool is_chain() const override { return impl.chain_heads; }

private:
    struct Input {
        llama_token token;
        std::vector<float> hidden;
    };
    // What each pass of the draft under way has read, for each of its sequences.
    std::vector<std::vector<Input>> drafts;
};

// EAGLE-3 reads a blend of three layers. A row of its KV pairs that with the next token, so the KV
// is one row behind the target's.
class Eagle : public Driven<common_speculative_impl_draft_eagle3> {
public:
    using Driven::Driven;

    void refit() override {
        Driven::refit();
        impl.batch_enc = common_batch(context);
    }

    void continue_at(llama_seq_id sequence, llama_pos position) override {
        lw_truncate(context, sequence, std::max(position - 1, 0));
        // It has not seen the token before, and a blank row spares it a gap.
        if (std::exchange(impl.pending_pos_last[sequence], position - 1) != position - 1) {
            forget_hidden_state(sequence);
        }
    }

    void forget_hidden_state(llama_seq_id sequence) override {
        impl.pending_g_last[sequence].assign(impl.n_embd_dec, 0.0f);
    }

    llama_pos lag() const override { return 1; }

    // Its graph makes logits for every token, so they cannot be spread over several graphs.
    int32_t longest(size_t sequences) const override {
        return sequences <= context->cparams.n_ubatch ? impl.n_max : 0;
    }

    common_batch *batch_for(std::vector<Part> &parts, int32_t pass, int32_t) override {
        inputs.resize(parts.size());
        impl.batch.clear();
        for (size_t at = 0; at < parts.size(); at++) {
            Part &part = parts[at];
            if (pass == 0) {
                continue_at(part.sequence, part.position);
            }
            inputs[at] = hidden_for(part, pass, impl.pending_g_last[part.sequence]);
            part.row = impl.batch.add(part.token, part.position - 1 + pass, part.sequence, true);
            impl.batch.set_embd(part.row, {inputs[at].data(), 1, inputs[at].size()});
        }
        return &impl.batch;
    }

private:
    std::vector<std::vector<float>> inputs;
};

// DFlash makes its KV from some of the target's layers, and fills in a block of masks at once.
class Flash : public Driven<common_speculative_impl_draft_dflash> {
public:
    using Driven::Driven;

    void refit() override {
        Driven::refit();
        impl.batch_inject = common_batch(context);
    }

    void continue_at(llama_seq_id sequence, llama_pos position) override {
        lw_truncate(context, sequence, position);
    }

    // The places of a block see each other, so all blocks must be in one graph.
    int32_t longest(size_t sequences) const override {
        return std::min<int32_t>(impl.n_max, context->cparams.n_ubatch / sequences - 1);
    }

    common_batch *batch_for(std::vector<Part> &parts, int32_t pass, int32_t length) override {
        impl.batch.clear();
        for (Part &part : parts) {
            if (pass == 0) {
                continue_at(part.sequence, part.position);
                part.row = impl.batch.add(part.token, part.position, part.sequence, true);
                for (int32_t place = 1; place <= length; place++) {
                    impl.batch.add(impl.mask_token_id, part.position + place, part.sequence, true);
                }
            }
            part.row++;
        }
        return pass == 0 ? &impl.batch : nullptr;
    }
};

} // namespace

std::unique_ptr<HeadDriver> HeadDriver::of(llama_context *target, llama_context *head,
                                           uint32_t sequences, int32_t longest) {
    for (const int32_t layer : head->model.target_layer_ids) {
        const bool is_shown = static_cast<uint32_t>(layer) == target->model.hparams.n_layer()
                                  ? target->gf_res_reserve->get_h_nextn()
                                  : target->gf_res_reserve->get_layer_inp(layer);
        if (!is_shown) {
            throw std::runtime_error("this architecture does not show its layers to a head");
        }
    }
    common_log_set_verbosity_thold(-1);
    common_params_speculative params;
    params.draft.ctx_tgt = target;
    params.draft.ctx_dft = head;
    params.draft.n_max = longest;
    params.draft.backend_sampling = false;
    switch (head->model.arch) {
    case LLM_ARCH_EAGLE3:
        return std::make_unique<Eagle>(params, sequences);
    case LLM_ARCH_DFLASH:
        return std::make_unique<Flash>(params, sequences);
    default:
        return std::make_unique<Mtp>(params, sequences);
    }
}

extern "C" {

bool lw_vocabularies_match(const llama_model *target, const llama_model *draft) noexcept {
    return common_speculative_are_compatible(target, draft);
}

// Whether an EAGLE-3 or a DFlash has the sizes of this target, which llama.cpp would only assert.
bool lw_head_reads_layers_of(const llama_model *head, const llama_model *target) noexcept {
    const std::vector<int32_t> &layers = head->target_layer_ids;
    const uint32_t width = target->hparams.n_embd;
    // EAGLE-3 can read the last layer's output too.
    const uint32_t inputs = target->hparams.n_layer() + (head->arch == LLM_ARCH_EAGLE3);
    const auto exists = [&](uint32_t layer) { return layer < inputs; };
    const bool borrows_weights = !head->tok_embd || !head->output;
    return !layers.empty() && std::all_of(layers.begin(), layers.end(), exists) &&
           head->hparams.n_embd_inp_enc() == layers.size() * width &&
           (!borrows_weights || head->hparams.n_embd == width);
}

// DFlash 2 and DSpark have the same architecture, but their drafts are not in their logits alone.
bool lw_is_plain_dflash(const llama_model *head) noexcept {
    return !head->dflash_selector_hidden && !head->dspark_markov_w1 &&
           head->vocab.token_mask() != LLAMA_TOKEN_NULL;
}
}
