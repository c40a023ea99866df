#include "uploader.h"

#include <algorithm>
#include <cstring>

namespace {

// A thread waits for its stream after so much. A step's own small copies may have to wait as long.
constexpr size_t BATCH_BYTES = 4 << 20;
// The card copies one part while the thread puts the next into the ring.
constexpr size_t PART_BYTES = 1 << 20;
// How far one batch moves the measured pace.
constexpr double SMOOTHING = 1.0 / 16;

// A core copies about 8 GB a second. The others are left to the experts that the CPU computes.
size_t thread_count(bool needs_ring) {
    return needs_ring ? std::clamp(std::thread::hardware_concurrency() / 4, 1u, 3u) : 1;
}

} // namespace

size_t Uploader::pinned_bytes(bool needs_ring) {
    return needs_ring ? thread_count(true) * BATCH_BYTES : 0;
}

Uploader::Uploader(ggml_backend_dev_t card, bool needs_ring) {
    if (needs_ring) {
        ring.reset(ggml_backend_buft_alloc_buffer(ggml_backend_dev_host_buffer_type(card),
                                                  pinned_bytes(true)));
    }
    char *const start =
        ring ? static_cast<char *>(ggml_backend_buffer_get_base(ring.get())) : nullptr;
    for (size_t at = 0; at < thread_count(needs_ring); at++) {
        streams.emplace_back(ggml_backend_dev_init(card, nullptr));
    }
    for (size_t at = 0; at < streams.size(); at++) {
        threads.emplace_back(&Uploader::work, this, streams[at].get(),
                             start ? start + at * BATCH_BYTES : nullptr);
    }
}

Uploader::~Uploader() {
    std::unique_lock guard(lock);
    is_closing = true;
    guard.unlock();
    wake();
    for (std::thread &thread : threads) {
        thread.join();
    }
}

void Uploader::send(const ggml_tensor &to, size_t offset, const void *from, size_t size,
                    const Ticket &ticket, Urgency urgency) {
    const std::lock_guard guard(lock);
    for (size_t done = 0; done < size; done += PART_BYTES) {
        queues[urgency].push_back({to, offset + done, static_cast<const char *>(from) + done,
                                   std::min(PART_BYTES, size - done), ticket});
        ++*ticket;
    }
    unsent_bytes += size;
    sent_bytes += size;
}

void Uploader::wait_for(const Ticket &ticket) {
    if (!has_arrived(ticket)) {
        std::unique_lock guard(lock);
        has_progress.wait(guard, [&] { return has_arrived(ticket); });
    }
}

void Uploader::work(ggml_backend_t stream, char *own_ring) {
    for (std::vector<Copy> batch; !(batch = take_batch()).empty();) {
        const int64_t began_us = ggml_time_us();
        size_t bytes = 0;
        for (Copy &copy : batch) {
            const void *from =
                own_ring ? std::memcpy(own_ring + bytes, copy.from, copy.size) : copy.from;
            ggml_backend_tensor_set_async(stream, &copy.to, from, copy.offset, copy.size);
            bytes += copy.size;
        }
        ggml_backend_synchronize(stream);
        const double measured = (ggml_time_us() - began_us) / 1e6 / bytes / streams.size();

        std::unique_lock guard(lock);
        // A batch that was held up once, as by a page fault, says little about the next.
        pace = pace + SMOOTHING * (std::min(measured, 4 * pace) - pace) * bytes / BATCH_BYTES;
        unsent_bytes -= bytes;
        bool has_finished_one = false;
        for (const Copy &copy : batch) {
            has_finished_one |= --*copy.ticket == 0;
        }
        guard.unlock();
        if (has_finished_one) {
            has_progress.notify_all();
        }
    }
}

std::vector<Uploader::Copy> Uploader::take_batch() {
    std::unique_lock guard(lock);
    has_work.wait(guard, [&] {
        return is_closing || !queues[AWAITED].empty() || !queues[BACKGROUND].empty();
    });
    std::deque<Copy> &queue = queues[queues[AWAITED].empty() ? BACKGROUND : AWAITED];
    std::vector<Copy> batch;
    for (size_t bytes = 0; !queue.empty() && (bytes += queue.front().size) <= BATCH_BYTES;) {
        batch.push_back(std::move(queue.front()));
        queue.pop_front();
    }
    return batch;
}
