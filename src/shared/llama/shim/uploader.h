#pragma once

// Threads that send weights from RAM to a card, on streams of their own. What is not pinned passes
// through a small ring that is, and filling that takes several threads to keep the link busy.

#include "ggml-cpp.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <thread>
#include <vector>

class Uploader {
public:
    // How many of the copies that were sent with it have yet to arrive.
    using Ticket = std::shared_ptr<std::atomic<size_t>>;
    enum Urgency { AWAITED, BACKGROUND };

    static size_t pinned_bytes(bool needs_ring);
    static Ticket new_ticket() { return std::make_shared<std::atomic<size_t>>(0); }
    static bool has_arrived(const Ticket &ticket) { return !ticket || *ticket == 0; }

    Uploader(ggml_backend_dev_t card, bool needs_ring);
    // It finishes what it has been given.
    ~Uploader();

    // `to` is copied, but its buffer has to last until the ticket has arrived.
    void send(const ggml_tensor &to, size_t offset, const void *from, size_t size,
              const Ticket &ticket, Urgency urgency);
    // The threads start on what has been sent.
    void wake() { has_work.notify_all(); }
    void wait_for(const Ticket &ticket);

    size_t backlog_bytes() const { return unsent_bytes; }
    size_t total_bytes() const { return sent_bytes; }
    // As measured, for all threads together.
    double seconds_per_byte() const { return pace; }

private:
    struct Copy {
        ggml_tensor to;
        size_t offset;
        const char *from;
        size_t size;
        Ticket ticket;
    };

    void work(ggml_backend_t stream, char *ring);
    // Empty once the uploader is closing.
    std::vector<Copy> take_batch();

    ggml_backend_buffer_ptr ring;
    std::vector<ggml_backend_ptr> streams;
    std::vector<std::thread> threads;

    std::mutex lock;
    std::condition_variable has_work;
    std::condition_variable has_progress;
    // By urgency.
    std::deque<Copy> queues[2];
    bool is_closing = false;

    std::atomic<size_t> unsent_bytes = 0;
    std::atomic<size_t> sent_bytes = 0;
    std::atomic<double> pace = 1 / 12e9;
};
