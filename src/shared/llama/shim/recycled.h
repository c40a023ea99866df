#pragma once

// The host's memory for downloads. Its page faults would cost several times what the copy does, and
// giving it back to the system would hold up the engine. So it is used again, until downloads
// pause.

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

class RecycledMemory : public std::enable_shared_from_this<RecycledMemory> {
public:
    // Any thread may let go of it, even after the context has gone.
    std::shared_ptr<uint8_t[]> take(size_t size);
    // Gives back what has lain unused since the last call.
    void trim();

private:
    struct Spare {
        std::unique_ptr<uint8_t[]> bytes;
        size_t size;
        bool is_stale = false;
    };

    std::mutex lock;
    // The latest first.
    std::list<Spare> spares;
};
