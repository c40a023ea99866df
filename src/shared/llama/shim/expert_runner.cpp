#include "expert_runner.h"
#include "ggml-backend-impl.h"
#include "llama-impl.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace {

// A step of fewer tokens is a reply's, and never waits for an upload.
constexpr int64_t FEW_TOKENS = 16;
// It bounds the memory for the CPU's inputs and results.
constexpr size_t MOST_CHOICES_ON_CPU = 2048;
// What is uploaded later than this is of little use, and holds its slot meanwhile.
constexpr size_t LONGEST_BACKLOG = 128 << 20;
// CUDA reads so far past the end of a row whose length is no multiple of it, in values or in bytes.
constexpr size_t OVERREAD = 512;

double seconds_since(int64_t began_us) { return (ggml_time_us() - began_us) / 1e6; }

// ggml would give these products to an accelerator beside the CPU too, if one took them.
ggml_backend_t start_cpu(const TakenWeights &taken) {
    ggml_tensor weights = taken.in_ram.at(taken.layers.begin()->first);
    const ggml_context_ptr context(ggml_init({4 * ggml_tensor_overhead(), nullptr, true}));
    const ggml_tensor *product = product_with(context.get(), &weights);
    ggml_backend_dev_t accelerator = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL);
    return accelerator && ggml_backend_dev_supports_op(accelerator, product)
               ? ggml_backend_dev_init(accelerator, nullptr)
               : ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
}

// While it lasts, a product takes other weights and other choices.
class Redirected {
public:
    Redirected(ggml_tensor *product, ggml_tensor *weights, ggml_tensor *chosen)
        : product(product), own_weights(std::exchange(product->src[0], weights)),
          own_chosen(std::exchange(product->src[2], chosen)) {}
    Redirected(const Redirected &) = delete;
    ~Redirected() {
        product->src[0] = own_weights;
        product->src[2] = own_chosen;
    }

private:
    ggml_tensor *const product;
    ggml_tensor *const own_weights;
    ggml_tensor *const own_chosen;
};

// A choice that the CPU takes gets any slot, but CUDA needs those of one token to differ.
void write_slots(const ExpertLayer &layer, const std::vector<int32_t> &choices, size_t used,
                 const std::vector<int> &on_cpu, int32_t *slots) {
    std::vector<bool> is_on_cpu(layer.experts());
    for (int expert : on_cpu) {
        is_on_cpu[expert] = true;
    }
    std::transform(choices.begin(), choices.end(), slots, [&](int expert) {
        return is_on_cpu[expert] ? Residents::NONE : layer.residents.slot_of(expert);
    });
    for (int32_t *token = slots; token != slots + choices.size(); token += used) {
        int32_t spare = 0;
        for (int32_t *slot = token; slot != token + used; slot++) {
            while (*slot == Residents::NONE) {
                *slot = std::count(token, token + used, spare) == 0 ? spare : Residents::NONE;
                spare++;
            }
        }
    }
}

} // namespace

char *ExpertRunner::Pinned::with_room_for(size_t bytes, ggml_backend_dev_t card) {
    if (!buffer || buffer->size < bytes) {
        const size_t ample = std::max<size_t>(2 * bytes, 256 << 10);
        buffer.reset(
            ggml_backend_buft_alloc_buffer(ggml_backend_dev_host_buffer_type(card), ample));
        GGML_ASSERT(buffer && "there is no RAM left");
        ggml_backend_buffer_clear(buffer.get(), 0);
    }
    return static_cast<char *>(ggml_backend_buffer_get_base(buffer.get()));
}

ExpertRunner::ExpertRunner(const TakenWeights &taken, Uploader &uploader, Staging &staging,
                           ggml_backend_buffer_t slots, lw_threads threads, bool is_forced)
    : taken(taken), uploader(uploader), staging(staging), slots(slots), threads(threads),
      is_forced(is_forced), cpu(start_cpu(taken)) {}

