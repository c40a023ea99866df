#pragma once

// ggml's scheduler uploads each of a graph's ten or so inputs by a copy that it waits for, while
// the card stands still. This puts the small ones into the stream instead, just ahead of their
// graph.

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"

#include <vector>

// One for each stream.
class QueuedInputs {
public:
    // For a thread that is inside ggml's scheduler, where a graph is sure to follow its inputs.
    static thread_local bool are_allowed;

    // For just before the graph is launched.
    void upload(ggml_backend_t stream, const ggml_cgraph *graph);
    void note_synchronised() { used = waiting.empty() ? 0 : used; }

private:
    struct Input {
        ggml_tensor *tensor;
        const void *bytes;
        size_t offset;
        size_t size;
    };

    static void set_tensor(ggml_backend_buffer_t, ggml_tensor *, const void *, size_t, size_t);
    void take_over(ggml_backend_buffer_t compute);

    decltype(ggml_backend_buffer_i::set_tensor) set_at_once = nullptr;
    // The inputs are copied here, since llama.cpp may write the next pass's over them.
    ggml_backend_buffer_ptr pinned;
    size_t used = 0;
    std::vector<Input> waiting;
};
