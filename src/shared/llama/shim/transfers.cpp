#include "transfers.h"
#include "ggml-backend-impl.h"
#include "shim.h"

#include <atomic>
#include <cstring>
#include <sys/mman.h>

namespace {

// About what a bus moves in the time that it takes to start a transfer.
constexpr size_t WIDEST_GAP = 64 << 10;
constexpr size_t LONGEST_SPAN = 16 << 20;

std::atomic<uint64_t> copies, copied_bytes;

void read(const Stretch &stretch, uint8_t *to, size_t stride) {
    ggml_backend_tensor_get_2d(stretch.tensor, to, stretch.offset, stretch.size, stretch.lanes,
                               stretch.stride, stride);
    count_copy(stretch.tensor, stretch.bytes());
}

void write(const Stretch &stretch, const uint8_t *from, size_t stride) {
    ggml_backend_tensor_set_2d(stretch.tensor, from, stretch.offset, stretch.size, stretch.lanes,
                               stretch.stride, stride);
    count_copy(stretch.tensor, stretch.bytes());
}

// Calls `copy` with each wanted part's offset in the stretch and in the host's memory, and its
// size.
template <typename Copy> void for_each_part(const Stretch &stretch, Copy copy) {
    for (size_t lane = 0; lane < stretch.lanes; lane++) {
        const size_t inside = lane * stretch.size;
        const size_t on_host = stretch.host_offset + lane * stretch.host_stride;
        if (stretch.places.empty()) {
            copy(inside, on_host, stretch.size);
        }
        for (const Place &place : stretch.places) {
            copy(inside + place.cell * stretch.cell_bytes, on_host + place.row * stretch.cell_bytes,
                 stretch.cell_bytes);
        }
    }
}

Stretch cells_in(const Plane &plane, size_t first, size_t count) {
    return {plane.tensor, first * plane.cell_bytes, count * plane.cell_bytes, plane.lanes,
            plane.lane_bytes()};
}

// As many of the places as follow each other at one distance, each as a lane.
Stretch evenly_spaced(const Plane &plane, const Place *begin, const Place *last) {
    const size_t distance = begin[1].cell - begin->cell;
    const Place *end = begin + 1;
    while (end != last && end->cell == end[-1].cell + distance && end->row == end[-1].row + 1) {
        end++;
    }
    const size_t size = plane.cell_bytes;
    const size_t lanes = end - begin;
    return {plane.tensor,    begin->cell * size, size, lanes,
            distance * size, begin->row * size,  size};
}

} // namespace

void Stretch::unpack(const uint8_t *copy, uint8_t *host) const {
    for_each_part(*this, [&](size_t inside, size_t on_host, size_t bytes) {
        std::memcpy(host + on_host, copy + inside, bytes);
    });
}

// Sequences that decode together get alternating cells, so a block's rows may be hundreds of runs.
// On a device, those that lie close together go as one stretch, gaps and all. Among many sequences
// they lie far apart, but evenly.
std::vector<Stretch> stretches_of(const Plane &plane, const std::vector<Place> &places,
                                  size_t rows) {
    const bool is_on_device = !ggml_backend_buffer_is_host(plane.tensor->buffer);
    std::vector<Stretch> stretches;
    const Place *const last = places.data() + places.size();
    for (const Place *begin = places.data(), *end = begin; begin != last; begin = end) {
        bool is_one_run = true;
        for (end++; end != last; end++) {
            const size_t gap = end->cell - end[-1].cell - 1;
            const bool continues = gap == 0 && end->row == end[-1].row + 1;
            const bool is_near = is_on_device && gap * plane.row_bytes() <= WIDEST_GAP &&
                                 (end->cell - begin->cell) * plane.row_bytes() < LONGEST_SPAN;
            if (!(is_one_run && continues) && !is_near) {
                break;
            }
            is_one_run = is_one_run && continues;
        }
        if (is_on_device && plane.lanes == 1 && end == begin + 1 && end != last) {
            stretches.push_back(evenly_spaced(plane, begin, last));
            end = begin + stretches.back().lanes;
            continue;
        }
        Stretch stretch = cells_in(plane, begin->cell, end[-1].cell + 1 - begin->cell);
        stretch.host_offset = is_one_run ? begin->row * plane.cell_bytes : 0;
        stretch.host_stride = rows * plane.cell_bytes;
        stretch.cell_bytes = plane.cell_bytes;
        for (const Place *place = begin; !is_one_run && place != end; place++) {
            stretch.places.push_back({place->cell - begin->cell, place->row});
        }
        stretches.push_back(std::move(stretch));
    }
    return stretches;
}

