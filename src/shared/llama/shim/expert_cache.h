#pragma once

// The cache of experts on one card: the layers whose experts lie in RAM, and the memory that is
// lent to their slabs. It has whatever the card has free, and gives way to any other buffer.
//
// ggml is told that these experts are on the card, so it gives the card the whole graph.
// `ExpertRunner` then steps in wherever they are needed.

#include "expert_runner.h"

#include <optional>

class ExpertCache {
public:
    // One layer's tensors in RAM.
    struct Tensors {
        std::vector<ggml_tensor *> weights;
        // Biases and scales, which get a copy on the card.
        std::vector<ggml_tensor *> small;
        int used;
    };

    // In a dry run it allocates nothing. Otherwise `start` has to follow.
    ExpertCache(ggml_backend_dev_t card, const std::vector<Tensors> &of_layers);
    // The model's tensors are then as they were.
    ~ExpertCache();

    // Returns false if the card refuses the buffers that every step needs. It will keep no more
    // than `most_share` of its experts.
    bool start(lw_expert_settings settings, double most_share);
    bool is_started() const { return runner.has_value(); }

    ggml_status run(ggml_backend_t stream, ggml_cgraph *graph, Launcher launch);
    // Between steps. Gives way to other programs, and if it `may_grow` shares out what is free.
    void tend(bool may_grow);
    // Before another buffer of this size is allocated.
    void make_room(size_t bytes);
    // Gives all back, and takes nothing for so long. Returns whether it had anything.
    bool release(int64_t pause_us);

    bool has(const ggml_tensor *weights) const { return taken.layers.count(weights) > 0; }
    lw_expert_figures figures() const;
    // On the card, and of pinned memory, however much is cached.
    size_t fixed_bytes() const { return staging_bytes + ExpertRunner::SLOTS_BYTES + small_bytes; }
    size_t pinned_bytes() const { return Uploader::pinned_bytes(needs_ring); }

    ggml_backend_device *const card;

private:
    size_t held_bytes() const;
    int64_t free_bytes() const;
    // What it may still take, or if that is negative should give back.
    int64_t room() const;
    bool drop_some();
    void fit_staging();
    std::vector<int> shares_of_slots() const;
    void resize(ExpertLayer &layer, int slots);

    TakenWeights taken;
    std::deque<ExpertLayer> layers;
    ggml_backend_buffer_ptr stand_in;
    size_t expert_bytes = 0;
    size_t staging_bytes = 0;
    size_t small_bytes = 0;
    bool needs_ring = false;

    size_t most_bytes = 0;
    int64_t kept_free = 0;
    int64_t paused_until_us = 0;
    // Its own allocations, and those within a step, must not make it give way.
    bool is_busy = false;

    ggml_backend_buffer_ptr fixed;
    ggml_backend_buffer_ptr slots;
    ggml_backend_ptr copier;
    std::optional<Uploader> uploader;
    std::optional<Staging> staging;
    std::optional<ExpertRunner> runner;
};
