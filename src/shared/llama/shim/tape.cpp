#include "tape.h"
#include "cells.h"
#include "companion.h"
#include "ggml-impl.h"
#include "shim.h"

#include <algorithm>
#include <utility>

namespace {

// A layer's part of the tape is as large as its state, which holds the longest draft in real
// models. A small state gets room for so many values of each channel, up to these bytes.
constexpr size_t LEAST_FOR_A_CHANNEL = 384;
constexpr size_t LEAST_BYTES = 512 << 10;
// Beyond so many, sequences share the rows of logits that a step has for drafts anyway.
constexpr uint32_t MOST_SEQUENCES = 3;
constexpr size_t ZERO_BYTES = 256;
// From this width on, ggml has a card compute parts of the layers that are in RAM.
constexpr int32_t OFFLOADED_WIDTH = 32;
constexpr size_t TENSORS_OF_A_TRACK = 16;

thread_local Tape *recording = nullptr;

ggml_tensor *root_of(ggml_tensor *tensor) { return tensor->view_src ? tensor->view_src : tensor; }

char *start_of(const ggml_backend_buffer_ptr &buffer) {
    return static_cast<char *>(ggml_backend_buffer_get_base(buffer.get()));
}

// A tensor that stands alone, at these bytes of another's buffer.
ggml_tensor *alias(ggml_context *builder, const ggml_tensor &like, size_t offset = 0) {
    ggml_tensor *made = ggml_new_tensor(builder, like.type, GGML_MAX_DIMS, like.ne);
    std::copy_n(like.nb, GGML_MAX_DIMS, made->nb);
    made->buffer = like.buffer;
    made->data = static_cast<char *>(like.data) + offset;
    return made;
}

// The first tokens of one sequence. The tensor has its sequences in the axis after its tokens.
ggml_tensor *part(ggml_context *builder, const ggml_tensor &all, int axis, int64_t place,
                  int64_t tokens) {
    ggml_tensor *made = alias(builder, all, place * all.nb[axis + 1]);
    made->ne[axis] = tokens;
    for (int outer = axis + 1; outer < GGML_MAX_DIMS; outer++) {
        made->ne[outer] = 1;
        made->nb[outer] = made->nb[axis] * tokens;
    }
    return made;
}

} // namespace

size_t Tape::layer_bytes(size_t layer) const {
    const llama_memory_recurrent &state = *Parts(context).recurrent;
    const size_t least = LEAST_FOR_A_CHANNEL * context->model.hparams.n_embd * sizeof(float);
    size_t bytes = 0;
    for (const ggml_tensor *tensor : {state.r_l[layer], state.s_l[layer], state.p_l[layer]}) {
        bytes += tensor ? tensor->nb[1] : 0;
    }
    return state.r_l[layer] ? std::max(std::min(least, LEAST_BYTES), bytes) : 0;
}

// A result is a state, after an output for each token.
size_t Tape::head_bytes() const {
    size_t largest = 0;
    for (size_t layer = 0; layer < Parts(context).recurrent->r_l.size(); layer++) {
        largest = std::max(largest, layer_bytes(layer));
    }
    return ZERO_BYTES + GGML_PAD(2 * largest, ZERO_BYTES);
}

std::map<ggml_backend_buffer_type_t, size_t> Tape::held() const {
    return reels.empty() && !context->model.hparams.no_alloc ? decltype(sizes())() : sizes();
}

// State that has had to leave its layers' devices is not recorded.
std::map<ggml_backend_buffer_type_t, size_t> Tape::sizes() const {
    const llama_memory_recurrent &state = *Parts(context).recurrent;
    const size_t head = head_bytes();
    std::map<ggml_backend_buffer_type_t, size_t> total;
    for (size_t layer = 0; context->cparams.offload_kqv && layer < state.r_l.size(); layer++) {
        if (const size_t bytes = layer_bytes(layer)) {
            const auto memory = ggml_backend_dev_buffer_type(context->model.dev_layer(layer));
            total.emplace(memory, head).first->second +=
                bytes * std::min(state.size, MOST_SEQUENCES);
        }
    }
    return total;
}

