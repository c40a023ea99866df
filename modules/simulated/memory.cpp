// A simulated card's buffers. They lie in RAM, but ggml is told that they do not, so that all that
// enters or leaves them is a copy, which the card counts.

#include "card.h"

#include <cstring>
#include <sys/mman.h>

namespace {

Card &card_of(ggml_backend_buffer_t buffer) { return Card::of(buffer->buft->device); }

char *address(const ggml_tensor *tensor, size_t offset) {
    return static_cast<char *>(tensor->data) + offset;
}

// Zeros that take no RAM until they are written, so that a card may be larger than the machine.
void *map_zeros(void *place, size_t size) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
    void *mapped = mmap(place, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    GGML_ASSERT(mapped != MAP_FAILED);
    return mapped;
}

// A real card has no page faults, so as few as possible should show in a measured pause.
void write(char *to, const void *from, size_t size) {
#ifdef MADV_HUGEPAGE
    constexpr size_t HUGE_PAGE = 2 << 20;
    const size_t before = -reinterpret_cast<uintptr_t>(to) % HUGE_PAGE;
    if (size >= before + HUGE_PAGE) {
        madvise(to + before, (size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    }
#endif
    std::memcpy(to, from, size);
}

void release(ggml_backend_buffer_t buffer) {
    munmap(buffer->context, buffer->size);
    card_of(buffer).give_back(buffer->size);
}

void upload(ggml_backend_buffer_t buffer, ggml_tensor *tensor, const void *data, size_t offset,
            size_t size) {
    card_of(buffer).count_upload(tensor, size);
    write(address(tensor, offset), data, size);
}

void download(ggml_backend_buffer_t buffer, const ggml_tensor *tensor, void *data, size_t offset,
              size_t size) {
    card_of(buffer).count_download(tensor, size);
    std::memcpy(data, address(tensor, offset), size);
}

void upload_lanes(ggml_backend_buffer_t buffer, ggml_tensor *tensor, const void *data,
                  size_t offset, size_t size, size_t lanes, size_t stride, size_t host_stride) {
    card_of(buffer).count_upload(tensor, size * lanes);
    for (size_t lane = 0; lane < lanes; lane++) {
        std::memcpy(address(tensor, offset + lane * stride),
                    static_cast<const char *>(data) + lane * host_stride, size);
    }
}

void download_lanes(ggml_backend_buffer_t buffer, const ggml_tensor *tensor, void *data,
                    size_t offset, size_t size, size_t lanes, size_t stride, size_t host_stride) {
    card_of(buffer).count_download(tensor, size * lanes);
    for (size_t lane = 0; lane < lanes; lane++) {
        std::memcpy(static_cast<char *>(data) + lane * host_stride,
                    address(tensor, offset + lane * stride), size);
    }
}

// Between two cards, ggml then goes through the host.
bool copy_within(ggml_backend_buffer_t buffer, const ggml_tensor *from, ggml_tensor *to) {
    if (from->buffer->buft != buffer->buft) {
        return false;
    }
    card_of(buffer).count_inner_copy(ggml_nbytes(from));
    write(address(to, 0), from->data, ggml_nbytes(from));
    return true;
}

void fill(ggml_backend_buffer_t, ggml_tensor *tensor, uint8_t value, size_t offset, size_t size) {
    std::memset(address(tensor, offset), value, size);
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    if (value == 0) {
        map_zeros(buffer->context, buffer->size);
    } else {
        std::memset(buffer->context, value, buffer->size);
    }
}

ggml_backend_buffer_i buffer_functions() {
    ggml_backend_buffer_i buffer{};
    buffer.free_buffer = release;
    buffer.get_base = [](ggml_backend_buffer_t self) { return self->context; };
    buffer.memset_tensor = fill;
    buffer.set_tensor = upload;
    buffer.get_tensor = download;
    buffer.set_tensor_2d = upload_lanes;
    buffer.get_tensor_2d = download_lanes;
    buffer.cpy_tensor = copy_within;
    buffer.clear = clear;
    return buffer;
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    if (!Card::of(type->device).take(size)) {
        return nullptr;
    }
    return ggml_backend_buffer_init(type, buffer_functions(), map_zeros(nullptr, size), size);
}

} // namespace

ggml_backend_buffer_type_i card_memory() {
    ggml_backend_buffer_type_i type{};
    type.get_name = [](ggml_backend_buffer_type_t self) {
        return Card::of(self->device).name.c_str();
    };
    type.alloc_buffer = allocate;
    type.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{128}; };
    return type;
}

// As with Metal, it is never refused, and all of it counts against the card.
ggml_backend_buffer_t map_into_card(ggml_backend_dev_t device, void *bytes, size_t size, size_t) {
    Card &card = Card::of(device);
    card.hold(size);
    ggml_backend_buffer_i buffer = buffer_functions();
    buffer.free_buffer = [](ggml_backend_buffer_t self) { card_of(self).give_back(self->size); };
    return ggml_backend_buffer_init(&card.buffer_type, buffer, bytes, size);
}
