#pragma once

// What the shim keeps beside each context, from `lw_adopt` until `lw_free`.

#include "downloads.h"
#include "draft_vocabulary.h"
#include "pinned.h"
#include "shortlist.h"
#include "tape.h"

struct Companion {
    static Companion &of(const llama_context *context);

    // Rows of the latest step's logits that have stayed on the card.
    struct LeftLogits {
        ggml_tensor tensor;
        int64_t first_row;
        std::vector<bool> is_fetched;
    };

    std::unique_ptr<Downloader> downloader;
    // Any of these may be null. A plan's context has a shortlist too, only to size it.
    std::unique_ptr<KeptPinnedMemory> host_compute;
    std::unique_ptr<Shortlist> shortlist;
    std::unique_ptr<LeftLogits> left_logits;
    std::unique_ptr<Tape> tape;
    std::unique_ptr<DraftVocabulary> draft_vocabulary;

    // These are of the largest step that the context can take, as it is now.
    size_t scratch_bytes = 0;
    size_t shortlist_bytes = 0;
    // The size of the heads that a card's flash attention does not take, or zero.
    int32_t unsupported_head = 0;

    bool is_in_base_tier = false;
    bool holds_reserves = false;
    // The tape has been reserved since the compute buffers last were.
    bool has_tried_tape = false;
};

// For just after llama.cpp has reserved its compute buffers.
void measure_largest_step(llama_context *context);