void Tape::reserve() {
    for (const auto &[memory, size] : sizes()) {
        ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(memory, size));
        if (!buffer) {
            return release();
        }
        ggml_backend_buffer_clear(buffer.get(), 0);
        reels[memory] = {std::move(buffer), size};
    }
}

int32_t Tape::room_for(const llama_seq_id *sequences, size_t count) const {
    const llama_memory_recurrent &state = *Parts(context).recurrent;
    // A step that has to gather its sequences' states must write them. The next one need not.
    for (size_t place = 0; place < count; place++) {
        const int32_t cell = state.cells[sequences[place]].tail;
        if (cell < 0 || cell != state.cells[sequences[0]].tail + static_cast<int32_t>(place) ||
            state.cells[cell].src != cell || state.cells[cell].seq_id.size() != 1) {
            return 0;
        }
    }
    size_t tokens = has_failed || reels.empty() ? 0 : context->cparams.n_ubatch / count;
    for (const auto &[memory, reel] : reels) {
        const bool is_beside_a_card =
            ggml_backend_buft_is_host(memory) && !context->model.devices.empty();
        tokens = std::min(tokens, is_beside_a_card ? (OFFLOADED_WIDTH - 1) / count : tokens);
        if (const auto need = needs.find(memory); need != needs.end()) {
            const size_t room = (reel.size - head_bytes()) / count;
            tokens = std::min(tokens, (room - std::min(room, need->second.per_sequence)) /
                                          need->second.per_token);
        }
    }
    return tokens;
}

void Tape::begin(const llama_seq_id *of_tokens, size_t count) {
    const bool was_recording = std::exchange(is_recording, std::exchange(expects_drafts, false));
    if (was_recording != is_recording) {
        lw_forget_graphs(context);
    }
    if (!is_recording) {
        return;
    }
    recording = this;
    first_cell = Parts(context).recurrent->cells[of_tokens[0]].tail;
    step_sequences = set_of(of_tokens, count).count();
    step_tokens = count / step_sequences;
    for (ggml_backend_t stream : context->backend_ptrs) {
        own_optimisers[stream] = std::exchange(stream->iface.graph_optimize, on_split);
    }
}

void Tape::end() {
    for (const auto &[stream, own] : std::exchange(own_optimisers, {})) {
        stream->iface.graph_optimize = own;
    }
    if (!std::exchange(is_building, false)) {
        return;
    }
    for (const ggml_tensor *state : Parts(context).recurrent_tensors()) {
        const auto writes = [&](const Track &track) { return track.state.view_src == state; };
        has_failed |= !ggml_is_empty(state) && std::none_of(tracks.begin(), tracks.end(), writes);
    }
}

void Tape::on_split(ggml_backend_t stream, ggml_cgraph *graph,
                    ggml_backend_graph_optimize_params *params) {
    Tape &tape = *recording;
    if (!std::exchange(tape.is_building, true)) {
        tape.tracks.clear();
        tape.needs.clear();
        for (auto &[memory, reel] : tape.reels) {
            reel.used = tape.head_bytes();
        }
    }
    const std::vector<ggml_tensor *> states = Parts(tape.context).recurrent_tensors();
    for (int at = 0; at < graph->n_nodes; at++) {
        ggml_tensor *node = graph->nodes[at];
        if (node->op == GGML_OP_CPY && !ggml_is_empty(node) &&
            std::count(states.begin(), states.end(), node->view_src)) {
            tape.has_failed |= !tape.record(stream, node);
        }
    }
    if (const auto own = tape.own_optimisers.at(stream)) {
        own(stream, graph, params);
    }
}