ggml_status ExpertRunner::run(ggml_backend_t on, ggml_cgraph *graph, Launcher launcher) {
    auto known = cuts.find(graph->nodes[0]);
    if (known == cuts.end() || known->second.uid != graph->uid || graph->uid == 0) {
        known = cuts.insert_or_assign(graph->nodes[0], CutGraph(graph, taken)).first;
    }
    CutGraph &cut = known->second;
    if (cut.blocks.empty()) {
        return launcher(on, graph);
    }
    stream = on;
    launch = launcher;
    // An MTP head's graph has few of the layers.
    const bool is_measured =
        !is_forced && cut.blocks[0].tokens() == 1 &&
        2 * cut.blocks.size() * cut.blocks[0].products.size() > taken.layers.size();
    const int64_t began_us = ggml_time_us();
    const ggml_status status = run_blocks(cut, is_measured ? payoff.uses_cache() : payoff.pays());
    if (status != GGML_STATUS_SUCCESS) {
        ggml_backend_synchronize(stream);
        staging.clear();
    } else if (is_measured) {
        payoff.count(seconds_since(began_us));
    }
    return status;
}

ggml_status ExpertRunner::run_blocks(CutGraph &cut, bool uses_cache) {
    // Waking the uploader takes a while, so it waits until the card has work again.
    ExpertLayer *missing_layer = nullptr;
    std::vector<int> missing;
    const auto go_on_with = [&](ggml_cgraph &part) {
        const ggml_status status = part.n_nodes > 0 ? launch(stream, &part) : GGML_STATUS_SUCCESS;
        if (uses_cache && !missing.empty() && uploader.backlog_bytes() < LONGEST_BACKLOG) {
            missing_layer->admit(missing, uploader, Uploader::BACKGROUND);
        }
        return status;
    };
    for (Block &block : cut.blocks) {
        const int64_t began_us = ggml_time_us();
        if (const ggml_status status = go_on_with(block.before); status != GGML_STATUS_SUCCESS) {
            return status;
        }
        if (!fetch_choices(block)) {
            LLAMA_LOG_ERROR("the router has chosen an expert that does not exist\n");
            return GGML_STATUS_FAILED;
        }
        const double lead_seconds = seconds_since(began_us);
        const Shares shares = share_out(block, uses_cache);
        const size_t on_card = shares.cached.size() + shares.sent.size();
        const bool is_idle = on_card == 0 && block.is_pure && !staging.is_next(block);
        const bool fits_slab =
            !staging.is_next(block) && choices.size() * sizeof(int32_t) <= SLOTS_BYTES &&
            std::max<size_t>(on_card, block.used()) <= static_cast<size_t>(block.layer->slots());
        if (!is_idle && !fits_slab && !staging.is_next(block)) {
            staging.add(block, shares.sent);
        }
        if (&block != &cut.blocks.back() && (&block)[1].tokens() >= FEW_TOKENS) {
            prefetch_if_it_pays((&block)[1], lead_seconds, shares.seconds);
        }
        const ggml_status status = is_idle     ? run_on_cpu(block, shares.on_cpu)
                                   : fits_slab ? run_on_slab(block, shares)
                                               : run_on_staging(block, shares);
        if (status != GGML_STATUS_SUCCESS) {
            return status;
        }
        send_cpu_results(block);
        missing_layer = block.layer;
        missing = shares.on_cpu;
    }
    return go_on_with(cut.rest);
}

// Returns false if the card has given nonsense.
bool ExpertRunner::fetch_choices(const Block &block) {
    const size_t bytes = ggml_nbytes(block.chosen);
    // An earlier copy from any of the pinned memory is done once the stream has been waited for.
    char *const fetched = pinned_choices.with_room_for(bytes, stream->device);
    input = nullptr;
    if (bytes > 0) {
        ggml_backend_tensor_get_async(stream, block.chosen, fetched, 0, bytes);
        if (block.tokens() < FEW_TOKENS && block.suits_the_cpu) {
            fetch_input(block);
        }
    }
    ggml_backend_synchronize(stream);
    choices.resize(block.tokens() * block.used());
    for (int64_t token = 0; token < block.tokens(); token++) {
        std::memcpy(&choices[token * block.used()], fetched + token * block.chosen->nb[1],
                    block.used() * sizeof(int32_t));
    }
    const auto exists = [&](int32_t expert) {
        return expert >= 0 && expert < block.layer->experts();
    };
    return std::all_of(choices.begin(), choices.end(), exists);
}

void ExpertRunner::fetch_input(const Block &block) {
    char *const fetched = pinned_input.with_room_for(ggml_nbytes(block.input), stream->device);
    ggml_backend_tensor_get_async(stream, block.input, fetched, 0, ggml_nbytes(block.input));
    input = fetched;
}

