#pragma once

// One layer's experts in RAM, and its *slab*: the buffer on the card that has a slot for some.

#include "expert_residents.h"
#include "uploader.h"

class ExpertLayer {
public:
    // `used` is how many experts a token takes.
    ExpertLayer(std::vector<ggml_tensor *> weights, int used);

    int experts() const { return residents.experts(); }
    int slots() const { return residents.slots(); }
    size_t slab_bytes() const { return slab ? ggml_backend_buffer_get_size(slab.get()) : 0; }
    // Whether it has a slot, and has arrived there.
    bool has(int expert) const;
    // The slab's counterpart of one of `weights`.
    ggml_tensor *in_slab(const ggml_tensor *of_model);

    // As `Residents::admit`, and uploads them. Those that the latest step uses stay.
    void admit(const std::vector<int> &candidates, Uploader &uploader, Uploader::Urgency urgency);
    void wait_for_uploads(Uploader &uploader);

    // Moves the best residents to a new slab, by copies on `stream`. Returns false if the card
    // refuses it. No graph may be under way.
    bool resize(int slots, ggml_backend_t stream, Uploader &uploader);

    // The model's tensors: gate, up and down, or fewer.
    const std::vector<ggml_tensor *> weights;
    const int used;
    // Of one expert, in all of `weights`.
    size_t expert_bytes = 0;
    Residents residents;
    // It changes with the slab.
    uint64_t generation = 1;

private:
    ggml_backend_buffer_ptr slab;
    std::vector<ggml_tensor> slab_tensors;
    // By slot.
    std::vector<Uploader::Ticket> uploads;
};

// A tensor like `weights`, but of so many experts and in no buffer.
ggml_tensor with_experts(const ggml_tensor *weights, int64_t experts);

// Of one token with one expert, for asking a device whether it could compute that.
ggml_tensor *product_with(ggml_context *context, ggml_tensor *weights);

// Queues a copy of one expert, within a card.
void copy_expert(ggml_backend_t stream, const ggml_tensor *from, int from_place,
                 const ggml_tensor *to, int to_place);
