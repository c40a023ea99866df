#include "expert_blocks.h"

#include <algorithm>
#include <cstring>

namespace {

// The longest activation that llama.cpp has takes about half as many.
constexpr size_t MOST_TENSORS = 64;

// ggml-cuda replays a graph without looking at it for as long as its uid stays.
ggml_cgraph part_with_uid(ggml_cgraph *graph, int start, int end) {
    ggml_cgraph part = ggml_graph_view(graph, start, end);
    part.uid = ggml_graph_next_uid();
    return part;
}

ExpertLayer *layer_of(const ggml_tensor *node, const TakenWeights &taken) {
    for (int at = 0; at < GGML_MAX_SRC; at++) {
        const auto found = node->src[at] ? taken.layers.find(node->src[at]) : taken.layers.end();
        if (found != taken.layers.end()) {
            // The card would take their address for one of its own.
            GGML_ASSERT(node->op == GGML_OP_MUL_MAT_ID && at == 0 &&
                        "experts are used in an unknown way; try --expert-cache off");
            return found->second;
        }
    }
    return nullptr;
}

// The card computes nonsense for the choices that the CPU takes, and only the result is put right.
bool hides_its_values(const Block &block, const BlockOnCpu &on_cpu) {
    std::map<const ggml_tensor *, int> uses;
    for (const auto &[tensor, counterpart] : on_cpu.counterparts) {
        for (const ggml_tensor *source : tensor->src) {
            uses[source]++;
        }
    }
    for (int at = 0; at + 1 < block.nodes.n_nodes; at++) {
        const ggml_tensor *node = block.nodes.nodes[at];
        const bool is_product = std::count(block.products.begin(), block.products.end(), at) > 0;
        const bool is_needed = on_cpu.counterparts.count(node) > 0;
        if (is_needed ? uses[node] != ggml_node_get_use_count(&block.nodes, at) : is_product) {
            return false;
        }
    }
    return true;
}

void examine(Block &block, const TakenWeights &taken) {
    const BlockOnCpu on_cpu(block, taken, 1, nullptr);
    block.suits_the_cpu = on_cpu.result && block.input->type == GGML_TYPE_F32 &&
                          ggml_is_contiguous_rows(block.input) && hides_its_values(block, on_cpu);
    block.is_pure = std::all_of(
        block.nodes.nodes, block.nodes.nodes + block.nodes.n_nodes, [&](const ggml_tensor *node) {
            return on_cpu.counterparts.count(node) > 0 || ggml_op_is_empty(node->op);
        });
    for (const auto &[tensor, counterpart] : on_cpu.counterparts) {
        if (counterpart && !counterpart->data && !counterpart->view_src) {
            block.bytes_per_choice += GGML_PAD(ggml_nbytes(counterpart), GGML_MEM_ALIGN);
        }
    }
}

} // namespace

CutGraph::CutGraph(ggml_cgraph *graph, const TakenWeights &taken) : uid(graph->uid) {
    int start = 0;
    int end = 0;
    for (int at = 0; at < graph->n_nodes; at++) {
        ggml_tensor *node = graph->nodes[at];
        ExpertLayer *layer = layer_of(node, taken);
        if (!layer) {
            continue;
        }
        if (blocks.empty() || blocks.back().layer != layer ||
            blocks.back().chosen != node->src[2]) {
            blocks.push_back(
                {layer, part_with_uid(graph, end, at), {}, {}, node->src[2], node->src[1]});
            start = at;
        }
        end = at + 1;
        blocks.back().products.push_back(at - start);
        blocks.back().nodes = ggml_graph_view(graph, start, end);
    }
    rest = part_with_uid(graph, end, graph->n_nodes);
    for (Block &block : blocks) {
        examine(block, taken);
    }
}

