#pragma once

// The memory that ggml-cuda takes beside its buffers: a pool of scratch memory for each stream,
// cuBLAS's workspace, and the graphs that it captures. Only a buffer can be refused. If any of
// these finds the card full, the process aborts.
//
// So no graph that may take such memory is launched unless the card has it free. And a *reserve* is
// held on each card: a buffer that nothing uses, which is let go for the moment of such a launch
// if other programs, or our own KV, have taken the rest.

#include "ggml-backend.h"

bool has_scratch_pool(ggml_backend_dev_t device);

// The most that any of the graph's kernels borrows of the pool.
size_t scratch_bytes(const ggml_cgraph *graph);

// What the driver adds to a buffer of this size.
size_t rounding_bytes(size_t bytes);

// What is known of a stream's pool, which keeps every buffer that it has ever needed.
struct ScratchPool {
    size_t enough_for = 0;
    size_t held = 0;

    // Whether a graph that needs so much would leave it holding far more than that.
    bool is_wasteful(ggml_backend_dev_t card, size_t needed) const;
    // Returns whether such a graph can be launched. `take_reserve_back` has to follow the launch.
    bool make_room(ggml_backend_dev_t card, size_t needed);
};

// For a pool that may still grow by `scratch`.
size_t full_reserve(ggml_backend_dev_t card, size_t scratch);
// Returns false if so little of it can be had that no step should be launched.
bool hold_reserve(ggml_backend_dev_t card, size_t scratch);
// `take_reserve_back` has to follow.
void let_go_of_reserve(ggml_backend_dev_t card);
void take_reserve_back(ggml_backend_dev_t card);
void drop_reserve(ggml_backend_dev_t card);
size_t held_reserve(ggml_backend_dev_t card);
