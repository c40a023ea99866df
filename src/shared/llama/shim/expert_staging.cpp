#include "expert_staging.h"

bool Staging::resize(size_t count) {
    buffers.resize(std::min(count, buffers.size()));
    while (buffers.size() < count) {
        ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(memory, buffer_bytes));
        if (!buffer) {
            return false;
        }
        // CUDA then clears the padding after a tensor before each product.
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_COMPUTE);
        buffers.push_back(std::move(buffer));
    }
    return true;
}

void Staging::add(const Block &block, const std::vector<int> &experts) {
    std::vector<bool> is_sent(block.layer->experts());
    for (int expert : experts) {
        is_sent[expert] = true;
    }
    for (int product : block.products) {
        loads.push_back({&block, block.nodes.nodes[product]->src[0], is_sent});
    }
    start_more();
}

Staging::Load &Staging::wait_for_next() {
    uploader.wait_for(loads.front().ticket);
    return loads.front();
}

void Staging::finish_next() {
    loads.pop_front();
    started--;
    start_more();
}

void Staging::clear() {
    for (const Load &load : loads) {
        uploader.wait_for(load.ticket);
    }
    loads.clear();
    started = 0;
}

void Staging::start_more() {
    for (; started < std::min(loads.size(), buffers.size()); started++) {
        Load &load = loads[started];
        ggml_backend_buffer_t buffer = buffers[next_buffer++ % buffers.size()].get();
        load.tensor = with_experts(load.weights, load.weights->ne[2]);
        ggml_backend_tensor_alloc(buffer, &load.tensor, ggml_backend_buffer_get_base(buffer));
        load.ticket = Uploader::new_ticket();
        const size_t size = load.weights->nb[2];
        for (size_t expert = 0; expert < load.is_sent.size(); expert++) {
            if (load.is_sent[expert]) {
                uploader.send(load.tensor, expert * size,
                              static_cast<const char *>(load.weights->data) + expert * size, size,
                              load.ticket, Uploader::AWAITED);
            }
        }
        uploader.wake();
    }
}
