#pragma once

#include "ggml-backend-impl.h"
#include "panel.h"

#include <mutex>
#include <set>
#include <string>
#include <utility>

// One simulated card: its account of memory, the faults that it has been told to have, and its
// counts.
class Card {
public:
    // Without a `panel_path`, the card is this process's alone. Throws if the file is unusable.
    Card(std::string name, size_t total_bytes, const std::string &panel_path);

    static Card &of(ggml_backend_dev_t device) { return *static_cast<Card *>(device->context); }

    size_t free_bytes() const;
    // Returns whether the card grants them.
    bool take(size_t bytes);
    void hold(size_t bytes);
    void give_back(size_t bytes);

    void count_upload(const ggml_tensor *tensor, size_t bytes);
    void count_download(const ggml_tensor *tensor, size_t bytes);
    void count_inner_copy(size_t bytes);
    void count_kernel(const ggml_tensor *node);
    bool returns_nan() const { return panel->returns_nan; }
    bool fails() const { return panel->fails; }

    const std::string name;
    const size_t total_bytes;
    ggml_backend_device device{};
    ggml_backend_buffer_type buffer_type{};

private:
    size_t allocated_bytes() const;
    bool is_told_to_refuse();

    Panel *panel = nullptr;
    int file = -1;
    // This process's entry in `held_bytes`.
    int holder = 0;
    std::mutex kernels_lock;
    std::set<std::pair<ggml_op, bool>> kernels;
};

// The card's memory, as ggml allocates and copies it.
ggml_backend_buffer_type_i card_memory();
// A buffer over the host's own bytes, for a card with unified memory.
ggml_backend_buffer_t map_into_card(ggml_backend_dev_t device, void *bytes, size_t size,
                                    size_t largest_tensor);
