#include "experts.h"
#include "ggml-backend-impl.h"
#include "llama-impl.h"
#include "llama-model.h"
#include "refusals.h"
#include "streams.h"

#include <algorithm>
#include <list>
#include <regex>

namespace {

struct Entry {
    const llama_model *model;
    std::unique_ptr<ExpertCache> cache;
    std::thread::id thread = std::this_thread::get_id();
};

// These outlast every model.
std::mutex &lock = *new std::mutex;
auto &entries = *new std::list<Entry>;
auto &allocators =
    *new std::map<ggml_backend_buffer_type_t, decltype(ggml_backend_buffer_type_i::alloc_buffer)>;

// Whatever else this process wants of the card comes before the cache.
ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t memory, size_t size) {
    if (ExpertCache *cache = expert_cache_on(memory->device)) {
        cache->make_room(size);
    }
    std::unique_lock guard(lock);
    const auto own = allocators.at(memory);
    guard.unlock();
    return own(memory, size);
}

void give_way_to_buffers_on(ggml_backend_dev_t card) {
    const ggml_backend_buffer_type_t memory = ggml_backend_dev_buffer_type(card);
    const std::lock_guard guard(lock);
    if (allocators.emplace(memory, memory->iface.alloc_buffer).second) {
        memory->iface.alloc_buffer = allocate;
    }
}

// Unified memory would only hold the experts twice, and a node is too far away.
bool is_behind_a_link(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU && !is_node(device) &&
           ggml_backend_dev_host_buffer_type(device);
}

bool multiplies(ggml_backend_dev_t card, const ggml_tensor *of_model) {
    ggml_tensor weights = with_experts(of_model, of_model->ne[2]);
    const ggml_context_ptr context(ggml_init({4 * ggml_tensor_overhead(), nullptr, true}));
    return ggml_backend_dev_supports_op(card, product_with(context.get(), &weights));
}

// A layer is left to llama.cpp unless all of its experts' tensors are in RAM.
std::map<ggml_backend_dev_t, std::vector<ExpertCache::Tensors>>
experts_in_ram(const llama_model &model) {
    // A few architectures have a second set of experts in a layer.
    static const std::regex pattern(R"(blk\.(\d+)\.ffn_(?:up|down|gate|gate_up)_(ch|)exps\.(\w+))");
    std::map<std::pair<int, bool>, ExpertCache::Tensors> layers;
    for (const auto &[name, tensor] : model.tensors_by_name) {
        if (std::smatch parts;
            name.find("exps") != name.npos && std::regex_match(name, parts, pattern)) {
            ExpertCache::Tensors &layer = layers[{std::stoi(parts[1]), parts[2] == "ch"}];
            (parts[3] == "weight" ? layer.weights : layer.small).push_back(tensor);
        }
    }
    std::map<ggml_backend_dev_t, std::vector<ExpertCache::Tensors>> by_card;
    for (auto &[place, layer] : layers) {
        ggml_backend_dev_t card = model.dev_layer(place.first);
        const auto is_in_ram = [](const ggml_tensor *tensor) {
            return tensor->buffer && ggml_backend_buffer_is_host(tensor->buffer);
        };
        const auto suits = [&](const ggml_tensor *weights) {
            return is_in_ram(weights) && multiplies(card, weights);
        };
        if (is_behind_a_link(card) && !layer.weights.empty() &&
            std::all_of(layer.weights.begin(), layer.weights.end(), suits) &&
            std::all_of(layer.small.begin(), layer.small.end(), is_in_ram)) {
            layer.used = std::clamp<int>(model.hparams.n_expert_used(place.first), 1,
                                         layer.weights[0]->ne[2]);
            by_card[card].push_back(std::move(layer));
        }
    }
    return by_card;
}

} // namespace

std::vector<ExpertCache *> expert_caches_of(const llama_model *model) {
    const std::lock_guard guard(lock);
    std::vector<ExpertCache *> caches;
    for (const Entry &entry : entries) {
        if (entry.model == model) {
            caches.push_back(entry.cache.get());
        }
    }
    return caches;
}

ExpertCache *expert_cache_on(ggml_backend_dev_t card) {
    const std::lock_guard guard(lock);
    for (const Entry &entry : entries) {
        if (entry.thread == std::this_thread::get_id() && entry.cache->card == card &&
            entry.cache->is_started()) {
            return entry.cache.get();
        }
    }
    return nullptr;
}

extern "C" {

// For a model that has no context yet. All its contexts must then stay on this thread. Returns
// false if a card refuses memory.
bool lw_experts_take(llama_model *model, lw_expert_settings settings) noexcept {
    for (const auto &[card, layers] : experts_in_ram(*model)) {
        if (!model->hparams.no_alloc && expert_cache_on(card)) {
            continue;
        }
        auto cache = std::make_unique<ExpertCache>(card, layers);
        const std::lock_guard guard(lock);
        entries.push_back({model, std::move(cache)});
    }
    if (model->hparams.no_alloc) {
        return true;
    }
    const double share =
        settings.most_bytes / std::max<double>(1, lw_experts_figures(model).expert_bytes);
    for (ExpertCache *cache : expert_caches_of(model)) {
        give_way_to_buffers_on(cache->card);
        if (!cache->start(settings, share)) {
            note_refusal();
            LLAMA_LOG_ERROR("failed to allocate the buffers for experts on %s\n",
                            ggml_backend_dev_name(cache->card));
            return false;
        }
    }
    return true;
}

// Before the model is freed.
void lw_experts_free(const llama_model *model) noexcept {
    std::list<Entry> own;
    const std::lock_guard guard(lock);
    for (auto entry = entries.begin(); entry != entries.end();) {
        const auto present = entry++;
        if (present->model == model) {
            own.splice(own.end(), entries, present);
        }
    }
}

void lw_experts_tend(const llama_model *model, bool may_grow) noexcept {
    for (ExpertCache *cache : expert_caches_of(model)) {
        cache->tend(may_grow);
    }
}

bool lw_experts_release(const llama_model *model, int64_t pause_us) noexcept {
    bool had_any = false;
    for (ExpertCache *cache : expert_caches_of(model)) {
        had_any |= cache->release(pause_us);
    }
    return had_any;
}

lw_expert_figures lw_experts_figures(const llama_model *model) noexcept {
    lw_expert_figures all{0, 0, 0, 0, 0, true};
    for (const ExpertCache *cache : expert_caches_of(model)) {
        const lw_expert_figures one = cache->figures();
        all.bytes += one.bytes;
        all.expert_bytes += one.expert_bytes;
        all.lookups += one.lookups;
        all.hits += one.hits;
        all.uploaded_bytes += one.uploaded_bytes;
        all.pays &= one.pays;
    }
    return all;
}
}