BlockOnCpu::BlockOnCpu(const Block &block, const TakenWeights &taken, int64_t choices,
                       std::vector<uint8_t> *memory)
    : block(block), taken(taken), choices(choices) {
    const size_t bytes = MOST_TENSORS * ggml_tensor_overhead() +
                         ggml_graph_overhead_custom(MOST_TENSORS, false) +
                         (memory ? choices * block.bytes_per_choice : 0);
    if (memory && memory->size() < bytes) {
        memory->resize(bytes);
    }
    context.reset(ggml_init({bytes, memory ? memory->data() : nullptr, !memory}));
    // They are all one token's, as it were, so that each expert's weights are read once.
    inputs = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, block.input->ne[0], choices);
    experts = ggml_new_tensor_1d(context.get(), GGML_TYPE_I32, choices);
    counterparts = {{block.input, inputs}, {block.chosen, experts}};
    result = counterpart_of(block.result());
    if (result && memory) {
        graph = ggml_new_graph_custom(context.get(), MOST_TENSORS, false);
        ggml_build_forward_expand(graph, result);
    }
}

ggml_tensor *BlockOnCpu::counterpart_of(const ggml_tensor *tensor) {
    const auto [entry, is_new] = counterparts.emplace(tensor, nullptr);
    if (is_new && counterparts.size() <= MOST_TENSORS) {
        entry->second = make(tensor);
    }
    return entry->second;
}

ggml_tensor *BlockOnCpu::make(const ggml_tensor *tensor) {
    if (const auto weights = taken.in_ram.find(tensor); weights != taken.in_ram.end()) {
        return const_cast<ggml_tensor *>(&weights->second);
    }
    // llama.cpp repeats the experts' scales for each token, and then picks those of its choices.
    const bool spreads_scales = tensor->op == GGML_OP_REPEAT || tensor->op == GGML_OP_RESHAPE;
    const bool has_a_row_for_each_choice =
        tensor->ne[1] == block.used() && tensor->ne[2] == block.tokens() && tensor->ne[3] == 1;
    if (tensor->type != GGML_TYPE_F32 || !tensor->src[0] ||
        !(spreads_scales || has_a_row_for_each_choice)) {
        return nullptr;
    }
    ggml_tensor *sources[GGML_MAX_SRC] = {};
    for (int at = 0; at < GGML_MAX_SRC && tensor->src[at]; at++) {
        if (!(sources[at] = counterpart_of(tensor->src[at]))) {
            return nullptr;
        }
    }
    ggml_tensor *const first = sources[0];
    switch (tensor->op) {
    case GGML_OP_RESHAPE:
        return taken.in_ram.count(tensor->src[0]) > 0 && tensor->ne[0] == 1
                   ? ggml_reshape_2d(context.get(), first, 1, ggml_nelements(first))
                   : nullptr;
    case GGML_OP_REPEAT:
        return first->op == GGML_OP_RESHAPE ? first : nullptr;
    // One half of a fused gate and up.
    case GGML_OP_VIEW:
        return tensor->nb[1] == first->nb[1] &&
                       tensor->view_offs + tensor->ne[0] * sizeof(float) <= first->nb[1]
                   ? ggml_view_2d(context.get(), first, tensor->ne[0], choices, first->nb[1],
                                  tensor->view_offs)
                   : nullptr;
    case GGML_OP_MUL_MAT_ID:
    case GGML_OP_ADD_ID:
    case GGML_OP_GET_ROWS:
    case GGML_OP_GLU:
    case GGML_OP_UNARY:
    case GGML_OP_CLAMP:
    case GGML_OP_SCALE:
    case GGML_OP_SQR:
    case GGML_OP_MUL: {
        ggml_tensor *made =
            ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, tensor->ne[0], choices);
        made->op = tensor->op;
        std::memcpy(made->op_params, tensor->op_params, sizeof made->op_params);
        std::copy_n(sources, GGML_MAX_SRC, made->src);
        return made;
    }
    default:
        return nullptr;
    }
}
