#pragma once

#include <atomic>
#include <cstdint>

// What a test sets and reads of one simulated card. It is a mapped file, which every process that
// uses the card shares. tests/it/support/card.rs lists the same fields, in the same order.
struct Panel {
    using Count = std::atomic<uint64_t>;
    static constexpr int MOST_PROCESSES = 64;

    // Memory that another program has taken.
    Count neighbour_bytes;
    // After granting so many more allocations, the card refuses so many, whatever is free.
    Count allocations_to_grant;
    Count allocations_to_refuse;
    // If not zero, what the card computes is not a number.
    Count returns_nan;

    Count allocations;
    Count refusals;
    // The bytes of all buffers, after the latest allocation or release.
    Count allocated_bytes;
    // A real card compiles or loads each kernel when a process first runs it.
    Count kernels_loaded;
    // Copies to the card and from it.
    Count uploads;
    Count upload_bytes;
    Count downloads;
    Count download_bytes;
    // Those among them that are of KV or recurrent state.
    Count state_uploads;
    Count state_upload_bytes;
    Count state_downloads;
    Count state_download_bytes;
    // Copies that do not leave the card.
    Count inner_copies;
    Count inner_copy_bytes;
    // The most that `allocated_bytes` has been.
    Count peak_bytes;
    // The cells that flash attention was given, masked or not, for each token in each layer.
    Count attended_cells;
    // If not zero, every computation ends in an error.
    Count fails;

    // The bytes that each process holds. An entry counts only while its process locks it.
    Count held_bytes[MOST_PROCESSES];
};
