#include "scratch.h"
#include "ggml-cpp.h"
#include "ggml-impl.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

namespace {

constexpr size_t PAGE = 2 << 20;
// For cuBLAS, captured graphs and kernels that are loaded late, on a card of 8 GiB or more. A graph
// is launched while a quarter of it is left.
constexpr size_t SPARE = 128 << 20;
// A reserve that is short asks the driver for more only so often.
constexpr int64_t RETRY_US = 1'000'000;

struct Reserve {
    ggml_backend_buffer_ptr buffer;
    size_t wanted = 0;
    int64_t tried_at_us = 0;

    size_t size() const { return buffer ? ggml_backend_buffer_get_size(buffer.get()) : 0; }
};

// An intake thread may launch a graph too. These outlast every stream.
std::mutex &lock = *new std::mutex;
auto &reserves = *new std::map<ggml_backend_dev_t, Reserve>;

size_t free_bytes(ggml_backend_dev_t card) {
    size_t free = 0;
    size_t total = 0;
    ggml_backend_dev_memory(card, &free, &total);
    return free;
}

// Asking the driver takes a while, and this is needed at every step.
size_t spare_bytes(ggml_backend_dev_t card) {
    static thread_local std::map<ggml_backend_dev_t, size_t> known;
    if (!known.count(card)) {
        size_t free = 0;
        size_t total = 0;
        ggml_backend_dev_memory(card, &free, &total);
        known[card] = std::min(SPARE, total / 64);
    }
    return known[card];
}

// Takes what it wants, or else as much of that as is free.
void refill(ggml_backend_dev_t card, Reserve &reserve) {
    const size_t available = reserve.size() + free_bytes(card);
    const size_t in_pages = available > PAGE ? available / PAGE * PAGE : available;
    const size_t size = std::min(reserve.wanted, in_pages);
    if (size != reserve.size()) {
        reserve.buffer.reset();
        // A driver may not give all that it calls free.
        for (size_t asked : {size, size - size / 8}) {
            if (!reserve.buffer) {
                reserve.buffer.reset(
                    ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(card), asked));
            }
        }
    }
    reserve.tried_at_us = ggml_time_us();
}

// From reading ggml-cuda. Where it has several kernels, this is for the one that takes the most.
size_t scratch_of(const ggml_tensor *node) {
    const size_t results = ggml_nelements(node);
    const ggml_tensor *first = node->src[0];
    switch (node->op) {
    case GGML_OP_MUL_MAT: {
        const size_t inputs = ggml_nelements(node->src[1]);
        if (ggml_is_quantized(first->type)) {
            // The inputs, in eight bits with a scale and a sum for each 32.
            return inputs * 9 / 8;
        }
        if (first->type == GGML_TYPE_F32 || node->ne[1] <= 16) {
            return 0;
        }
        // cuBLAS wants both sides in the precision of its sums.
        return node->op_params[0] == GGML_PREC_F32 ? 4 * ggml_nelements(first)
                                                   : 2 * (inputs + results);
    }
    case GGML_OP_MUL_MAT_ID: {
        // Each token's inputs, once for each of its experts.
        const size_t choices = ggml_nelements(node->src[2]);
        const size_t inputs = choices * first->ne[0];
        return 8 * choices +
               (ggml_is_quantized(first->type) ? inputs * 9 / 8 : 4 * (inputs + results));
    }
    case GGML_OP_FLASH_ATTN_EXT:
        return 4 * results;
    case GGML_OP_ARGSORT:
    case GGML_OP_TOP_K:
        return (first->ne[0] > 1024 ? 16 : 4) * ggml_nelements(first);
    default:
        return 0;
    }
}

} // namespace

bool has_scratch_pool(ggml_backend_dev_t device) {
    const std::string_view name = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    const bool is_ggml_cuda = name == "CUDA" || name == "ROCm" || name == "MUSA";
    const bool stands_for_it = name == "Simulated" || name == "imagined";
    return is_ggml_cuda ||
           (stands_for_it && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU);
}

size_t scratch_bytes(const ggml_cgraph *graph) {
    size_t most = 0;
    for (int at = 0; at < graph->n_nodes; at++) {
        most = std::max(most, scratch_of(graph->nodes[at]));
    }
    // The pool takes a twentieth more than it is asked for.
    return most + most / 20;
}

// Smaller buffers share their pages.
size_t rounding_bytes(size_t bytes) { return bytes > PAGE / 2 ? -bytes % PAGE : 0; }

bool ScratchPool::is_wasteful(ggml_backend_dev_t card, size_t needed) const {
    return needed > enough_for && held > needed + spare_bytes(card);
}

bool ScratchPool::make_room(ggml_backend_dev_t card, size_t needed) {
    // A pool that is refused frees all that it has, and then asks again.
    const size_t wanted = needed - std::min(needed, enough_for) + spare_bytes(card) / 4;
    const std::lock_guard guard(lock);
    size_t free = free_bytes(card);
    if (free < wanted) {
        Reserve &reserve = reserves[card];
        if (free + reserve.size() < wanted) {
            return false;
        }
        reserve.buffer.reset();
        free = free_bytes(card);
    }
    if (free < needed) {
        held = enough_for = needed;
    } else if (needed > enough_for) {
        held += enough_for = needed;
    }
    return true;
}

size_t full_reserve(ggml_backend_dev_t card, size_t scratch) { return scratch + spare_bytes(card); }

bool hold_reserve(ggml_backend_dev_t card, size_t scratch) {
    const size_t least = scratch + spare_bytes(card) / 4;
    const std::lock_guard guard(lock);
    Reserve &reserve = reserves[card];
    const size_t was_wanted = std::exchange(reserve.wanted, full_reserve(card, scratch));
    const bool may_wait = was_wanted == reserve.wanted && reserve.size() >= least &&
                          ggml_time_us() - reserve.tried_at_us < RETRY_US;
    if (reserve.size() != reserve.wanted && !may_wait) {
        refill(card, reserve);
    }
    return reserve.size() >= least;
}

void let_go_of_reserve(ggml_backend_dev_t card) {
    const std::lock_guard guard(lock);
    reserves[card].buffer.reset();
}

void take_reserve_back(ggml_backend_dev_t card) {
    const std::lock_guard guard(lock);
    if (Reserve &reserve = reserves[card]; !reserve.buffer && reserve.wanted > 0) {
        refill(card, reserve);
    }
}

void drop_reserve(ggml_backend_dev_t card) {
    const std::lock_guard guard(lock);
    reserves.erase(card);
}

size_t held_reserve(ggml_backend_dev_t card) {
    const std::lock_guard guard(lock);
    return reserves[card].size();
}
