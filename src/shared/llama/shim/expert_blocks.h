#pragma once

// A card's graph, cut wherever it needs experts that are in RAM. A *block* is the nodes from one
// layer's first product with them to its last.

#include "expert_layer.h"
#include "ggml-impl.h"

#include <map>

// What stands in for the weights in RAM, so that ggml gives their operations to a card.
struct TakenWeights {
    std::map<const ggml_tensor *, ExpertLayer *> layers;
    // Each as it lies in RAM. The experts' biases and scales are among them.
    std::map<const ggml_tensor *, ggml_tensor> in_ram;
};

struct Block {
    int64_t used() const { return chosen->ne[0]; }
    int64_t tokens() const { return chosen->ne[1]; }
    ggml_tensor *result() const { return nodes.nodes[nodes.n_nodes - 1]; }

    ExpertLayer *layer;
    // All that comes between the last block and this one.
    ggml_cgraph before;
    ggml_cgraph nodes;
    // Where in `nodes` the products are.
    std::vector<int> products;
    // The router's choice, and what the first product multiplies.
    ggml_tensor *chosen;
    ggml_tensor *input;

    // Whether the CPU can compute its result for any of the choices.
    bool suits_the_cpu = false;
    // Whether nothing else is among its nodes.
    bool is_pure = false;
    // What the CPU needs for each choice.
    size_t bytes_per_choice = 0;

    // The choices as slots, and the generation of the slab for which `nodes` has its uid.
    ggml_tensor slots = {};
    uint64_t generation = 0;
};

struct CutGraph {
    CutGraph(ggml_cgraph *graph, const TakenWeights &taken);

    uint64_t uid;
    std::vector<Block> blocks;
    ggml_cgraph rest;
};

// A block's operations on the CPU, for a list of choices: each is a token's input and an expert.
class BlockOnCpu {
public:
    // Without `memory`, it only finds out what that would take.
    BlockOnCpu(const Block &block, const TakenWeights &taken, int64_t choices,
               std::vector<uint8_t> *memory);

    ggml_tensor *inputs;
    ggml_tensor *experts;
    // Null if the block has an operation that this does not know.
    ggml_tensor *result;
    ggml_cgraph *graph = nullptr;
    // By the block's tensors.
    std::map<const ggml_tensor *, ggml_tensor *> counterparts;

private:
    ggml_tensor *counterpart_of(const ggml_tensor *tensor);
    ggml_tensor *make(const ggml_tensor *tensor);

    const Block &block;
    const TakenWeights &taken;
    const int64_t choices;
    ggml_context_ptr context;
};
