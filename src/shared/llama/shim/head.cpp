// Drafting with a head, which reads its target's hidden states.
//
// The head's own KV is made from those, and they exist only while a token is computed. So its rows
// are shared, saved and restored with the target's. It has gaps where it did not follow, which make
// its drafts less informed, but they are only drafts.

#include "cells.h"
#include "companion.h"
#include "head_drivers.h"
#include "llama-ext.h"
#include "llama-impl.h"
#include "shim.h"
#include "step.h"

namespace {

// llama.cpp refuses a batch that does not begin where its sequence ends. While this lasts, a
// sequence that has a gap seems to have none.
class Bridges {
public:
    explicit Bridges(const llama_context *context) : caches(Parts(context).own_caches()) {}

    void reach(llama_seq_id sequence, llama_pos position) {
        for (llama_kv_cache *cache : caches) {
            Positions &held = cells_of(*cache).seq_pos[sequence];
            if (!held.empty() && held.rbegin()->first + 1 < position) {
                const auto last = held.emplace(position - 1, held.rbegin()->second).first;
                added.emplace_back(&held, *last);
            }
        }
    }

    ~Bridges() {
        for (const auto &[held, last] : added) {
            held->erase(last);
        }
    }

private:
    using Positions = std::set<std::pair<llama_pos, uint32_t>>;

    const std::vector<llama_kv_cache *> caches;
    std::vector<std::pair<Positions *, Positions::value_type>> added;
};

} // namespace

struct lw_head {
    std::unique_ptr<HeadDriver> driver;
    llama_context *context;

    DraftVocabulary *vocabulary() const { return Companion::of(context).draft_vocabulary.get(); }

    // Returns false if it has given no logits.
    bool compute(common_batch &batch, bool is_narrow) const {
        std::vector<llama_seq_id> of_tokens;
        int64_t outputs = 0;
        for (const auto &token : batch.tokens) {
            of_tokens.push_back(token.seq_id);
            outputs += token.output;
        }
        const Focus focus(context, of_tokens.data(), of_tokens.size());
        const auto launch = [&] {
            return llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get());
        };
        if (vocabulary()) {
            vocabulary()->expect(is_narrow);
        }
        const bool has_logits = is_narrow ? vocabulary()->launch_narrow(launch)
                                          : launch_and_shortlist(context, outputs, launch) == 0;
        llama_synchronize(context);
        return has_logits;
    }
};

extern "C" {

lw_head *lw_head_new(llama_context *target, llama_context *head, int32_t sequences,
                     int32_t longest) noexcept {
    // llama.cpp takes EAGLE-3 and DFlash for encoders, and gives those a row for a whole batch.
    head->cparams.n_outputs_max =
        std::min(head->cparams.n_outputs_max, target->cparams.n_outputs_max);
    try {
        std::unique_ptr<HeadDriver> driver = HeadDriver::of(target, head, sequences, longest);
        // That has changed what the two graphs keep, and a plan must know what they now take.
        for (llama_context *context : {target, head}) {
            if (context->model.hparams.no_alloc && context->sched_need_reserve) {
                context->sched_reserve();
            }
        }
        return new lw_head{std::move(driver), head};
    } catch (const std::exception &error) {
        LLAMA_LOG_ERROR("%s\n", error.what());
        return nullptr;
    }
}

void lw_head_free(lw_head *head) noexcept { delete head; }

void lw_head_refit(lw_head *head) noexcept { head->driver->refit(); }

lw_head_rows lw_head_own_rows(const lw_head *head) noexcept {
    const llama_kv_cache *rows = Parts(head->context).rows;
    if (!rows || rows->other || rows->layers.empty()) {
        return {};
    }
    size_t row_bytes = 0;
    for (const Plane &plane : planes_of(*rows)) {
        row_bytes += plane.row_bytes();
    }
    return {head->context, head->driver->lag(), row_bytes, 0};
}

// For a sequence that will go on from this length, which is not where the head has followed it to.
void lw_head_truncate(lw_head *head, llama_seq_id sequence, llama_pos length) noexcept {
    head->driver->continue_at(sequence, length);
    head->driver->forget_hidden_state(sequence);
}

// Shows the head the batch that the target has just computed.
bool lw_head_follow(lw_head *head, const llama_token *tokens, const llama_pos *positions,
                    const llama_seq_id *sequences, size_t count) noexcept {
    try {
        common_batch batch;
        Bridges bridges(head->context);
        for (size_t at = 0; at < count; at++) {
            if (at == 0 || sequences[at] != sequences[at - 1]) {
                head->driver->continue_at(sequences[at], positions[at]);
                bridges.reach(sequences[at], positions[at] - head->driver->lag());
            }
            batch.add(tokens[at], positions[at], sequences[at], false);
        }
        const Focus focus(head->context, sequences, count);
        return head->driver->follow(batch);
    } catch (const std::exception &) {
        return false;
    }
}

void lw_head_keep(lw_head *head, llama_seq_id sequence, llama_pos length, int32_t kept) noexcept {
    head->driver->keep(sequence, kept);
    head->driver->continue_at(sequence, length);
}

size_t lw_head_longest(const lw_head *head, size_t sequences) noexcept {
    return std::max(head->driver->longest(sequences), 0);
}

// One pass, from zero, of a draft of `length`. Each token is its sequence's latest: the first at
// these positions, and any later one drafted. Writes where each one's logits are, and returns false
// if there are none.
bool lw_head_pass(lw_head *head, const llama_token *tokens, const llama_pos *positions,
                  const llama_seq_id *sequences, size_t count, int32_t pass, int32_t length,
                  bool is_narrow, int32_t *rows) noexcept {
    std::vector<HeadDriver::Part> parts;
    for (size_t at = 0; at < count; at++) {
        parts.push_back({sequences[at], positions[at], tokens[at], rows[at]});
    }
    common_batch *batch = head->driver->batch_for(parts, pass, length);
    for (size_t at = 0; at < count; at++) {
        rows[at] = parts[at].row;
    }
    llama_set_nextn_layer_offset(head->context, head->driver->is_chain() ? pass : 0);
    const bool has_logits = !batch || head->compute(*batch, is_narrow);
    llama_set_nextn_layer_offset(head->context, 0);
    return has_logits;
}

// Each head of a chain may have an output matrix of its own, so those do without.
void lw_head_add_vocabulary(lw_head *head) noexcept {
    Companion &companion = Companion::of(head->context);
    if (companion.shortlist && !head->driver->is_chain()) {
        companion.draft_vocabulary =
            DraftVocabulary::of(head->context, companion.shortlist->stream);
    }
}

size_t lw_head_vocabulary_rows(const lw_head *head) noexcept {
    return head->vocabulary() ? head->vocabulary()->size() : 0;
}

void lw_head_put(lw_head *head, size_t row, llama_token token) noexcept {
    head->vocabulary()->put(row, token);
}

// The sequences must be in one graph, whose logits then stay on the card.
bool lw_head_can_narrow(const lw_head *head, size_t sequences) noexcept {
    return head->vocabulary() && head->vocabulary()->is_reserved() &&
           sequences <= head->context->cparams.n_ubatch;
}

// For this row of the latest pass, which was narrow.
void lw_head_shortlist(const lw_head *head, size_t row, lw_candidate *candidates) noexcept {
    head->vocabulary()->shortlist->read(row, candidates);
}
}