void download(const Stretch &stretch, uint8_t *host) {
    if (stretch.places.empty()) {
        return read(stretch, host + stretch.host_offset, stretch.host_stride);
    }
    std::vector<uint8_t> copy(stretch.bytes());
    read(stretch, copy.data(), stretch.size);
    stretch.unpack(copy.data(), host);
}

void upload(const Stretch &stretch, const uint8_t *host) {
    if (stretch.places.empty()) {
        return write(stretch, host + stretch.host_offset, stretch.host_stride);
    }
    // The gaps hold other sequences' rows, which have to go back as they are.
    std::vector<uint8_t> copy(stretch.bytes());
    read(stretch, copy.data(), stretch.size);
    for_each_part(stretch, [&](size_t inside, size_t on_host, size_t bytes) {
        std::memcpy(copy.data() + inside, host + on_host, bytes);
    });
    write(stretch, copy.data(), stretch.size);
}

void queue_upload(const llama_context *context, const Stretch &stretch, const uint8_t *host) {
    for (ggml_backend_t backend : context->backend_ptrs) {
        if (backend->device == copying_card(stretch.tensor) && stretch.places.empty()) {
            ggml_backend_tensor_set_2d_async(backend, stretch.tensor, host + stretch.host_offset,
                                             stretch.offset, stretch.size, stretch.lanes,
                                             stretch.stride, stretch.host_stride);
            return count_copy(stretch.tensor, stretch.bytes());
        }
    }
    upload(stretch, host);
}

void move_cells(const Plane &plane, uint32_t from, uint32_t to, uint32_t count) {
    const size_t size = count * plane.cell_bytes;
    if (!plane.is_transposed) {
        return copy_bytes(plane.tensor, from * plane.cell_bytes, plane.tensor,
                          to * plane.cell_bytes, size);
    }
    // A device has no copy with strides within itself.
    std::vector<uint8_t> lanes(size * plane.lanes);
    read(cells_in(plane, from, count), lanes.data(), size);
    write(cells_in(plane, to, count), lanes.data(), size);
}

ggml_tensor part_of(const ggml_tensor *tensor, size_t offset, size_t size) {
    ggml_tensor part = *tensor;
    part.data = static_cast<char *>(tensor->data) + offset;
    part.ne[0] = size / ggml_type_size(part.type) * ggml_blck_size(part.type);
    part.ne[1] = part.ne[2] = part.ne[3] = 1;
    part.nb[1] = part.nb[2] = part.nb[3] = size;
    return part;
}

void copy_bytes(const ggml_tensor *from, size_t from_offset, const ggml_tensor *to,
                size_t to_offset, size_t size) {
    if (size > 0) {
        ggml_tensor source = part_of(from, from_offset, size),
                    target = part_of(to, to_offset, size);
        ggml_backend_tensor_copy(&source, &target);
        count_copy(ggml_backend_buffer_is_host(from->buffer) ? to : from, size);
    }
}

ggml_backend_dev_t copying_card(const ggml_tensor *tensor) {
    ggml_backend_dev_t card = ggml_backend_buft_get_device(tensor->buffer->buft);
    const bool copies = card && !ggml_backend_buffer_is_host(tensor->buffer) &&
                        ggml_backend_dev_host_buffer_type(card);
    return copies ? card : nullptr;
}

// Filling new memory costs several times more in page faults than in copying, unless its pages are
// huge or are all asked for at once.
void prepare_to_fill([[maybe_unused]] void *memory, [[maybe_unused]] size_t size) {
    [[maybe_unused]] const auto advise = [&](size_t page, int advice) {
        const size_t before = -reinterpret_cast<uintptr_t>(memory) % page;
        if (size >= 16 * page) {
            madvise(static_cast<char *>(memory) + before, (size - before) / page * page, advice);
        }
    };
#ifdef MADV_HUGEPAGE
    advise(2 << 20, MADV_HUGEPAGE);
#endif
#ifdef MADV_POPULATE_WRITE
    advise(16 << 10, MADV_POPULATE_WRITE);
#endif
}

void count_copy(const ggml_tensor *tensor, size_t size) {
    if (!ggml_backend_buffer_is_host(tensor->buffer)) {
        copies++;
        copied_bytes += size;
    }
}

extern "C" lw_copies lw_device_copies() noexcept { return {copies, copied_bytes}; }
