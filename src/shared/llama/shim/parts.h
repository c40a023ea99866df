#pragma once

// A context's memory, taken apart. The shim is compiled without access control, since llama.h can
// neither copy a range of positions, nor move a row, nor resize anything.

#include "indexer.h"
#include "llama-context.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-memory-recurrent.h"
#include "llama-model.h"

#include <typeinfo>
#include <vector>

// Subclasses keep further state, so only the exact class will do.
template <typename Class, typename Base> Class *exactly(Base *object) {
    return object && typeid(*object) == typeid(Class) ? static_cast<Class *>(object) : nullptr;
}

bool is_in_base_tier(const llama_context *context);

// All three are null in the base tier, and for a class of memory that is not listed here. The
// memory is then opaque, and left to llama.h.
struct Parts {
    // The layers that attend to every token, and those that attend to a sliding window.
    llama_kv_cache *rows = nullptr;
    llama_kv_cache *window = nullptr;
    llama_memory_recurrent *recurrent = nullptr;

    explicit Parts(const llama_context *context)
        : Parts(is_in_base_tier(context) ? nullptr : context->get_memory()) {}

    explicit Parts(llama_memory_i *memory) {
        auto *windowed = exactly<llama_kv_cache_iswa>(memory);
        rows = exactly<llama_kv_cache>(memory);
        recurrent = exactly<llama_memory_recurrent>(memory);
        llama_memory_hybrid *hybrid = exactly<llama_memory_hybrid>(memory);
        if (hybrid || (hybrid = exactly<llama_memory_hybrid_idx>(memory))) {
            rows = hybrid->get_mem_attn();
            recurrent = hybrid->get_mem_recr();
        }
        if (auto *both = exactly<llama_memory_hybrid_iswa>(memory)) {
            windowed = both->get_mem_attn();
            recurrent = both->get_mem_recr();
        }
        if (windowed) {
            rows = windowed->get_base();
            window = windowed->get_swa();
        }
    }

    bool is_opaque() const { return !rows && !recurrent; }

    // Without those that only look into another context's, as some MTP heads do.
    std::vector<llama_kv_cache *> own_caches() const {
        std::vector<llama_kv_cache *> caches;
        for (llama_kv_cache *cache : {rows, window}) {
            if (cache && !cache->other) {
                caches.push_back(cache);
            }
        }
        return caches;
    }

    // A row of each holds one sequence's state.
    std::vector<ggml_tensor *> recurrent_tensors() const {
        std::vector<ggml_tensor *> tensors;
        for (size_t layer = 0; recurrent && layer < recurrent->r_l.size(); layer++) {
            for (auto *kind : {&recurrent->r_l, &recurrent->s_l, &recurrent->p_l}) {
                if ((*kind)[layer]) {
                    tensors.push_back((*kind)[layer]);
                }
            }
        }
        return tensors;
    }
};

// The cache is unified, so all sequences are in its first stream.
inline llama_kv_cells &cells_of(llama_kv_cache &cache) { return cache.v_cells[0]; }

// One layer's keys or values. A cell's bytes lie together, in one lane; but without flash attention
// the values are transposed, and have a lane for each channel.
struct Plane {
    ggml_tensor *tensor;
    size_t cell_bytes;
    size_t lanes = 1;
    bool is_transposed = false;

    size_t lane_bytes() const { return cell_bytes * tensor->ne[1]; }
    size_t row_bytes() const { return cell_bytes * lanes; }
};

// The keys of every layer, with those of an indexer.
inline std::vector<Plane> key_planes_of(const llama_kv_cache &cache) {
    std::vector<Plane> planes;
    for (const auto &layer : cache.layers) {
        planes.push_back({layer.k, layer.k->nb[1]});
    }
    if (const Indexer *indexer = Indexer::of(cache)) {
        const std::vector<Plane> more = key_planes_of(indexer->cache());
        planes.insert(planes.end(), more.begin(), more.end());
    }
    return planes;
}

// The keys, and then the values.
inline std::vector<Plane> planes_of(const llama_kv_cache &cache) {
    std::vector<Plane> planes = key_planes_of(cache);
    for (const auto &layer : cache.layers) {
        if (layer.v && cache.v_trans) {
            planes.push_back({layer.v, layer.v->nb[0], cache.hparams.n_embd_v_gqa(layer.il), true});
        } else if (layer.v) {
            planes.push_back({layer.v, layer.v->nb[1]});
        }
    }
    return planes;
}
