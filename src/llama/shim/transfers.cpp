#include "transfers.h"
#include "shim.h"

#include <atomic>
#include <cstring>
#include <sys/mman.h>

namespace {

// About what a bus moves in the time that it takes to start a transfer.
constexpr size_t WIDEST_GAP = 64 << 10;
constexpr size_t LONGEST_SPAN = 16 << 20;

std::atomic<uint64_t> copies, copied_bytes;

enum Direction { DOWN, UP };

// Copies `count` cells from `first` on, whose lanes are `host_lane_bytes` apart on the host.
void copy_run(Direction direction, const Plane &plane, size_t first, size_t count, uint8_t *host,
              size_t host_lane_bytes) {
    const size_t offset = first * plane.cell_bytes, size = count * plane.cell_bytes;
    if (direction == UP) {
        ggml_backend_tensor_set_2d(plane.tensor, host, offset, size, plane.lanes,
                                   plane.lane_bytes(), host_lane_bytes);
    } else {
        ggml_backend_tensor_get_2d(plane.tensor, host, offset, size, plane.lanes,
                                   plane.lane_bytes(), host_lane_bytes);
    }
    count_copy(plane.tensor, size * plane.lanes);
}

// The gaps hold other sequences' rows, so an upload must read them first too.
void copy_span(Direction direction, const Plane &plane, const Place *begin, const Place *end,
               uint8_t *host, size_t rows) {
    const size_t first = begin->cell, count = end[-1].cell + 1 - first, size = plane.cell_bytes;
    std::vector<uint8_t> span(count * plane.row_bytes());
    copy_run(DOWN, plane, first, count, span.data(), count * size);
    for (size_t lane = 0; lane < plane.lanes; lane++) {
        for (const Place *place = begin; place != end; place++) {
            uint8_t *in_span = span.data() + (lane * count + place->cell - first) * size;
            uint8_t *on_host = host + (lane * rows + place->row) * size;
            std::memcpy(direction == UP ? in_span : on_host, direction == UP ? on_host : in_span,
                        size);
        }
    }
    if (direction == UP) {
        copy_run(UP, plane, first, count, span.data(), count * size);
    }
}

// Sequences that decode together get alternating cells, so a block's rows may be hundreds of runs.
// On a device, those that lie close together go as one span.
void copy_places(Direction direction, const Plane &plane, const std::vector<Place> &places,
                 uint8_t *host, size_t rows) {
    const bool is_on_device = !ggml_backend_buffer_is_host(plane.tensor->buffer);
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
        if (is_one_run) {
            copy_run(direction, plane, begin->cell, end - begin,
                     host + begin->row * plane.cell_bytes, rows * plane.cell_bytes);
        } else {
            copy_span(direction, plane, begin, end, host, rows);
        }
    }
}

// ggml copies only whole tensors, so this makes one of some of a tensor's bytes.
ggml_tensor part_of(const ggml_tensor *tensor, size_t offset, size_t size) {
    ggml_tensor part = *tensor;
    part.data = static_cast<char *>(tensor->data) + offset;
    part.ne[0] = size / ggml_type_size(part.type) * ggml_blck_size(part.type);
    part.ne[1] = part.ne[2] = part.ne[3] = 1;
    part.nb[1] = part.nb[2] = part.nb[3] = size;
    return part;
}

} // namespace

void download(const Plane &plane, const std::vector<Place> &places, uint8_t *host, size_t rows) {
    copy_places(DOWN, plane, places, host, rows);
}

void upload(const Plane &plane, const std::vector<Place> &places, const uint8_t *host,
            size_t rows) {
    copy_places(UP, plane, places, const_cast<uint8_t *>(host), rows);
}

void move_cells(const Plane &plane, uint32_t from, uint32_t to, uint32_t count) {
    const size_t size = count * plane.cell_bytes;
    if (!plane.is_transposed) {
        return copy_bytes(plane.tensor, from * plane.cell_bytes, plane.tensor,
                          to * plane.cell_bytes, size);
    }
    // A device has no copy with strides within itself.
    std::vector<uint8_t> lanes(size * plane.lanes);
    copy_run(DOWN, plane, from, count, lanes.data(), size);
    copy_run(UP, plane, to, count, lanes.data(), size);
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
