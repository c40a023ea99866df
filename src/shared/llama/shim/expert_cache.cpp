#include "expert_cache.h"
#include "ggml-backend-impl.h"
#include "streams.h"

#include <algorithm>
#include <utility>

namespace {

// With these, a whole layer is sent while the last product of the one before is computed.
constexpr size_t MOST_EXTRA_STAGING = 3;
// Each copies a slab, which takes about a millisecond.
constexpr int MOVES_IN_A_STEP = 2;
constexpr int64_t PAUSE_AFTER_REFUSAL_US = 1'000'000;

size_t bytes_on(ggml_backend_buffer_type_t memory, const ggml_tensor *tensor) {
    return GGML_PAD(ggml_backend_buft_get_alloc_size(memory, tensor),
                    ggml_backend_buft_get_alignment(memory));
}

struct Busy {
    explicit Busy(bool &flag) : flag(flag) { flag = true; }
    ~Busy() { flag = false; }
    bool &flag;
};

} // namespace

ExpertCache::ExpertCache(ggml_backend_dev_t card, const std::vector<Tensors> &of_layers)
    : card(card) {
    const ggml_backend_buffer_type_t memory = ggml_backend_dev_buffer_type(card);
    stand_in.reset(ggml_backend_buffer_init(memory, {}, nullptr, 0));
    stand_in->usage = GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    const auto take = [&](ggml_tensor *tensor) {
        taken.in_ram[tensor] = *tensor;
        tensor->buffer = stand_in.get();
    };
    for (const Tensors &tensors : of_layers) {
        ExpertLayer &layer = layers.emplace_back(tensors.weights, tensors.used);
        expert_bytes += layer.expert_bytes * layer.experts();
        for (ggml_tensor *weights : tensors.weights) {
            needs_ring |= weights->buffer->buft != ggml_backend_dev_host_buffer_type(card);
            staging_bytes = std::max(staging_bytes, bytes_on(memory, weights));
            taken.layers[weights] = &layer;
            take(weights);
        }
        for (ggml_tensor *tensor : tensors.small) {
            small_bytes += bytes_on(memory, tensor);
            take(tensor);
        }
    }
}

ExpertCache::~ExpertCache() {
    // Its threads write to the slabs.
    uploader.reset();
    for (const auto &[tensor, in_ram] : taken.in_ram) {
        *const_cast<ggml_tensor *>(tensor) = in_ram;
    }
}

bool ExpertCache::start(lw_expert_settings settings, double most_share) {
    const ggml_backend_buffer_type_t memory = stand_in->buft;
    size_t free = 0;
    size_t total = 0;
    ggml_backend_dev_memory(card, &free, &total);
    kept_free = total * settings.kept_free_share;
    most_bytes = std::min(1.0, most_share) * expert_bytes;

    uploader.emplace(card, needs_ring);
    staging.emplace(memory, staging_bytes, *uploader);
    copier.reset(ggml_backend_dev_init(card, nullptr));
    slots.reset(ggml_backend_buft_alloc_buffer(memory, ExpertRunner::SLOTS_BYTES));
    fixed.reset(ggml_backend_buft_alloc_buffer(memory, small_bytes));
    if (!slots || !fixed || !staging->resize(1)) {
        return false;
    }
    fixed->usage = GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    char *next = static_cast<char *>(ggml_backend_buffer_get_base(fixed.get()));
    for (const auto &[of_model, in_ram] : taken.in_ram) {
        if (!has(of_model)) {
            auto *tensor = const_cast<ggml_tensor *>(of_model);
            tensor->buffer = nullptr;
            tensor->data = nullptr;
            ggml_backend_tensor_alloc(fixed.get(), tensor, next);
            ggml_backend_tensor_set(tensor, in_ram.data, 0, ggml_nbytes(tensor));
            next += bytes_on(memory, tensor);
        }
    }
    runner.emplace(taken, *uploader, *staging, slots.get(), settings.threads, settings.is_forced);
    return true;
}

ggml_status ExpertCache::run(ggml_backend_t stream, ggml_cgraph *graph, Launcher launch) {
    const Busy busy(is_busy);
    return runner->run(stream, graph, launch);
}

