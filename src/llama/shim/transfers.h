#pragma once

#include "ggml-backend.h"

#include <algorithm>
#include <cstring>
#include <tuple>
#include <vector>

// Copies between tensors and the host, with neighbouring pieces joined into one transfer.
//
// Sequences that decode together get alternating cells, so a block of rows may be hundreds of
// pieces of each tensor, and every transfer to or from a device waits for it.
class Transfers {
public:
    void add(ggml_tensor *tensor, size_t offset, size_t size, uint8_t *host) {
        pieces.push_back({tensor, offset, size, host});
    }

    void download() { run(false); }
    void upload() { run(true); }

private:
    // About what a bus moves in the time that it takes to start a transfer.
    static constexpr size_t WIDEST_GAP = 64 << 10;
    static constexpr size_t LONGEST_SPAN = 16 << 20;

    struct Piece {
        ggml_tensor *tensor;
        size_t offset;
        size_t size;
        uint8_t *host;

        size_t end() const { return offset + size; }
    };

    static bool joins(const Piece &first, const Piece &last, const Piece &next) {
        return next.tensor == first.tensor && !ggml_backend_buffer_is_host(first.tensor->buffer) &&
               next.offset <= last.end() + WIDEST_GAP && next.end() <= first.offset + LONGEST_SPAN;
    }

    void run(bool is_upload) {
        std::sort(pieces.begin(), pieces.end(), [](const Piece &a, const Piece &b) {
            return std::tie(a.tensor, a.offset) < std::tie(b.tensor, b.offset);
        });
        for (size_t from = 0, to = 1; from < pieces.size(); from = to++) {
            while (to < pieces.size() && joins(pieces[from], pieces[to - 1], pieces[to])) {
                to++;
            }
            const Piece &first = pieces[from];
            if (to - from > 1) {
                through_span(from, to, is_upload);
            } else if (is_upload) {
                ggml_backend_tensor_set(first.tensor, first.host, first.offset, first.size);
            } else {
                ggml_backend_tensor_get(first.tensor, first.host, first.offset, first.size);
            }
        }
    }

    // The gaps hold other sequences' rows, so an upload must read them first too.
    void through_span(size_t from, size_t to, bool is_upload) {
        const Piece &first = pieces[from];
        span.resize(pieces[to - 1].end() - first.offset);
        ggml_backend_tensor_get(first.tensor, span.data(), first.offset, span.size());
        for (size_t at = from; at < to; at++) {
            uint8_t *device = span.data() + pieces[at].offset - first.offset,
                    *host = pieces[at].host;
            std::memcpy(is_upload ? device : host, is_upload ? host : device, pieces[at].size);
        }
        if (is_upload) {
            ggml_backend_tensor_set(first.tensor, span.data(), first.offset, span.size());
        }
    }

    std::vector<Piece> pieces;
    std::vector<uint8_t> span;
};