bool Tape::record(ggml_backend_t stream, ggml_tensor *write) {
    // Some graphs gather a convolution's last inputs before they write them.
    ggml_tensor *written = write->src[0];
    ggml_tensor *source = root_of(written->op == GGML_OP_CONT ? written->src[0] : written);
    const ggml_tensor *state = write->view_src;
    const ggml_backend_buffer_type_t memory = state->buffer->buft;
    Track track{stream, *source, {}, *write, ggml_nelements(write) / step_sequences, state->nb[1]};
    track.state.buffer = state->buffer;
    track.state.data = static_cast<char *>(state->data) + write->view_offs;
    const auto hold_inputs = [&](std::initializer_list<int> inputs) {
        return std::all_of(inputs.begin(), inputs.end(), [&](int input) {
            return hold(memory, source->src[input], track.inputs[input]);
        });
    };
    bool is_held = false;
    if (source->op == GGML_OP_CONCAT) {
        is_held = source->ne[2] == step_sequences &&
                  (source->ne[0] - step_tokens) * source->ne[1] == track.values &&
                  hold(memory, source, track.source);
    } else if (source->op == GGML_OP_GATED_DELTA_NET) {
        is_held = hold_inputs({1, 2, 3, 4});
    } else if (source->op == GGML_OP_SSM_SCAN) {
        track.inputs[3] = *source->src[3];
        is_held = track.inputs[3].data && hold_inputs({1, 2, 4});
    }
    if (is_held) {
        write->op = GGML_OP_NONE;
        tracks.push_back(track);
    }
    return is_held;
}

// Gives the tensor its place on the tape. ggml's allocator leaves out one that has an address.
bool Tape::hold(ggml_backend_buffer_type_t memory, ggml_tensor *tensor, ggml_tensor &held) {
    ggml_tensor *root = root_of(tensor);
    const ggml_backend_t maker = ggml_backend_sched_get_tensor_backend(context->sched.get(), root);
    if (!reels.count(memory) || (maker && !ggml_backend_supports_buft(maker, memory))) {
        return false;
    }
    Reel &reel = reels.at(memory);
    if (!root->data) {
        const size_t alignment = ggml_backend_buft_get_alignment(memory);
        const size_t bytes = GGML_PAD(ggml_backend_buft_get_alloc_size(memory, root), alignment);
        if (reel.used + bytes > reel.size) {
            return false;
        }
        ggml_backend_tensor_alloc(reel.buffer.get(), root, start_of(reel.buffer) + reel.used);
        // No kernel may then be fused past it.
        ggml_set_output(root);
        reel.used += bytes;
        const int64_t places = root->op == GGML_OP_CONCAT ? root->ne[0] : step_tokens;
        const size_t each = ggml_nbytes(root) / (places * step_sequences);
        needs[memory].per_token += each;
        needs[memory].per_sequence += each * (places - step_tokens) + alignment;
    }
    held = *tensor;
    held.buffer = root->buffer;
    held.data = static_cast<char *>(root->data) + (tensor == root ? 0 : tensor->view_offs);
    return root->buffer == reel.buffer.get();
}

