#pragma once

// Every stream of a card, whichever part of llama.cpp starts it, runs through this file. It times
// them, and has `experts.h` and `scratch.h` look at each graph before the card does.

#include "ggml-backend-impl.h"

#include <functional>

// Counts time in which the CPU has computed for this thread. It is then not a card's too.
void count_cpu_time(int64_t microseconds);
// For the last graph that this thread has launched.
void wait_for_card();
// A node does not say when it works, so all of a step that uses one counts as its time.
bool is_node(ggml_backend_dev_t device);
void count_node_time(int64_t microseconds);

// While this is set, a stream asks it before each download of this thread, and skips those for
// which it returns true.
extern thread_local std::function<bool(ggml_backend_t, const ggml_tensor *, void *host)>
    takes_download;

// While this is set, it is called when this thread has built a graph that a card has a part in.
extern thread_local std::function<void()> on_new_graph;

// Frees the stream's scratch memory, and the graphs that it has captured.
void empty_pool(ggml_backend_t stream);
// What the stream's scratch pool is known to hold.
size_t pooled_bytes(ggml_backend_t stream);
