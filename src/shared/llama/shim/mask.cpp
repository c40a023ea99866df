#include "mask.h"
#include "cells.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace {

// That of the rows, in the inputs of the architectures that `Parts` knows.
ggml_tensor *mask_of(llm_graph_input_i &input) {
    if (auto *plain = exactly<llm_graph_input_attn_kv>(&input)) {
        return plain->self_kq_mask;
    }
    if (auto *windowed = exactly<llm_graph_input_attn_kv_iswa>(&input)) {
        return windowed->self_kq_mask;
    }
    auto *hybrid = exactly<llm_graph_input_mem_hybrid>(&input);
    return hybrid ? hybrid->inp_attn->self_kq_mask : nullptr;
}

// The standard library has no way to a bitset's next bit.
template <typename Visit> void for_each_in(const Sequences &sequences, Visit visit) {
    uint64_t words[LLAMA_MAX_SEQ / 64];
    static_assert(sizeof words == sizeof sequences);
    std::memcpy(words, &sequences, sizeof words);
    for (size_t at = 0; at < std::size(words); at++) {
        for (uint64_t word = words[at]; word != 0; word &= word - 1) {
            visit(64 * at + __builtin_ctzll(word));
        }
    }
}

// Zero lets a token see a cell, in either precision.
template <typename Value>
void write_mask(llama_kv_cache &cache, const llama_ubatch &pass, Value *mask, uint32_t width,
                Value hidden) {
    const llama_kv_cells &cells = cells_of(cache);
    Sequences in_pass;
    for (uint32_t token = 0; token < pass.n_tokens; token++) {
        in_pass.set(pass.seq_id[token][0]);
    }
    const std::vector<CellIndex::Page> &pages = CellIndex::of(cache).pages_before_the_step();
    // Who sees all of each page, and each sequence's cells in the other pages.
    std::vector<Sequences> seen_whole((width + CellIndex::PAGE - 1) / CellIndex::PAGE);
    std::vector<uint32_t> scattered[LLAMA_MAX_SEQ];
    for (uint32_t start = 0; start < width; start += CellIndex::PAGE) {
        const CellIndex::Page &page = pages[start / CellIndex::PAGE];
        // A page that was full has none of this step's rows, so its owners' tokens come after it.
        if (page.used == CellIndex::PAGE && ((page.any ^ page.all) & in_pass).none()) {
            seen_whole[start / CellIndex::PAGE] = page.all;
            continue;
        }
        for (uint32_t cell = start; cell < std::min(start + CellIndex::PAGE, width); cell++) {
            for_each_in(cells.seq_get_all(cell) & in_pass,
                        [&](size_t sequence) { scattered[sequence].push_back(cell); });
        }
    }
    for (uint32_t token = 0; token < pass.n_tokens; token++, mask += width) {
        const llama_seq_id sequence = pass.seq_id[token][0];
        for (uint32_t start = 0; start < width; start += CellIndex::PAGE) {
            std::fill_n(mask + start, std::min(CellIndex::PAGE, width - start),
                        seen_whole[start / CellIndex::PAGE][sequence] ? Value{} : hidden);
        }
        for (uint32_t cell : scattered[sequence]) {
            mask[cell] = cells.pos_get(cell) <= pass.pos[token] ? Value{} : hidden;
        }
    }
}

// Stands in for the input that has the mask, and has that take it to be empty.
class MaskedInput : public llm_graph_input_i {
public:
    MaskedInput(llm_graph_input_ptr input, llama_kv_cache &cache)
        : input(std::move(input)), cache(cache) {}

    bool can_reuse(const llm_graph_params &params) override { return input->can_reuse(params); }

    void set_input(const llama_ubatch *pass) override {
        ggml_tensor *mask = mask_of(*input);
        const int64_t width = mask->ne[0];
        mask->ne[0] = 0;
        input->set_input(pass);
        mask->ne[0] = width;
        // A graph that only stores rows has no memory for it.
        if (mask->buffer && mask->type == GGML_TYPE_F16) {
            write_mask(cache, *pass, static_cast<ggml_fp16_t *>(mask->data), width,
                       ggml_fp32_to_fp16(-INFINITY));
        } else if (mask->buffer) {
            write_mask(cache, *pass, static_cast<float *>(mask->data), width, -INFINITY);
        }
    }

private:
    const llm_graph_input_ptr input;
    llama_kv_cache &cache;
};

} // namespace

void take_over_mask(llama_context *context) {
    llama_kv_cache *cache = Parts(context).rows;
    if (!cache || cache->n_swa > 0 || cache->swa_type != LLAMA_SWA_TYPE_NONE ||
        !context->cparams.causal_attn || context->model.hparams.use_alibi) {
        return;
    }
    for (llm_graph_input_ptr &input : context->get_gf_res_prev()->inputs) {
        if (mask_of(*input)) {
            input = std::make_unique<MaskedInput>(std::move(input), *cache);
        }
    }
}
