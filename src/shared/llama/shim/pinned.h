#pragma once

// The host's compute buffer is pinned, and grows with the context, since it holds the mask.
// llama.cpp frees it and pins it anew at every resize, at about 4 GB/s. This keeps the memory
// instead, and pins a larger one on another thread.

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"

#include <future>

class KeptPinnedMemory {
public:
    explicit KeptPinnedMemory(ggml_backend_buffer_type_t pinned);

    // Starts to pin enough for a buffer that is larger by `more`. Returns whether it has that.
    bool prepare_for(size_t more);
    // What it holds beyond the buffer.
    size_t unused_bytes() const { return kept_bytes() - lent_bytes; }

    // For ggml's scheduler, in place of the pinned type.
    ggml_backend_buffer_type type;

private:
    ggml_backend_buffer_t lend(size_t size);
    ggml_backend_buffer_ptr pin(size_t least) const;
    size_t kept_bytes() const { return kept ? kept->size : 0; }

    ggml_backend_buffer_type_t pinned;
    ggml_backend_buffer_ptr kept;
    // Of the latest buffer.
    size_t lent_bytes = 0;
    std::future<ggml_backend_buffer_ptr> larger;
    std::future<void> freeing;
};
