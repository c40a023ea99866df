#include "refusals.h"
#include "ggml-backend-impl.h"
#include "shim.h"

#include <map>
#include <mutex>

namespace {

thread_local bool was_refused = false;

// Other threads may still allocate while the process ends, so these are never destroyed.
auto &lock = *new std::mutex;
auto &allocators =
    *new std::map<ggml_backend_buffer_type_t, decltype(ggml_backend_buffer_type_i::alloc_buffer)>;
auto &memories =
    *new std::map<ggml_backend_dev_t, decltype(ggml_backend_device_i::get_buffer_type)>;

template <typename Functions, typename Key> auto own(const Functions &functions, Key key) {
    const std::lock_guard guard(lock);
    return functions.at(key);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t memory, size_t size) {
    const ggml_backend_buffer_t buffer = own(allocators, memory)(memory, size);
    was_refused |= !buffer;
    return buffer;
}

ggml_backend_buffer_type_t watched(ggml_backend_buffer_type_t memory) {
    const std::lock_guard guard(lock);
    if (memory && allocators.emplace(memory, memory->iface.alloc_buffer).second) {
        memory->iface.alloc_buffer = allocate;
    }
    return memory;
}

// Asking a Vulkan device for its memory starts it, so that waits until somebody else asks.
ggml_backend_buffer_type_t memory_of(ggml_backend_dev_t device) {
    return watched(own(memories, device)(device));
}

} // namespace

void note_refusal() { was_refused = true; }

extern "C" {

// Call it again when there are new devices.
void lw_watch_allocators() noexcept {
    watched(ggml_backend_cpu_buffer_type());
    const std::lock_guard guard(lock);
    for (size_t at = 0; at < ggml_backend_dev_count(); at++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(at);
        if (memories.emplace(device, device->iface.get_buffer_type).second) {
            device->iface.get_buffer_type = memory_of;
        }
    }
}

void lw_forget_refusals() noexcept { was_refused = false; }

// On this thread.
bool lw_was_refused() noexcept { return was_refused; }
}
