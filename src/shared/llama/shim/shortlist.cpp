#include "shortlist.h"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

#include <algorithm>
#include <numeric>

namespace {

constexpr int64_t LENGTH = LW_SHORTLIST_LENGTH;
constexpr size_t MOST_NODES = 32;
// CUDA sorts a row of up to 1,024 within one block, and these leave it no more than about that.
constexpr int64_t GROUPS[] = {256, 16};
constexpr size_t ROW_BYTES = LENGTH * sizeof(int32_t);

ggml_gallocr_ptr allocator_for(ggml_backend_t stream) {
    return ggml_gallocr_ptr(ggml_gallocr_new(ggml_backend_get_default_buffer_type(stream)));
}

} // namespace

std::unique_ptr<Shortlist> Shortlist::on(ggml_backend_t stream, int64_t vocabulary) {
    if (vocabulary <= LENGTH) {
        return nullptr;
    }
    std::unique_ptr<Shortlist> shortlist(new Shortlist(stream, vocabulary));
    shortlist->build(1, nullptr);
    const ggml_cgraph *graph = shortlist->graph;
    const auto computes = [&](ggml_tensor *node) { return ggml_backend_supports_op(stream, node); };
    const bool is_of_use = std::all_of(graph->nodes, graph->nodes + graph->n_nodes, computes);
    return is_of_use ? std::move(shortlist) : nullptr;
}

size_t Shortlist::bytes_for(int64_t rows) {
    build(rows, nullptr);
    size_t bytes = 0;
    ggml_gallocr_reserve_n_size(allocator_for(stream).get(), graph, nullptr, nullptr, &bytes);
    return bytes;
}

bool Shortlist::reserve(int64_t rows) {
    if (rows == reserved_rows) {
        return true;
    }
    reserved_rows = 0;
    build(rows, nullptr);
    buffer = allocator_for(stream);
    const size_t bytes = (rounds.size() + 1) * rows * ROW_BYTES;
    if (!results || results->size < bytes) {
        ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(stream->device);
        // With room for the slots that may be added.
        results.reset(ggml_backend_buft_alloc_buffer(pinned, 8 * bytes));
    }
    reserved_rows = results && ggml_gallocr_reserve(buffer.get(), graph) ? rows : 0;
    return reserved_rows > 0;
}

bool Shortlist::launch(const ggml_tensor *logits) {
    const int64_t rows = logits->ne[1];
    if (rows > reserved_rows || logits->ne[0] != vocabulary) {
        return false;
    }
    if (input->data != logits->data || input->buffer != logits->buffer || input->ne[1] != rows) {
        build(rows, logits);
        if (!ggml_gallocr_alloc_graph(buffer.get(), graph)) {
            reserved_rows = 0;
            return false;
        }
    }
    if (ggml_backend_graph_compute_async(stream, graph) != GGML_STATUS_SUCCESS) {
        return false;
    }
    for (size_t round = 0; round <= rounds.size(); round++) {
        const ggml_tensor *tensor = round < rounds.size() ? rounds[round].kept : best;
        ggml_backend_tensor_get_async(stream, tensor, result(round, 0), 0, rows * ROW_BYTES);
    }
    return true;
}

void Shortlist::read(int64_t row, lw_candidate *candidates) const {
    const float *logits = reinterpret_cast<float *>(result(rounds.size(), row));
    for (int32_t at = 0; at < LENGTH; at++) {
        candidates[at] = {at, logits[at]};
    }
    // Each round's results say where its groups lay in those of the round before.
    for (size_t round = rounds.size(); round-- > 0;) {
        const uint32_t *kept = reinterpret_cast<uint32_t *>(result(round, row));
        const int shift = __builtin_ctz(rounds[round].group);
        // A card that has faulted may give any number.
        const uint32_t last = (round == 0 ? vocabulary : rounds[round - 1].group * LENGTH) - 1;
        for (lw_candidate *candidate = candidates; candidate != candidates + LENGTH; candidate++) {
            const uint32_t within = candidate->token & (rounds[round].group - 1);
            candidate->token = std::min(kept[candidate->token >> shift] << shift | within, last);
        }
    }
}

// Without logits, the graph is only for sizing.
void Shortlist::build(int64_t rows, const ggml_tensor *logits) {
    nodes.resize(MOST_NODES * ggml_tensor_overhead() +
                 ggml_graph_overhead_custom(MOST_NODES, false));
    builder.reset(ggml_init({nodes.size(), nodes.data(), true}));
    ggml_context *context = builder.get();
    graph = ggml_new_graph_custom(context, MOST_NODES, false);
    graph->uid = ggml_graph_next_uid();
    input = ggml_new_tensor_2d(context, GGML_TYPE_F32, vocabulary, rows);
    // The allocator leaves out a tensor that has an address.
    input->data = logits ? logits->data : static_cast<void *>(this);
    input->buffer = logits ? logits->buffer : nullptr;

    best = input;
    rounds.clear();
    const auto narrow = [&](int64_t group) {
        ggml_tensor *highest =
            group == 1 ? best
                       : ggml_pool_2d(context, best, GGML_OP_POOL_MAX, group, 1, group, 1, 0, 0);
        ggml_tensor *kept = ggml_top_k(context, highest, LENGTH);
        ggml_set_output(kept);
        ggml_tensor *groups = ggml_reshape_3d(context, best, group, best->ne[0] / group, rows);
        best = ggml_get_rows(context, groups, kept);
        best = group == 1 ? best : ggml_reshape_2d(context, best, group * LENGTH, rows);
        rounds.push_back({group, kept});
    };
    for (int64_t widest : GROUPS) {
        const int64_t group = std::gcd(best->ne[0], widest);
        if (group > 1 && best->ne[0] / group > LENGTH) {
            narrow(group);
        }
    }
    narrow(1);
    ggml_set_output(best);
    ggml_build_forward_expand(graph, best);
}

char *Shortlist::result(size_t round, int64_t row) const {
    char *start = static_cast<char *>(ggml_backend_buffer_get_base(results.get()));
    return start + (round * reserved_rows + row) * ROW_BYTES;
}
