#include "pinned.h"

KeptPinnedMemory::KeptPinnedMemory(ggml_backend_buffer_type_t pinned)
    : type{ggml_backend_cpu_buffer_type()->iface, pinned->device, this}, pinned(pinned) {
    type.iface.get_name = [](ggml_backend_buffer_type_t self) {
        return ggml_backend_buft_name(static_cast<KeptPinnedMemory *>(self->context)->pinned);
    };
    type.iface.alloc_buffer = [](ggml_backend_buffer_type_t self, size_t size) {
        return static_cast<KeptPinnedMemory *>(self->context)->lend(size);
    };
}

bool KeptPinnedMemory::prepare_for(size_t more) {
    if (!larger.valid() && lent_bytes + more > kept_bytes()) {
        larger = std::async(std::launch::async, &KeptPinnedMemory::pin, this, lent_bytes + more);
    }
    return !larger.valid() ||
           larger.wait_for(std::chrono::microseconds(100)) == std::future_status::ready;
}

// The scheduler has one buffer of a type, and frees it before it asks for another.
ggml_backend_buffer_t KeptPinnedMemory::lend(size_t size) {
    // A context that has shrunk gives the memory back.
    const auto suits = [&](const ggml_backend_buffer_ptr &memory) {
        return memory && memory->size >= size && memory->size / 8 <= size;
    };
    ggml_backend_buffer_ptr other = larger.valid() ? larger.get() : nullptr;
    if (!suits(kept)) {
        std::swap(kept, other);
    }
    if (!suits(kept)) {
        kept = pin(size);
    }
    // Freeing it takes about as long as pinning it did.
    if (other) {
        freeing = std::async(std::launch::async, ggml_backend_buffer_free, other.release());
    }
    lent_bytes = kept ? size : 0;
    if (!kept) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer =
        ggml_backend_cpu_buffer_from_ptr(ggml_backend_buffer_get_base(kept.get()), size);
    buffer->buft = &type;
    return buffer;
}

// A power of two lasts for more than one growth.
ggml_backend_buffer_ptr KeptPinnedMemory::pin(size_t least) const {
    size_t size = 1;
    while (size < least) {
        size *= 2;
    }
    return ggml_backend_buffer_ptr(ggml_backend_buft_alloc_buffer(pinned, size));
}
