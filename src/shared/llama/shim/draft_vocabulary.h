#pragma once

// A copy of some rows of a head's output matrix. That matrix is most of what a head reads, and a
// draft seldom needs more than a small part of it. speculate/vocabulary.rs decides which.

#include "parts.h"
#include "shortlist.h"

#include <functional>

class DraftVocabulary {
public:
    // Null unless the head's logits are a plain product on the stream's card. It starts with the
    // first rows.
    static std::unique_ptr<DraftVocabulary> of(llama_context *head, ggml_backend_t stream);

    int64_t size() const { return matrix->ne[1]; }
    size_t bytes() const { return ggml_nbytes(matrix) + shortlist_bytes; }
    // For the context as it is now. If that is refused, no pass is narrow.
    void reserve();
    bool is_reserved() const { return has_shortlist; }
    // Queues the copy.
    void put(int64_t row, llama_token token);

    // For before every pass, since the two kinds cannot share a graph.
    void expect(bool is_narrow);
    // Has `launch` start a pass whose logits are those of these rows, and queues its shortlists.
    bool launch_narrow(const std::function<int32_t()> &launch);

    std::unique_ptr<Shortlist> shortlist;

private:
    DraftVocabulary(llama_context *head, const ggml_tensor *whole) : head(head), whole(whole) {}
    void copy_rows(int64_t from, int64_t to, int64_t count);
    void narrow_graph();

    llama_context *const head;
    const ggml_tensor *const whole;
    ggml_context_ptr builder;
    ggml_tensor *matrix = nullptr;
    ggml_backend_buffer_ptr buffer;
    size_t shortlist_bytes = 0;
    bool has_shortlist = false;
    bool was_narrow = false;
    // In the graph that llama.cpp has kept, if that is a narrow one.
    ggml_tensor *logits = nullptr;
};
