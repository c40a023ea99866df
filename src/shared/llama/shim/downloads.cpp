#include "downloads.h"
#include "ggml-backend-impl.h"
#include "shim.h"

#include <algorithm>
#include <cstring>
#include <sys/resource.h>
#include <utility>

namespace {

// The engine has about half of this under way at a time.
constexpr size_t RING_FOR_ROWS = 96 << 20;
constexpr size_t LARGEST_RING_FOR_CHECKPOINTS = 1 << 30;
// A stretch that has gaps is no larger.
constexpr size_t LARGEST_COPY = 24 << 20;
constexpr std::chrono::seconds PAUSE{1};
constexpr int MOVER_NICENESS = 10;

bool is_ready(const std::shared_future<void> &event) {
    return event.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// Each part is small enough for the ring, wherever that wraps.
void split(Stretch stretch, std::vector<Stretch> &parts) {
    while (stretch.places.empty() && stretch.bytes() > LARGEST_COPY) {
        Stretch &part = parts.emplace_back(stretch);
        if (stretch.lanes > 1) {
            part.lanes = LARGEST_COPY / stretch.size;
            stretch.lanes -= part.lanes;
            stretch.offset += part.lanes * stretch.stride;
            stretch.host_offset += part.lanes * stretch.host_stride;
        } else {
            part.size = LARGEST_COPY;
            stretch.size -= LARGEST_COPY;
            stretch.offset += LARGEST_COPY;
            stretch.host_offset += LARGEST_COPY;
        }
    }
    parts.push_back(std::move(stretch));
}

} // namespace

void Download::write(const void *bytes, size_t count) {
    if (framing.empty() || framing.back().first + framing.back().second.size() != size) {
        framing.emplace_back(size, "");
    }
    framing.back().second.append(static_cast<const char *>(bytes), count);
    size += count;
}

void Download::write_tensor(ggml_tensor *tensor, size_t offset, size_t count) {
    if (count > 0) {
        stretches.push_back({tensor, offset, count, 1, count, size, count});
        size += count;
    }
}

void Download::write_rows(const Plane &plane) {
    selections.back().planes.emplace_back(size, plane);
    size += selections.back().places.size() * plane.row_bytes();
}

bool Download::is_on_copying_cards() const {
    const auto has_card = [](const Stretch &stretch) { return copying_card(stretch.tensor); };
    const auto plane_has_card = [](const auto &plane) { return copying_card(plane.second.tensor); };
    const auto planes_have_cards = [&](const Selection &selection) {
        return std::all_of(selection.planes.begin(), selection.planes.end(), plane_has_card);
    };
    return std::all_of(stretches.begin(), stretches.end(), has_card) &&
           std::all_of(selections.begin(), selections.end(), planes_have_cards);
}

std::vector<Stretch> Download::all_stretches() const {
    std::vector<Stretch> all;
    for (const Stretch &stretch : stretches) {
        split(stretch, all);
    }
    for (const auto &[places, planes] : selections) {
        for (const auto &[offset, plane] : planes) {
            for (Stretch &stretch : stretches_of(plane, places, places.size())) {
                stretch.host_offset += offset;
                split(std::move(stretch), all);
            }
        }
    }
    return all;
}

const uint8_t *Download::bytes() const {
    has_finished.wait();
    return host.get();
}

void Download::copy_at_once() {
    place_in(std::shared_ptr<uint8_t[]>(new uint8_t[size]));
    // That locks the process's map of its memory, so a downloader would hold up the engine with it.
    prepare_to_fill(host.get(), size);
    for (const Stretch &stretch : all_stretches()) {
        download(stretch, host.get());
    }
    reading.set_value();
    finishing.set_value();
}

void Download::place_in(std::shared_ptr<uint8_t[]> memory) {
    host = std::move(memory);
    for (const auto &[offset, text] : std::exchange(framing, {})) {
        std::memcpy(host.get() + offset, text.data(), text.size());
    }
}

// One checkpoint is taken only if no other is under way, and the next may not be able to wait.
size_t Downloader::pinned_bytes(const Parts &parts) {
    size_t checkpoint = 0;
    for (const ggml_tensor *tensor : parts.recurrent_tensors()) {
        checkpoint += tensor->nb[1];
    }
    for (const Plane &plane : parts.window ? planes_of(*parts.window) : std::vector<Plane>()) {
        checkpoint += parts.window->n_swa * plane.row_bytes();
    }
    return RING_FOR_ROWS + std::min(2 * checkpoint, LARGEST_RING_FOR_CHECKPOINTS);
}

// ggml gives ordinary memory if none can be pinned.
Downloader::Downloader(const Parts &parts, ggml_backend_dev_t card) {
    if (card) {
        ring.reset(ggml_backend_buft_alloc_buffer(ggml_backend_dev_host_buffer_type(card),
                                                  pinned_bytes(parts)));
    }
    if (ring) {
        reader = std::thread(&Downloader::read_all, this);
        mover = std::thread(&Downloader::move_all, this);
    }
}

Downloader::~Downloader() {
    if (has_threads()) {
        start(nullptr);
        reader.join();
        mover.join();
    }
}

void Downloader::start(std::shared_ptr<Download> download) {
    if (download && !(has_threads() && download->is_on_copying_cards())) {
        return download->copy_at_once();
    }
    std::unique_lock guard(lock);
    unread.push_back(std::move(download));
    guard.unlock();
    changed.notify_all();
}

void Downloader::read_all() {
    for (;;) {
        std::unique_lock guard(lock);
        changed.wait(guard, [&] { return !unread.empty(); });
        std::shared_ptr<Download> download = std::move(unread.front());
        unread.pop_front();
        guard.unlock();
        if (!download) {
            return hand_over({});
        }
        read(std::move(download));
    }
}

void Downloader::read(std::shared_ptr<Download> download) {
    auto *const start = static_cast<uint8_t *>(ggml_backend_buffer_get_base(ring.get()));
    Arrival arrival{download};
    for (Stretch &stretch : download->all_stretches()) {
        const size_t until_wrap = ring->size - taken % ring->size;
        const size_t first = stretch.bytes() > until_wrap ? taken + until_wrap : taken;
        const auto fits = [&] { return first + stretch.bytes() - freed <= ring->size; };
        if (!fits()) {
            hand_over(std::exchange(arrival, {download}));
            std::unique_lock guard(lock);
            changed.wait(guard, fits);
        }
        ggml_backend_ptr &stream = streams[copying_card(stretch.tensor)];
        if (!stream) {
            stream.reset(ggml_backend_dev_init(copying_card(stretch.tensor), nullptr));
        }
        uint8_t *const place = start + first % ring->size;
        ggml_backend_tensor_get_2d_async(stream.get(), stretch.tensor, place, stretch.offset,
                                         stretch.size, stretch.lanes, stretch.stride, stretch.size);
        count_copy(stretch.tensor, stretch.bytes());
        taken = first + stretch.bytes();
        arrival.stretches.emplace_back(std::move(stretch), place);
    }
    arrival.is_last = true;
    hand_over(std::move(arrival));
}

// Waits for the cards' copies first.
void Downloader::hand_over(Arrival arrival) {
    for (const auto &[card, stream] : streams) {
        ggml_backend_synchronize(stream.get());
    }
    if (arrival.is_last) {
        arrival.download->reading.set_value();
    }
    arrival.ring_end = taken;
    std::unique_lock guard(lock);
    arrivals.push_back(std::move(arrival));
    guard.unlock();
    changed.notify_all();
}

void Downloader::move_all() {
#ifdef __linux__
    // A card's next step must not wait for a core. Only Linux has a priority for each thread.
    setpriority(PRIO_PROCESS, 0, MOVER_NICENESS);
#endif
    for (;;) {
        std::unique_lock guard(lock);
        while (!changed.wait_for(guard, PAUSE, [&] { return !arrivals.empty(); })) {
            guard.unlock();
            memory->trim();
            guard.lock();
        }
        const Arrival arrival = std::move(arrivals.front());
        arrivals.pop_front();
        guard.unlock();
        Download *const download = arrival.download.get();
        if (!download) {
            return;
        }
        if (!download->host) {
            download->place_in(memory->take(download->size));
        }
        for (const auto &[stretch, bytes] : arrival.stretches) {
            stretch.unpack(bytes, download->host.get());
        }
        if (arrival.is_last) {
            download->finishing.set_value();
        }
        guard.lock();
        freed = arrival.ring_end;
        guard.unlock();
        changed.notify_all();
    }
}

extern "C" {

size_t lw_saved_size(const lw_saved *saved) noexcept { return saved->download->n_bytes(); }

bool lw_saved_is_read(const lw_saved *saved) noexcept { return is_ready(saved->download->read()); }

bool lw_saved_is_finished(const lw_saved *saved) noexcept {
    return is_ready(saved->download->finished());
}

void lw_saved_wait_until_read(const lw_saved *saved) noexcept { saved->download->read().wait(); }

const uint8_t *lw_saved_bytes(const lw_saved *saved) noexcept { return saved->download->bytes(); }

void lw_saved_free(lw_saved *saved) noexcept { delete saved; }
}
