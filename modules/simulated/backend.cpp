// Simulated cards, as a ggml back end for tests. They compute with the CPU's kernels. What they
// have of a GPU is its memory, which is separate, scarce and shared with other programs, and its
// faults.
//
//   LONGWICK_SIMULATED_MIB     each card's size, such as 8192,4096; by default one card of 12 GiB
//   LONGWICK_SIMULATED_PANELS  a folder with each card's panel (panel.h), named as the card
//   LONGWICK_SIMULATED_KIND    `unified`: its memory is the host's, and it maps files, as Metal
//   does
//                              `hollow`: it only writes its KV, so that real sizes take no time

#include "card.h"
#include "ggml-impl.h"

#include <cstdlib>
#include <cstring>
#include <deque>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace {

// They stay where they are, since ggml keeps pointers into them until the process ends.
std::deque<Card> &cards = *new std::deque<Card>;

bool is_kind(const std::string &kind) {
    const char *given = std::getenv("LONGWICK_SIMULATED_KIND");
    return given && given == kind;
}

ggml_backend_dev_t cpu() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

ggml_backend_t kernels_of(ggml_backend_t backend) {
    return static_cast<ggml_backend_t>(backend->context);
}

// All bits set is not a number, in every type of KV and in every result.
ggml_status compute_nan(ggml_backend_t backend, ggml_cgraph *graph) {
    std::vector<std::pair<void *, size_t>> spoilt;
    for (int at = 0; at < graph->n_nodes; at++) {
        const ggml_tensor *node = graph->nodes[at];
        for (int64_t row = 0; node->op == GGML_OP_SET_ROWS && row < node->src[1]->ne[0]; row++) {
            const int64_t cell = static_cast<const int64_t *>(node->src[1]->data)[row];
            spoilt.emplace_back(static_cast<char *>(node->data) + cell * node->nb[1], node->nb[1]);
        }
        if (node->type == GGML_TYPE_F32 && (node->flags & GGML_TENSOR_FLAG_OUTPUT)) {
            spoilt.emplace_back(node->data, ggml_nbytes(node));
        }
    }
    const ggml_status status = ggml_backend_graph_compute(kernels_of(backend), graph);
    for (const auto &[bytes, size] : spoilt) {
        std::memset(bytes, 0xff, size);
    }
    return status;
}

// The rows that it writes are zeros, and so are its results.
ggml_status write_only_kv(ggml_backend_t backend, ggml_cgraph *graph) {
    for (int at = 0; at < graph->n_nodes; at++) {
        ggml_tensor *node = graph->nodes[at];
        if (node->op == GGML_OP_SET_ROWS) {
            std::memset(node->src[0]->data, 0, ggml_nbytes(node->src[0]));
            ggml_cgraph alone = ggml_graph_view(graph, at, at + 1);
            ggml_backend_graph_compute(kernels_of(backend), &alone);
        } else if (node->flags & GGML_TENSOR_FLAG_OUTPUT) {
            std::memset(node->data, 0, ggml_nbytes(node));
        }
    }
    return GGML_STATUS_SUCCESS;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph *graph) {
    Card &card = Card::of(backend->device);
    for (int at = 0; at < graph->n_nodes; at++) {
        card.count_kernel(graph->nodes[at]);
    }
    if (card.fails()) {
        return GGML_STATUS_FAILED;
    }
    if (card.returns_nan()) {
        return compute_nan(backend, graph);
    }
    return is_kind("hollow") ? write_only_kv(backend, graph)
                             : ggml_backend_graph_compute(kernels_of(backend), graph);
}

void set_threads(ggml_backend_t backend, int count) {
    auto *set = reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(cpu()), "ggml_backend_set_n_threads"));
    set(kernels_of(backend), count);
}