ExpertRunner::Shares ExpertRunner::share_out(const Block &block, bool uses_cache) {
    ExpertLayer &layer = *block.layer;
    const bool may_wait = block.tokens() >= FEW_TOKENS || !block.suits_the_cpu;
    if (may_wait) {
        layer.wait_for_uploads(uploader);
    }
    layer.residents.count(choices, block.used());
    Shares shares;
    std::vector<int> missing;
    for (int expert = 0; expert < layer.experts(); expert++) {
        if (layer.residents.uses_of(expert) > 0) {
            ((uses_cache || may_wait) && layer.has(expert) ? shares.cached : missing)
                .push_back(expert);
        }
    }
    if (uses_cache || may_wait) {
        lookups += shares.cached.size() + missing.size();
        hits += shares.cached.size();
    }
    size_t on_cpu = missing.size();
    if (may_wait) {
        const auto uses_of = [&](int expert) { return layer.residents.uses_of(expert); };
        std::sort(missing.begin(), missing.end(),
                  [&](int a, int b) { return uses_of(a) < uses_of(b); });
        std::vector<int> uses(missing.size());
        std::transform(missing.begin(), missing.end(), uses.begin(), uses_of);
        const CpuCost::Split split =
            cpu_cost.split(uses, block.suits_the_cpu ? MOST_CHOICES_ON_CPU : 0, layer.expert_bytes,
                           layer.expert_bytes * uploader.seconds_per_byte());
        on_cpu = staging.is_next(block) ? 0 : split.on_cpu;
        shares.seconds = split.seconds;
    }
    shares.on_cpu.assign(missing.begin(), missing.begin() + on_cpu);
    shares.sent.assign(missing.begin() + on_cpu, missing.end());
    if (on_cpu > 0 && !input) {
        fetch_input(block);
        ggml_backend_synchronize(stream);
    }
    return shares;
}

// The next router has yet to choose, so all that the card lacks would have to be sent. The next
// block is taken to be like this one: it comes after so much computing, and would wait so long.
void ExpertRunner::prefetch_if_it_pays(const Block &next, double lead_seconds,
                                       double waiting_seconds) {
    std::vector<int> lacking;
    for (int expert = 0; expert < next.layer->experts(); expert++) {
        if (!next.layer->has(expert)) {
            lacking.push_back(expert);
        }
    }
    const double sending = lacking.size() * next.layer->expert_bytes * uploader.seconds_per_byte();
    const double ahead = std::min(1.0, static_cast<double>(staging.count()) / next.products.size());
    if (!lacking.empty() && sending - std::min(sending * ahead, lead_seconds) < waiting_seconds) {
        staging.add(next, lacking);
    }
}

ggml_status ExpertRunner::run_on_slab(Block &block, const Shares &shares) {
    ExpertLayer &layer = *block.layer;
    // The CPU works while the card waits for its uploads, or else while it computes.
    const bool has_uploads = !shares.sent.empty();
    if (has_uploads) {
        layer.admit(shares.sent, uploader, Uploader::AWAITED);
        const ggml_status status = run_on_cpu(block, shares.on_cpu);
        layer.wait_for_uploads(uploader);
        if (status != GGML_STATUS_SUCCESS) {
            return status;
        }
    }
    if (std::exchange(block.generation, layer.generation) != layer.generation) {
        block.nodes.uid = ggml_graph_next_uid();
        const ggml_context_ptr context(ggml_init({ggml_tensor_overhead(), nullptr, true}));
        block.slots = *ggml_dup_tensor(context.get(), block.chosen);
        ggml_backend_tensor_alloc(slots, &block.slots, ggml_backend_buffer_get_base(slots));
    }
    const size_t bytes = choices.size() * sizeof(int32_t);
    auto *const written =
        reinterpret_cast<int32_t *>(pinned_slots.with_room_for(bytes, stream->device));
    write_slots(layer, choices, block.used(), shares.on_cpu, written);
    ggml_backend_tensor_set_async(stream, &block.slots, written, 0, bytes);

    std::deque<Redirected> redirected;
    for (int at : block.products) {
        ggml_tensor *product = block.nodes.nodes[at];
        redirected.emplace_back(product, layer.in_slab(product->src[0]), &block.slots);
    }
    const ggml_status status = launch(stream, &block.nodes);
    redirected.clear();
    return status != GGML_STATUS_SUCCESS || has_uploads ? status : run_on_cpu(block, shares.on_cpu);
}