void ExpertCache::tend(bool may_grow) {
    const Busy busy(is_busy);
    // The driver's own needs come and go, and are not worth a slab.
    if (room() < -kept_free / 4) {
        while (room() < 0 && drop_some()) {
        }
    }
    if (!may_grow || ggml_time_us() < paused_until_us) {
        return;
    }
    fit_staging();
    const std::vector<int> shares = shares_of_slots();
    const auto excess = [&](size_t at) { return layers[at].slots() - shares[at]; };
    const auto is_starved = [&](size_t at, int could_have) {
        return could_have >= layers[at].used && 8 * (could_have - layers[at].slots()) > could_have;
    };
    int moves = 0;
    for (size_t at = 0; at < layers.size() && moves < MOVES_IN_A_STEP; at++) {
        if (!is_starved(at, shares[at])) {
            continue;
        }
        ExpertLayer &layer = layers[at];
        const auto affordable = [&]() -> int {
            const int64_t more = room() / static_cast<int64_t>(layer.expert_bytes);
            return std::min<int64_t>(shares[at], layer.slots() + more);
        };
        for (size_t other = 0; other < layers.size() && moves < MOVES_IN_A_STEP; other++) {
            if (excess(other) > 0 && affordable() < shares[at]) {
                resize(layers[other], shares[other]);
                moves++;
            }
        }
        // At the next step, more of the others may have made way.
        const int count = affordable();
        if (is_starved(at, count) && (count == shares[at] || moves < MOVES_IN_A_STEP)) {
            moves += layer.slots() > 0;
            resize(layer, count);
        }
    }
}

void ExpertCache::make_room(size_t bytes) {
    if (!is_busy) {
        const Busy busy(is_busy);
        while (held_bytes() > 0 && free_bytes() < static_cast<int64_t>(bytes) + kept_free / 3) {
            drop_some();
        }
    }
}

bool ExpertCache::release(int64_t pause_us) {
    const Busy busy(is_busy);
    const bool had_any = held_bytes() > 0;
    while (drop_some()) {
    }
    paused_until_us = ggml_time_us() + pause_us;
    return had_any;
}

lw_expert_figures ExpertCache::figures() const {
    if (!runner) {
        return {0, expert_bytes, 0, 0, 0, true};
    }
    return {held_bytes(),  expert_bytes, runner->lookups, runner->hits, uploader->total_bytes(),
            runner->pays()};
}

size_t ExpertCache::held_bytes() const {
    size_t bytes = (staging->count() - 1) * staging_bytes;
    for (const ExpertLayer &layer : layers) {
        bytes += layer.slab_bytes();
    }
    return bytes;
}

int64_t ExpertCache::free_bytes() const {
    size_t free = 0;
    size_t total = 0;
    ggml_backend_dev_memory(card, &free, &total);
    return free;
}

int64_t ExpertCache::room() const {
    // A slab has some padding, which must not keep the last expert out.
    const size_t most = most_bytes < expert_bytes ? most_bytes : 2 * expert_bytes;
    return std::min<int64_t>(free_bytes() - kept_free, most - held_bytes());
}

// Freeing a whole slab needs no memory and no copy. The next steps share the rest out again.
bool ExpertCache::drop_some() {
    wait_for_card();
    const auto is_smaller = [](const ExpertLayer &a, const ExpertLayer &b) {
        return a.slab_bytes() < b.slab_bytes();
    };
    ExpertLayer &largest = *std::max_element(layers.begin(), layers.end(), is_smaller);
    if (largest.slots() > 0) {
        return largest.resize(0, copier.get(), *uploader);
    }
    return staging->count() > 1 && staging->resize(staging->count() - 1);
}

// Each buffer beyond the first may take about an eighth of the cache. One that holds all needs
// none.
void ExpertCache::fit_staging() {
    const size_t budget = std::max<int64_t>(0, held_bytes() + room());
    const auto count_for = [&](size_t share) {
        return 1 + (budget >= expert_bytes
                        ? 0
                        : std::min(MOST_EXTRA_STAGING, budget / share / staging_bytes));
    };
    if (staging->count() > count_for(6)) {
        staging->resize(count_for(6));
    } else if (staging->count() < count_for(8)) {
        const size_t more = (count_for(8) - staging->count()) * staging_bytes;
        if (room() >= static_cast<int64_t>(more) && !staging->resize(count_for(8))) {
            paused_until_us = ggml_time_us() + PAUSE_AFTER_REFUSAL_US;
        }
    }
}

// Every layer gets the same share of its experts. A slab needs room for a token's, so if there is
// too little for that, only the first layers get one.
std::vector<int> ExpertCache::shares_of_slots() const {
    double budget =
        std::max<int64_t>(0, held_bytes() + room() - (staging->count() - 1) * staging_bytes);
    double rest = expert_bytes;
    std::vector<int> shares;
    for (const ExpertLayer &layer : layers) {
        const int even = std::min(1.0, budget / rest) * layer.experts();
        const int count = std::max(even, layer.used);
        shares.push_back(count * layer.expert_bytes <= budget ? count : 0);
        budget -= shares.back() * layer.expert_bytes;
        rest -= layer.experts() * layer.expert_bytes;
    }
    return shares;
}

void ExpertCache::resize(ExpertLayer &layer, int count) {
    // Keeping its experts takes room for both slabs at once.
    if (free_bytes() < static_cast<int64_t>(count * layer.expert_bytes) + kept_free / 3) {
        layer.resize(0, copier.get(), *uploader);
    }
    if (!layer.resize(count, copier.get(), *uploader)) {
        paused_until_us = ggml_time_us() + PAUSE_AFTER_REFUSAL_US;
    }
}