ggml_backend_t start(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {'s', 'i', 'm', 'u', 'l', 'a', 't', 'e', 'd'};
    ggml_backend_i backend{};
    backend.get_name = [](ggml_backend_t self) { return Card::of(self->device).name.c_str(); };
    backend.free = [](ggml_backend_t self) {
        ggml_backend_free(kernels_of(self));
        delete self;
    };
    backend.graph_compute = compute;
    return new ggml_backend{&guid, backend, device, ggml_backend_dev_init(cpu(), nullptr)};
}

void describe(ggml_backend_dev_t device, ggml_backend_dev_props *props) {
    *props = {};
    props->name = ggml_backend_dev_name(device);
    props->description = ggml_backend_dev_description(device);
    props->type = ggml_backend_dev_type(device);
    props->caps.mmap_support = true;
    props->caps.buffer_from_host_ptr = is_kind("unified");
    ggml_backend_dev_memory(device, &props->memory_free, &props->memory_total);
}

// Like CUDA and Vulkan, it takes the large batches of layers whose weights stay in RAM.
bool wants(ggml_backend_dev_t, const ggml_tensor *op) {
    return op->op != GGML_OP_GET_ROWS && op->ne[op->op == GGML_OP_MUL_MAT_ID ? 2 : 1] >= 32;
}

ggml_backend_device_i card_device() {
    ggml_backend_device_i device{};
    device.get_name = [](ggml_backend_dev_t self) { return Card::of(self).name.c_str(); };
    device.get_description = [](ggml_backend_dev_t) { return "simulated card"; };
    device.get_memory = [](ggml_backend_dev_t self, size_t *free, size_t *total) {
        *free = Card::of(self).free_bytes();
        *total = Card::of(self).total_bytes;
    };
    device.get_type = [](ggml_backend_dev_t) {
        return is_kind("unified") ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    device.buffer_from_host_ptr = map_into_card;
    device.get_props = describe;
    device.init_backend = start;
    device.get_buffer_type = [](ggml_backend_dev_t self) { return &Card::of(self).buffer_type; };
    device.supports_op = [](ggml_backend_dev_t, const ggml_tensor *op) {
        return ggml_backend_dev_supports_op(cpu(), op);
    };
    device.supports_buft = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t type) {
        return type->device == self;
    };
    device.offload_op = wants;
    return device;
}

void add_cards(ggml_backend_reg_t registry) {
    const char *sizes = std::getenv("LONGWICK_SIMULATED_MIB");
    const char *panels = std::getenv("LONGWICK_SIMULATED_PANELS");
    std::istringstream list(sizes ? sizes : "12288");
    for (std::string size; std::getline(list, size, ',');) {
        if (size.empty() || size.size() > 9 || size.find_first_not_of("0123456789") != size.npos) {
            throw std::invalid_argument("LONGWICK_SIMULATED_MIB must be like 8192 or 8192,4096");
        }
        const std::string name = "SIM" + std::to_string(cards.size());
        Card &card =
            cards.emplace_back(name, std::stoull(size) << 20, panels ? panels + ("/" + name) : "");
        card.device = {card_device(), registry, &card};
        card.buffer_type = {card_memory(), &card.device, nullptr};
    }
}

} // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    static ggml_backend_reg registry{GGML_BACKEND_API_VERSION, {}, nullptr};
    registry.iface.get_name = [](ggml_backend_reg_t) { return "Simulated"; };
    registry.iface.get_device_count = [](ggml_backend_reg_t) { return cards.size(); };
    registry.iface.get_device = [](ggml_backend_reg_t, size_t at) { return &cards[at].device; };
    registry.iface.get_proc_address = [](ggml_backend_reg_t, const char *name) {
        const bool is_known = std::string(name) == "ggml_backend_set_n_threads";
        return is_known ? reinterpret_cast<void *>(set_threads) : nullptr;
    };
    try {
        if (cards.empty()) {
            add_cards(&registry);
        }
        return &registry;
    } catch (const std::exception &error) {
        GGML_LOG_ERROR("%s: %s\n", __func__, error.what());
        return nullptr;
    }
}
