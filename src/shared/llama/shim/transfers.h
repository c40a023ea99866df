#pragma once

// Copies of KV to a device, from it and within it. Each has a fixed cost, so they are few and
// large, and they are counted.

#include "parts.h"

// A card moves its own memory about so many times as fast as the CPU does.
constexpr size_t CARD_SPEEDUP = 32;

// Where a cell lies in a cache, and where its row lies among those in the host's memory.
struct Place {
    uint32_t cell;
    uint32_t row;
};

// What one copy moves: `size` bytes of each lane of a tensor.
struct Stretch {
    ggml_tensor *tensor;
    size_t offset;
    size_t size;
    size_t lanes = 1;
    size_t stride = 0;
    // Where its first lane lies in the host's memory, and how far apart the lanes are there.
    size_t host_offset = 0;
    size_t host_stride = 0;
    // If there are any, only these cells are wanted. They count from the start of the stretch, and
    // their rows from `host_offset`.
    std::vector<Place> places = {};
    size_t cell_bytes = 0;

    size_t bytes() const { return size * lanes; }
    // Takes what is wanted from a copy of all of it, lane after lane.
    void unpack(const uint8_t *copy, uint8_t *host) const;
};

// The host has `rows` of them, lane by lane. `places` rise by cell.
std::vector<Stretch> stretches_of(const Plane &plane, const std::vector<Place> &places,
                                  size_t rows);

// These two wait for their copy.
void download(const Stretch &stretch, uint8_t *host);
void upload(const Stretch &stretch, const uint8_t *host);
// Queues it, if its device has a queue for copies. The context then has to be synchronised.
void queue_upload(const llama_context *context, const Stretch &stretch, const uint8_t *host);

// ggml copies only whole tensors, so this makes one of some of a tensor's bytes.
ggml_tensor part_of(const ggml_tensor *tensor, size_t offset, size_t size);

// The two ranges must not overlap.
void move_cells(const Plane &plane, uint32_t from, uint32_t to, uint32_t count);
void copy_bytes(const ggml_tensor *from, size_t from_offset, const ggml_tensor *to,
                size_t to_offset, size_t size);

// The card that holds the tensor, if that can copy to and from pinned memory by itself; else null.
ggml_backend_dev_t copying_card(const ggml_tensor *tensor);

void count_copy(const ggml_tensor *tensor, size_t size);
void prepare_to_fill(void *memory, size_t size);
