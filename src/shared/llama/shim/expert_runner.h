#pragma once

// Computes a card's graph whose experts lie in RAM.
//
// At each block it waits for the router's choice. The card computes the experts that it has. The
// CPU computes the others meanwhile, and its results are written over the card's. In a larger batch
// some or all of those are uploaded instead, by what each way is measured to cost.

#include "expert_costs.h"
#include "expert_staging.h"
#include "shim.h"

// Launches a graph as it is.
using Launcher = ggml_status (*)(ggml_backend_t, ggml_cgraph *);

class ExpertRunner {
public:
    // On the card, for the choices of one block.
    static constexpr size_t SLOTS_BYTES = 256 << 10;

    // `slots` is a buffer of that size. With `is_forced`, it never leaves the cache out.
    ExpertRunner(const TakenWeights &taken, Uploader &uploader, Staging &staging,
                 ggml_backend_buffer_t slots, lw_threads threads, bool is_forced);

    ggml_status run(ggml_backend_t stream, ggml_cgraph *graph, Launcher launch);
    bool pays() const { return payoff.pays(); }

    // Each expert that a block needs counts once, for however many tokens.
    uint64_t lookups = 0;
    uint64_t hits = 0;

private:
    // The experts that a block needs, by where they come from.
    struct Shares {
        std::vector<int> cached;
        std::vector<int> sent;
        std::vector<int> on_cpu;
        // What waiting for the last two is expected to take.
        double seconds = 0;
    };

    // Pinned memory that grows as needed.
    struct Pinned {
        ggml_backend_buffer_ptr buffer;
        char *with_room_for(size_t bytes, ggml_backend_dev_t card);
    };

    ggml_status run_blocks(CutGraph &cut, bool uses_cache);
    bool fetch_choices(const Block &block);
    void fetch_input(const Block &block);
    Shares share_out(const Block &block, bool uses_cache);
    void prefetch_if_it_pays(const Block &next, double lead_seconds, double waiting_seconds);
    ggml_status run_on_slab(Block &block, const Shares &shares);
    ggml_status run_on_staging(Block &block, const Shares &shares);
    void complete(Staging::Load &load, const std::vector<int> &slots_before);
    ggml_status run_on_cpu(const Block &block, const std::vector<int> &experts);
    void send_cpu_results(const Block &block);

    const TakenWeights &taken;
    Uploader &uploader;
    Staging &staging;
    ggml_backend_buffer *const slots;
    const lw_threads threads;
    const bool is_forced;
    ggml_backend_ptr cpu;
    CpuCost cpu_cost;
    Payoff payoff;
    // By their first node.
    std::map<const void *, CutGraph> cuts;

    // The rest is of the graph and the block under way.
    ggml_backend_t stream = nullptr;
    Launcher launch = nullptr;
    Pinned pinned_choices, pinned_input, pinned_slots, pinned_results, pinned_zeros;
    std::vector<int32_t> choices;
    // Null until it has been asked for.
    const char *input = nullptr;
    // The places in `choices` of those that the CPU has computed, and their results.
    std::vector<size_t> cpu_places;
    char *cpu_results = nullptr;
    std::vector<uint8_t> cpu_memory;
};
