#pragma once

// Lets recurrent state take back any part of a draft, without a copy of it for each place.
//
// A step with a draft leaves the state as it was. What its recurrences read for each token lies on
// the tape instead of in the compute buffer, and so outlasts the step. Once the draft has been
// judged, the recurrences alone are run again over the tokens that stay. That reads no weights.
//
// llama.cpp's graph is changed only in place, after it has been split among the devices.

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "parts.h"

#include <map>

class Tape {
public:
    explicit Tape(llama_context *context) : context(context) {}

    // What it has of each kind of memory, or in a plan would have.
    std::map<ggml_backend_buffer_type_t, size_t> held() const;
    // For the context as it is now. If that is refused, it has no room for any step.
    void reserve();
    // No graph that has been recorded may run again.
    void release() { reels.clear(); }

    // How many tokens each of these sequences may have in a recorded step. Zero if there can be
    // none.
    int32_t room_for(const llama_seq_id *sequences, size_t count) const;
    // Has the next step recorded, which must have as many tokens of each of its sequences.
    void expect_drafts() { expects_drafts = true; }
    // For before every step, and after it.
    void begin(const llama_seq_id *of_tokens, size_t count);
    void end();
    // Brings the sequence's state up to the first `tokens` that it had in the recorded step.
    bool replay(llama_seq_id sequence, int32_t tokens);

private:
    // A write to recurrent state that the graph no longer makes.
    struct Track {
        ggml_backend_t stream;
        // A concatenation that a convolution slides over, or a recurrence.
        ggml_tensor source;
        // Those of a recurrence, as they lie on the tape.
        ggml_tensor inputs[GGML_MAX_SRC];
        // Where the first sequence's new state would go, how large that is, and where the next's
        // is.
        ggml_tensor state;
        int64_t values;
        size_t stride;
    };

    // The part of the tape on one device. It begins with a zero, and room for a recurrence's
    // result.
    struct Reel {
        ggml_backend_buffer_ptr buffer;
        size_t size = 0;
        size_t used = 0;
    };

    // What the latest recording graph has shown a token and a sequence to take of a reel.
    struct Need {
        size_t per_token = 0;
        size_t per_sequence = 0;
    };

    std::map<ggml_backend_buffer_type_t, size_t> sizes() const;
    size_t layer_bytes(size_t layer) const;
    size_t head_bytes() const;
    static void on_split(ggml_backend_t stream, ggml_cgraph *graph,
                         ggml_backend_graph_optimize_params *params);
    bool record(ggml_backend_t stream, ggml_tensor *write);
    bool hold(ggml_backend_buffer_type_t memory, ggml_tensor *tensor, ggml_tensor &held);
    ggml_tensor *new_state(ggml_context *builder, const Track &track, int64_t place,
                           int64_t tokens) const;

    llama_context *const context;
    std::map<ggml_backend_buffer_type_t, Reel> reels;
    std::map<ggml_backend_buffer_type_t, Need> needs;
    std::vector<Track> tracks;
    std::map<ggml_backend_t, decltype(ggml_backend_i::graph_optimize)> own_optimisers;
    bool expects_drafts = false;
    // The graph that llama.cpp has kept is a recording one, and whether this step has built it.
    bool is_recording = false;
    bool is_building = false;
    // The model has written its state in a way that cannot be replayed.
    bool has_failed = false;
    // Of the latest recorded step.
    int32_t first_cell = 0;
    int64_t step_sequences = 0;
    int64_t step_tokens = 0;
    // A graph's nodes keep their addresses, since ggml-cuda knows a graph by its first.
    std::vector<uint8_t> nodes;
};
