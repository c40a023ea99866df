#include "expert_layer.h"
#include "transfers.h"

#include <algorithm>

ExpertLayer::ExpertLayer(std::vector<ggml_tensor *> tensors, int used)
    : weights(std::move(tensors)), used(used), residents(weights[0]->ne[2]) {
    for (const ggml_tensor *tensor : weights) {
        expert_bytes += tensor->nb[2];
    }
}

bool ExpertLayer::has(int expert) const {
    const int slot = residents.slot_of(expert);
    return slot != Residents::NONE && Uploader::has_arrived(uploads[slot]);
}

ggml_tensor *ExpertLayer::in_slab(const ggml_tensor *of_model) {
    return &slab_tensors[std::find(weights.begin(), weights.end(), of_model) - weights.begin()];
}

void ExpertLayer::admit(const std::vector<int> &candidates, Uploader &uploader,
                        Uploader::Urgency urgency) {
    const auto may_leave = [&](int expert) {
        return residents.uses_of(expert) == 0 && has(expert);
    };
    const std::vector<int> admitted = residents.admit(candidates, true, may_leave);
    for (int expert : admitted) {
        const int slot = residents.slot_of(expert);
        uploads[slot] = Uploader::new_ticket();
        for (const ggml_tensor *tensor : weights) {
            const size_t size = tensor->nb[2];
            uploader.send(*in_slab(tensor), slot * size,
                          static_cast<const char *>(tensor->data) + expert * size, size,
                          uploads[slot], urgency);
        }
    }
    if (!admitted.empty()) {
        uploader.wake();
    }
}

void ExpertLayer::wait_for_uploads(Uploader &uploader) {
    for (const Uploader::Ticket &upload : uploads) {
        uploader.wait_for(upload);
    }
}

bool ExpertLayer::resize(int count, ggml_backend_t stream, Uploader &uploader) {
    const ggml_backend_buffer_type_t memory = ggml_backend_get_default_buffer_type(stream);
    std::vector<ggml_tensor> tensors;
    std::vector<size_t> offsets{0};
    for (const ggml_tensor *tensor : weights) {
        tensors.push_back(with_experts(tensor, count));
        offsets.push_back(
            GGML_PAD(offsets.back() + ggml_backend_buft_get_alloc_size(memory, &tensors.back()),
                     ggml_backend_buft_get_alignment(memory)));
    }
    ggml_backend_buffer_ptr buffer;
    if (count > 0) {
        buffer.reset(ggml_backend_buft_alloc_buffer(memory, offsets.back()));
        if (!buffer) {
            return false;
        }
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        // CUDA reads past the end of a row and multiplies that by zero, so it must not be NaN.
        ggml_backend_buffer_clear(buffer.get(), 0);
        char *const start = static_cast<char *>(ggml_backend_buffer_get_base(buffer.get()));
        for (size_t at = 0; at < tensors.size(); at++) {
            ggml_backend_tensor_alloc(buffer.get(), &tensors[at], start + offsets[at]);
        }
    }
    wait_for_uploads(uploader);
    const std::vector<int> sources = residents.resize(count);
    for (int slot = 0; slot < count; slot++) {
        for (size_t at = 0; at < tensors.size() && sources[slot] != Residents::NONE; at++) {
            copy_expert(stream, &slab_tensors[at], sources[slot], &tensors[at], slot);
        }
    }
    ggml_backend_synchronize(stream);
    slab = std::move(buffer);
    slab_tensors = std::move(tensors);
    uploads.assign(count, nullptr);
    generation++;
    return true;
}

ggml_tensor with_experts(const ggml_tensor *weights, int64_t experts) {
    ggml_tensor tensor = *weights;
    tensor.ne[2] = experts;
    tensor.nb[3] = tensor.nb[2] * experts;
    tensor.buffer = nullptr;
    tensor.data = nullptr;
    return tensor;
}

ggml_tensor *product_with(ggml_context *context, ggml_tensor *weights) {
    return ggml_mul_mat_id(context, weights,
                           ggml_new_tensor_1d(context, GGML_TYPE_F32, weights->ne[0]),
                           ggml_new_tensor_1d(context, GGML_TYPE_I32, 1));
}

void copy_expert(ggml_backend_t stream, const ggml_tensor *from, int from_place,
                 const ggml_tensor *to, int to_place) {
    const size_t size = from->nb[2];
    ggml_tensor source = part_of(from, from_place * size, size);
    ggml_tensor target = part_of(to, to_place * size, size);
    ggml_backend_tensor_copy_async(stream, stream, &source, &target);
}
