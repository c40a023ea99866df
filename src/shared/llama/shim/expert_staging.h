#pragma once

// Buffers on a card, each with room for all the experts of one product. A block that needs more
// experts than its slab holds is computed from these. With several, the next products are sent
// while one is computed.

#include "expert_blocks.h"

class Staging {
public:
    struct Load {
        const Block *block;
        const ggml_tensor *weights;
        // By expert.
        std::vector<bool> is_sent;
        // In one of the buffers, once it is under way.
        ggml_tensor tensor = {};
        Uploader::Ticket ticket = nullptr;
    };

    Staging(ggml_backend_buffer_type_t memory, size_t buffer_bytes, Uploader &uploader)
        : memory(memory), buffer_bytes(buffer_bytes), uploader(uploader) {}

    size_t count() const { return buffers.size(); }
    // Returns false if the card refuses one. Nothing may be queued.
    bool resize(size_t count);

    // Queues a load for each of the block's products.
    void add(const Block &block, const std::vector<int> &experts);
    bool is_next(const Block &block) const { return !loads.empty() && loads[0].block == &block; }
    Load &wait_for_next();
    // The card must be done with it.
    void finish_next();
    // After a step that has failed.
    void clear();

    ggml_backend_buffer_type *const memory;
    const size_t buffer_bytes;

private:
    void start_more();

    Uploader &uploader;
    std::vector<ggml_backend_buffer_ptr> buffers;
    std::deque<Load> loads;
    // So many of the first loads have a buffer, and the buffers are taken in turn.
    size_t started = 0;
    size_t next_buffer = 0;
};
