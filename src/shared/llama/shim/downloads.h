#pragma once

// State on its way from a context to the host. One thread has the card copy it into a ring of
// pinned memory, on a second stream, and another moves it on from there. Steps go on meanwhile.
// Whoever has to change the state waits only for the first, since the move may fault in every page.

#include "ggml-cpp.h"
#include "llama-io.h"
#include "recycled.h"
#include "transfers.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <thread>

// It is written as llama.cpp writes state, but only notes where each tensor's bytes are to go.
class Download : public llama_io_write_i {
public:
    void write(const void *bytes, size_t count) override;
    void write_tensor(ggml_tensor *tensor, size_t offset, size_t count) override;
    // The rows that are written from now on, by rising cell.
    void select(std::vector<Place> places) { selections.push_back({std::move(places), {}}); }
    void write_rows(const Plane &plane);
    size_t n_bytes() override { return size; }

    // On the calling thread, by copies that it waits for.
    void copy_at_once();
    // The context's tensors have been read, and may change.
    const std::shared_future<void> &read() const { return was_read; }
    const std::shared_future<void> &finished() const { return has_finished; }
    // Waits for all of it.
    const uint8_t *bytes() const;

private:
    friend class Downloader;

    struct Selection {
        std::vector<Place> places;
        // By their offsets.
        std::vector<std::pair<size_t, Plane>> planes;
    };

    // Writes all but the tensors' bytes.
    void place_in(std::shared_ptr<uint8_t[]> memory);
    bool is_on_copying_cards() const;
    std::vector<Stretch> all_stretches() const;

    size_t size = 0;
    // By their offsets.
    std::vector<std::pair<size_t, std::string>> framing;
    std::vector<Selection> selections;
    std::vector<Stretch> stretches;
    std::shared_ptr<uint8_t[]> host;
    std::promise<void> reading;
    std::promise<void> finishing;
    std::shared_future<void> was_read = reading.get_future();
    std::shared_future<void> has_finished = finishing.get_future();
};

class Downloader {
public:
    static size_t pinned_bytes(const Parts &parts);

    // Without a card, it only copies at once.
    Downloader(const Parts &parts, ggml_backend_dev_t card);
    // It finishes what it has been given.
    ~Downloader();

    bool has_threads() const { return ring != nullptr; }
    // Unless all of it lies on cards with pinned memory, it is copied before this returns.
    void start(std::shared_ptr<Download> download);

private:
    // Some of a download, which has arrived in the ring.
    struct Arrival {
        std::shared_ptr<Download> download;
        std::vector<std::pair<Stretch, const uint8_t *>> stretches = {};
        // What `taken` was after it.
        size_t ring_end = 0;
        bool is_last = false;
    };

    void read_all();
    void read(std::shared_ptr<Download> download);
    void hand_over(Arrival arrival);
    void move_all();

    ggml_backend_buffer_ptr ring;
    // Only the reader uses these two. `taken` and `freed` count the ring's bytes without wrapping.
    std::map<ggml_backend_dev_t, ggml_backend_ptr> streams;
    size_t taken = 0;
    // Only the mover uses this.
    const std::shared_ptr<RecycledMemory> memory = std::make_shared<RecycledMemory>();

    std::mutex lock;
    std::condition_variable changed;
    std::atomic<size_t> freed = 0;
    // A null download ends each of the threads.
    std::deque<std::shared_ptr<Download>> unread;
    std::deque<Arrival> arrivals;
    std::thread reader;
    std::thread mover;
};

struct lw_saved {
    std::shared_ptr<Download> download;
};
