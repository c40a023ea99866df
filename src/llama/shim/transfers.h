#pragma once

// Copies of KV to a device, from it and within it. Each makes the host wait, so they are few and
// large, and they are counted.

#include "parts.h"

// Where a cell lies in a cache, and where its row lies among those in the host's memory.
struct Place {
    uint32_t cell;
    uint32_t row;
};

// The host has `rows` of them, lane by lane. `places` rise by cell.
void download(const Plane &plane, const std::vector<Place> &places, uint8_t *host, size_t rows);
void upload(const Plane &plane, const std::vector<Place> &places, const uint8_t *host, size_t rows);

// The two ranges must not overlap.
void move_cells(const Plane &plane, uint32_t from, uint32_t to, uint32_t count);
void copy_bytes(const ggml_tensor *from, size_t from_offset, const ggml_tensor *to,
                size_t to_offset, size_t size);

// For a copy that llama.cpp makes itself.
void count_copy(const ggml_tensor *tensor, size_t size);
void prepare_to_fill(void *memory, size_t size);
