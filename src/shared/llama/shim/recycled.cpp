#include "recycled.h"

#include <algorithm>
#include <utility>

std::shared_ptr<uint8_t[]> RecycledMemory::take(size_t size) {
    std::unique_lock guard(lock);
    const auto spare = std::find_if(spares.begin(), spares.end(), [&](const Spare &one) {
        return one.size >= size && one.size <= size + size / 8;
    });
    const bool is_new = spare == spares.end();
    size = is_new ? size : spare->size;
    uint8_t *bytes = is_new ? new uint8_t[size] : spare->bytes.release();
    if (!is_new) {
        spares.erase(spare);
    }
    guard.unlock();
    // Or spares of sizes that no longer come would pile up beside the new ones.
    if (is_new) {
        trim();
    }
    return {bytes, [size, owner = weak_from_this()](uint8_t *returned) {
                Spare spare{std::unique_ptr<uint8_t[]>(returned), size};
                if (const auto memory = owner.lock()) {
                    const std::lock_guard guard(memory->lock);
                    memory->spares.push_front(std::move(spare));
                }
            }};
}

void RecycledMemory::trim() {
    // It is freed after the lock is released.
    std::list<Spare> stale;
    const std::lock_guard guard(lock);
    const auto first = std::find_if(spares.begin(), spares.end(),
                                    [](Spare &one) { return std::exchange(one.is_stale, true); });
    stale.splice(stale.end(), spares, first, spares.end());
}
