#pragma once

// What differs between the kinds of head: how each follows its target, and what a pass is given.
// The following is done by llama.cpp's common_speculative, but its drafts are always greedy and
// sampled on the host, so ours are made from its state.

#include "common.h"

#include <memory>

class HeadDriver {
public:
    // One sequence's part in a pass of a draft.
    struct Part {
        llama_seq_id sequence;
        // That of the token which the draft follows.
        llama_pos position;
        // That token in the first pass, and then the one that was drafted last.
        llama_token token;
        // Where the logits of the pass before were. It is set to where this one's are.
        int32_t row;
    };

    // Throws if the head does not fit the target.
    static std::unique_ptr<HeadDriver> of(llama_context *target, llama_context *head,
                                          uint32_t sequences, int32_t longest);
    virtual ~HeadDriver() = default;

    // After a resize: batches have the limits that the context had when they were made.
    virtual void refit() = 0;
    // Drops what it has of the sequence from the target's token at this position on.
    virtual void continue_at(llama_seq_id sequence, llama_pos position) = 0;
    // The target's token before the next one is not the last that it has followed.
    virtual void forget_hidden_state(llama_seq_id) {}
    // By so many positions its rows are behind the tokens that they depend on.
    virtual llama_pos lag() const { return 0; }
    // The batch is the one that the target has just computed.
    virtual bool follow(const common_batch &batch) = 0;
    // Of the sequence's tokens in that batch, only `kept` stay.
    virtual void keep(llama_seq_id sequence, int32_t kept) = 0;

    // The longest draft that it can make for so many sequences.
    virtual int32_t longest(size_t sequences) const = 0;
    // What to compute for this pass of a draft of `length`. Null if an earlier pass has its logits.
    virtual common_batch *batch_for(std::vector<Part> &parts, int32_t pass, int32_t length) = 0;
    // Each place of a draft has a head of its own.
    virtual bool is_chain() const { return false; }
};