// The cache takes its newcomers from the staging buffers, as each product passes through them.
ggml_status ExpertRunner::run_on_staging(Block &block, const Shares &shares) {
    ExpertLayer &layer = *block.layer;
    ggml_status status = run_on_cpu(block, shares.on_cpu);
    std::vector<int> slots_before(layer.experts(), Residents::NONE);
    for (int expert : shares.cached) {
        slots_before[expert] = layer.residents.slot_of(expert);
    }
    const bool has_all_products = block.products.size() == layer.weights.size();
    const std::vector<int> newcomers =
        layer.residents.admit(has_all_products ? shares.sent : std::vector<int>(), false,
                              [&](int expert) { return layer.has(expert); });
    int start = 0;
    // It goes on after a failure, since the newcomers have their slots.
    for (int at : block.products) {
        Staging::Load &load = staging.wait_for_next();
        complete(load, slots_before);
        if (status == GGML_STATUS_SUCCESS) {
            const Redirected redirected(block.nodes.nodes[at], &load.tensor, block.chosen);
            ggml_cgraph part = ggml_graph_view(&block.nodes, std::exchange(start, at + 1), at + 1);
            status = launch(stream, &part);
        }
        for (int expert : newcomers) {
            copy_expert(stream, &load.tensor, expert, layer.in_slab(load.weights),
                        layer.residents.slot_of(expert));
        }
        ggml_backend_synchronize(stream);
        staging.finish_next();
    }
    return status;
}

// Adds the cached experts to those that were sent.
void ExpertRunner::complete(Staging::Load &load, const std::vector<int> &slots_before) {
    ExpertLayer &layer = *load.block->layer;
    const auto is_there = [&](int expert) {
        return load.is_sent[expert] || slots_before[expert] != Residents::NONE;
    };
    const size_t size = load.tensor.nb[2];
    const bool is_overread =
        ggml_is_quantized(load.tensor.type) && load.tensor.ne[0] % OVERREAD != 0;
    for (int expert = 0; expert < layer.experts(); expert++) {
        if (is_there(expert) && !load.is_sent[expert]) {
            copy_expert(stream, layer.in_slab(load.weights), slots_before[expert], &load.tensor,
                        expert);
        }
        // What an earlier product has left there could be NaN in this one's type.
        if (is_overread && expert > 0 && is_there(expert - 1) && !is_there(expert)) {
            ggml_backend_tensor_set_async(stream, &load.tensor,
                                          pinned_zeros.with_room_for(OVERREAD, stream->device),
                                          expert * size, std::min(size, OVERREAD));
        }
    }
}

ggml_status ExpertRunner::run_on_cpu(const Block &block, const std::vector<int> &experts) {
    cpu_places.clear();
    for (size_t place = 0; place < choices.size() && !experts.empty(); place++) {
        if (std::count(experts.begin(), experts.end(), choices[place]) > 0) {
            cpu_places.push_back(place);
        }
    }
    if (cpu_places.empty()) {
        return GGML_STATUS_SUCCESS;
    }
    const int64_t began_us = ggml_time_us();
    const BlockOnCpu on_cpu(block, taken, cpu_places.size(), &cpu_memory);
    for (size_t at = 0; at < cpu_places.size(); at++) {
        const size_t token = cpu_places[at] / block.used();
        const size_t row = cpu_places[at] % block.used() % block.input->ne[1];
        std::memcpy(static_cast<char *>(on_cpu.inputs->data) + at * on_cpu.inputs->nb[1],
                    input + token * block.input->nb[2] + row * block.input->nb[1],
                    on_cpu.inputs->nb[1]);
        static_cast<int32_t *>(on_cpu.experts->data)[at] = choices[cpu_places[at]];
    }
    on_cpu.result->data = cpu_results =
        pinned_results.with_room_for(ggml_nbytes(on_cpu.result), stream->device);
    lw_give_threads(cpu.get(), threads);
    const ggml_status status = ggml_backend_graph_compute(cpu.get(), on_cpu.graph);
    cpu_cost.count(experts.size(), cpu_places.size(), block.layer->expert_bytes,
                   seconds_since(began_us));
    return status;
}

void ExpertRunner::send_cpu_results(const Block &block) {
    const size_t row_bytes = block.result()->nb[1];
    for (size_t first = 0, end = 0; first < cpu_places.size(); first = end) {
        while (++end < cpu_places.size() && cpu_places[end] == cpu_places[end - 1] + 1) {
        }
        ggml_backend_tensor_set_async(stream, block.result(), cpu_results + first * row_bytes,
                                      cpu_places[first] * row_bytes, (end - first) * row_bytes);
    }
}