// Null if there is no room to compute it. A recurrence's outputs are not wanted, so its keys stand
// in for its queries.
ggml_tensor *Tape::new_state(ggml_context *builder, const Track &track, int64_t place,
                             int64_t tokens) const {
    if (track.source.op == GGML_OP_CONCAT) {
        ggml_tensor *window =
            alias(builder, track.source, place * track.source.nb[2] + tokens * track.source.nb[0]);
        window->ne[0] -= step_tokens;
        window->ne[2] = 1;
        return window;
    }
    const auto input = [&](int at, int axis) {
        return part(builder, track.inputs[at], axis, place, tokens);
    };
    const ggml_backend_buffer_ptr &reel = reels.at(track.state.buffer->buft).buffer;
    const auto old_state = [&](int64_t first, int64_t second) {
        ggml_tensor *state = ggml_new_tensor_3d(builder, GGML_TYPE_F32, first, second,
                                                track.values / (first * second));
        state->buffer = track.state.buffer;
        state->data = static_cast<char *>(track.state.data) + place * track.stride;
        return state;
    };
    ggml_tensor *result = nullptr;
    if (track.source.op == GGML_OP_GATED_DELTA_NET) {
        ggml_tensor *keys = input(1, 2);
        ggml_tensor *state = old_state(track.inputs[2].ne[0], track.inputs[2].ne[0]);
        result = ggml_gated_delta_net(builder, keys, keys, input(2, 2), input(3, 2), input(4, 2),
                                      state, 1);
    } else {
        ggml_tensor *keys = input(4, 2);
        ggml_tensor *state = old_state(keys->ne[0], track.inputs[1].ne[0]);
        ggml_tensor *zero = ggml_new_tensor_1d(builder, GGML_TYPE_I32, 1);
        ggml_backend_tensor_alloc(reel.get(), zero, start_of(reel));
        result = ggml_ssm_scan(builder, state, input(1, 2), input(2, 1),
                               alias(builder, track.inputs[3]), keys, keys, zero, 1);
    }
    if (ZERO_BYTES + ggml_nbytes(result) > head_bytes()) {
        return nullptr;
    }
    ggml_backend_tensor_alloc(reel.get(), result, start_of(reel) + ZERO_BYTES);
    const size_t outputs = ggml_nbytes(result) - track.values * sizeof(float);
    ggml_tensor *state = ggml_view_1d(builder, result, track.values, outputs);
    ggml_backend_view_init(state);
    return state;
}

bool Tape::replay(llama_seq_id sequence, int32_t tokens) {
    if (has_failed || !is_recording) {
        return false;
    }
    llama_memory_recurrent &memory = *Parts(context).recurrent;
    const int32_t cell = memory.cells[sequence].tail;
    const int64_t place = cell - first_cell;
    const size_t most = TENSORS_OF_A_TRACK * tracks.size();
    nodes.resize(most * ggml_tensor_overhead() +
                 context->backend_ptrs.size() * ggml_graph_overhead_custom(most, false));
    const ggml_context_ptr builder(ggml_init({nodes.size(), nodes.data(), true}));
    std::map<ggml_backend_t, ggml_cgraph *> graphs;
    for (const Track &track : tracks) {
        ggml_tensor *state = new_state(builder.get(), track, place, tokens);
        if (!state) {
            has_failed = true;
            return false;
        }
        ggml_tensor *row = ggml_new_tensor_1d(builder.get(), GGML_TYPE_F32, track.values);
        row->buffer = track.state.buffer;
        row->data = static_cast<char *>(track.state.data) + place * track.stride;
        ggml_tensor *write = ggml_cpy(builder.get(), state, row);
        ggml_backend_view_init(write);
        ggml_cgraph *&graph = graphs[track.stream];
        graph = graph ? graph : ggml_new_graph_custom(builder.get(), most, false);
        ggml_build_forward_expand(graph, write);
    }
    memory.cells[cell].pos -= step_tokens - tokens;
    return std::all_of(graphs.begin(), graphs.end(), [](const auto &entry) {
        entry.second->uid = ggml_graph_next_uid();
        return ggml_backend_graph_compute_async(entry.first, entry.second) == GGML_STATUS_SUCCESS;
    });
}

extern "C" {

// For a context with recurrent state, before its compute buffers are next reserved.
void lw_add_tape(llama_context *context) noexcept {
    Companion::of(context).tape = std::make_unique<Tape>(context);
}

int32_t lw_tape_room(const llama_context *context, const llama_seq_id *sequences,
                     size_t count) noexcept {
    const auto &tape = Companion::of(context).tape;
    return tape ? tape->room_for(sequences, count) : 0;
}

// These need a tape that had room for the step.
void lw_tape_next_step(llama_context *context) noexcept {
    Companion::of(context).tape->expect_drafts();
}

bool lw_tape_replay(llama_context *context, llama_seq_id sequence, int32_t tokens) noexcept {
    return Companion::of(context).tape->replay(sequence, tokens);
}
}
