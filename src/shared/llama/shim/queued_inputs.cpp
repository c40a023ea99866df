#include "queued_inputs.h"
#include "ggml-impl.h"
#include "scratch.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

thread_local bool QueuedInputs::are_allowed = false;

namespace {

// Copying a larger one on the host takes longer than waiting for the card does.
constexpr size_t LARGEST_INPUT = 32 << 10;
constexpr size_t PINNED_BYTES = 256 << 10;

// By compute buffer. A context never leaves its thread.
thread_local std::map<ggml_backend_buffer_t, QueuedInputs *> owners;

} // namespace

void QueuedInputs::upload(ggml_backend_t stream, const ggml_cgraph *graph) {
    for (const Input &input : waiting) {
        ggml_backend_tensor_set_async(stream, input.tensor, input.bytes, input.offset, input.size);
    }
    waiting.clear();
    // A graph may have views of another device's tensors too.
    const auto is_in_compute_buffer = [&](const ggml_tensor *node) {
        return node->buffer && node->buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
               node->buffer->buft == ggml_backend_get_default_buffer_type(stream);
    };
    ggml_tensor **const end = graph->nodes + graph->n_nodes;
    ggml_tensor **const node = std::find_if(graph->nodes, end, is_in_compute_buffer);
    // Only ggml-cuda is known to keep its copies and its graphs in one queue.
    if (are_allowed && node != end && (*node)->buffer->iface.set_tensor != set_tensor &&
        has_scratch_pool(stream->device)) {
        take_over((*node)->buffer);
    }
}

void QueuedInputs::take_over(ggml_backend_buffer_t compute) {
    const auto kind = ggml_backend_dev_host_buffer_type(compute->buft->device);
    if (!pinned && kind) {
        pinned.reset(ggml_backend_buft_alloc_buffer(kind, PINNED_BYTES));
    }
    if (pinned) {
        owners[compute] = this;
        set_at_once = std::exchange(compute->iface.set_tensor, set_tensor);
    }
}

void QueuedInputs::set_tensor(ggml_backend_buffer_t buffer, ggml_tensor *tensor, const void *bytes,
                              size_t offset, size_t size) {
    QueuedInputs &self = *owners.at(buffer);
    // An image's positions are written over the plain ones, which must not arrive after them.
    const auto is_replaced = [&](const Input &input) {
        return input.tensor == tensor && input.offset == offset && input.size == size;
    };
    self.waiting.erase(std::remove_if(self.waiting.begin(), self.waiting.end(), is_replaced),
                       self.waiting.end());
    if (!are_allowed || size > LARGEST_INPUT || self.used + size > PINNED_BYTES) {
        return self.set_at_once(buffer, tensor, bytes, offset, size);
    }
    char *copy = static_cast<char *>(ggml_backend_buffer_get_base(self.pinned.get())) + self.used;
    self.waiting.push_back({tensor, std::memcpy(copy, bytes, size), offset, size});
    self.used += GGML_PAD(size, 64);
}
