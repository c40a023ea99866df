#pragma once

// The likeliest tokens of each row of logits, picked on the card. A row is a megabyte, and a
// sampler seldom needs more of it than these.
//
// llama.cpp's own samplers for devices add nodes for each sequence, sort whole rows on CUDA, and
// leave no way to the rest of a row. So this is a small graph of its own, which runs after the
// model's, while the logits stay where they are.

#include "ggml-cpp.h"
#include "shim.h"

#include <vector>

class Shortlist {
public:
    // Null if the stream's device cannot pick them.
    static std::unique_ptr<Shortlist> on(ggml_backend_t stream, int64_t vocabulary);

    // What it takes of the card for so many rows.
    size_t bytes_for(int64_t rows);
    // Returns false if that is refused.
    bool reserve(int64_t rows);
    // Queues the picking and the download of its results. Returns false if the card has refused.
    bool launch(const ggml_tensor *logits);
    // Once the stream has been synchronised. They are in no order.
    void read(int64_t row, lw_candidate *candidates) const;

    ggml_backend *const stream;

private:
    // Keeps the groups of neighbours that have the highest logits. The best tokens are all in them.
    struct Round {
        // A power of two.
        int64_t group;
        ggml_tensor *kept;
    };

    Shortlist(ggml_backend_t stream, int64_t vocabulary) : stream(stream), vocabulary(vocabulary) {}
    void build(int64_t rows, const ggml_tensor *logits);
    // Where one row of the results of a round lies on the host. The logits follow the last round's.
    char *result(size_t round, int64_t row) const;

    const int64_t vocabulary;
    int64_t reserved_rows = 0;
    // The graph's nodes keep their addresses, since ggml-cuda knows a graph by its first.
    std::vector<uint8_t> nodes;
    ggml_context_ptr builder;
    ggml_cgraph *graph = nullptr;
    ggml_tensor *input = nullptr;
    ggml_tensor *best = nullptr;
    std::vector<Round> rounds;
    ggml_gallocr_ptr buffer;
    ggml_backend_buffer_ptr results;
};
