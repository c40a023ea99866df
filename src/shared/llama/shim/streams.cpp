#include "streams.h"
#include "experts.h"
#include "ggml-impl.h"
#include "queued_inputs.h"
#include "refusals.h"
#include "scratch.h"
#include "shim.h"

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

thread_local std::function<bool(ggml_backend_t, const ggml_tensor *, void *)> takes_download;
thread_local std::function<void()> on_new_graph;

namespace {

// A wait that is over sooner has found the card idle, and it is unknown since when.
constexpr int64_t SHORTEST_WAIT_US = 15;
// ggml-cuda drops a graph that has not run for ten seconds, and then has to capture it again.
constexpr int64_t GRAPH_LIFETIME_US = 5'000'000;

struct Stream {
    struct Graph {
        uint64_t uid = 0;
        int runs = 0;
        int64_t ran_at_us = 0;
    };

    ggml_backend_i own;
    ScratchPool pool;
    QueuedInputs inputs;
    // By their first node, as ggml-cuda has them.
    std::map<const void *, Graph> graphs;

    // How often the graph has run as it is, this time included.
    int count_run(const ggml_cgraph *graph, int64_t now_us) {
        Graph &known = graphs[graph->nodes[0]];
        const bool is_same = graph->uid != 0 && graph->uid == known.uid &&
                             now_us - known.ran_at_us < GRAPH_LIFETIME_US;
        known = {graph->uid, is_same ? std::min(known.runs + 1, 3) : 1, now_us};
        return known.runs;
    }
};

// These outlast every stream.
std::mutex &lock = *new std::mutex;
auto &streams = *new std::map<ggml_backend_t, Stream>;
auto &starters = *new std::map<ggml_backend_dev_t, decltype(ggml_backend_device_i::init_backend)>;

thread_local lw_times times;
// The stream that was last given a graph, until it is waited for, and since when any has had one.
thread_local ggml_backend_t working = nullptr;
thread_local int64_t working_since_us = 0;

Stream &stream_of(ggml_backend_t backend) {
    const std::lock_guard guard(lock);
    return streams.at(backend);
}

ggml_backend_t start_unwatched(ggml_backend_dev_t device, const char *options) {
    std::unique_lock guard(lock);
    const auto start = starters.at(device);
    guard.unlock();
    return start(device, options);
}

ggml_status launch(ggml_backend_t backend, ggml_cgraph *graph) {
    Stream &stream = stream_of(backend);
    stream.inputs.upload(backend, graph);
    const int64_t began = ggml_time_us();
    const int runs = graph->n_nodes > 0 ? stream.count_run(graph, began) : 3;
    // A graph takes scratch memory when it first runs, and is captured when it runs again.
    const bool may_allocate = runs <= 2 && has_scratch_pool(backend->device);
    if (may_allocate) {
        const size_t needed = scratch_bytes(graph);
        if (stream.pool.is_wasteful(backend->device, needed)) {
            empty_pool(backend);
        }
        if (!stream.pool.make_room(backend->device, needed)) {
            GGML_LOG_ERROR("%s: failed to allocate scratch memory on %s\n", __func__,
                           ggml_backend_dev_name(backend->device));
            note_refusal();
            return GGML_STATUS_ALLOC_FAILED;
        }
    }
    const ggml_status status = stream.own.graph_compute(backend, graph);
    const int64_t ended = ggml_time_us();
    if (may_allocate) {
        take_reserve_back(backend->device);
    }
    if (!stream.own.synchronize) {
        count_cpu_time(ended - began);
    } else if (!std::exchange(working, backend)) {
        // The card starts on a new graph's first kernel at once, and on any other when it is whole.
        working_since_us = runs == 1 ? began : ended;
    }
    return status;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph *graph) {
    ExpertCache *experts = graph->n_nodes > 0 ? expert_cache_on(backend->device) : nullptr;
    return experts ? experts->run(backend, graph, launch) : launch(backend, graph);
}

void synchronize(ggml_backend_t backend) {
    const int64_t began = ggml_time_us();
    Stream &stream = stream_of(backend);
    stream.own.synchronize(backend);
    stream.inputs.note_synchronised();
    const int64_t ended = ggml_time_us();
    if (backend == working) {
        times.gpu_us += ended - began >= SHORTEST_WAIT_US ? ended - working_since_us : 0;
        working = nullptr;
    }
}

void download(ggml_backend_t backend, const ggml_tensor *tensor, void *host, size_t offset,
              size_t size) {
    if (!takes_download || !takes_download(backend, tensor, host)) {
        stream_of(backend).own.get_tensor_async(backend, tensor, host, offset, size);
    }
}

void optimise(ggml_backend_t backend, ggml_cgraph *graph,
              ggml_backend_graph_optimize_params *params) {
    if (on_new_graph) {
        on_new_graph();
    }
    if (const auto own = stream_of(backend).own.graph_optimize) {
        own(backend, graph, params);
    }
}

void stop(ggml_backend_t backend) {
    const auto free = stream_of(backend).own.free;
    working = working == backend ? nullptr : working;
    std::unique_lock guard(lock);
    streams.erase(backend);
    guard.unlock();
    free(backend);
}

ggml_backend_t start(ggml_backend_dev_t device, const char *options) {
    ggml_backend_t backend = start_unwatched(device, options);
    if (backend) {
        ggml_backend_i &calls = backend->iface;
        const std::lock_guard guard(lock);
        streams[backend].own = calls;
        calls.free = stop;
        calls.graph_compute = compute;
        calls.graph_optimize = optimise;
        calls.synchronize = calls.synchronize ? synchronize : nullptr;
        calls.get_tensor_async = calls.get_tensor_async ? download : nullptr;
    }
    return backend;
}

} // namespace

void count_cpu_time(int64_t microseconds) {
    times.cpu_us += microseconds;
    working_since_us += microseconds;
}

void wait_for_card() {
    if (working) {
        ggml_backend_synchronize(working);
    }
}

bool is_node(ggml_backend_dev_t device) {
    return std::strcmp(ggml_backend_reg_name(device->reg), "RPC") == 0;
}

void count_node_time(int64_t microseconds) { times.gpu_us += microseconds; }

// A pool is freed only with its stream, so a new stream takes the place of this one.
void empty_pool(ggml_backend_t backend) {
    Stream &stream = stream_of(backend);
    if (stream.graphs.empty()) {
        return;
    }
    if (ggml_backend_t other = start_unwatched(backend->device, nullptr)) {
        ggml_backend_synchronize(backend);
        std::swap(backend->context, other->context);
        ggml_backend_free(other);
        stream.pool = {};
        stream.graphs.clear();
    }
}

size_t pooled_bytes(ggml_backend_t backend) {
    const std::lock_guard guard(lock);
    const auto stream = streams.find(backend);
    return stream == streams.end() ? 0 : stream->second.pool.enough_for;
}

extern "C" {

// For the devices that have been registered since it was last called.
void lw_watch_streams() noexcept {
    const std::lock_guard guard(lock);
    for (size_t at = 0; at < ggml_backend_dev_count(); at++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(at);
        if (ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU && !is_node(device) &&
            starters.emplace(device, device->iface.init_backend).second) {
            device->iface.init_backend = start;
        }
    }
}

// Since this thread began.
lw_times lw_device_times() noexcept {
    return {times.gpu_us, times.cpu_us, working ? ggml_time_us() - working_since_us : 0};
}
}
