// Runs a context's graphs on the CPU with as many threads as there are cores to be had.
//
// ggml's threads meet after every operation, and wait by spinning. If one has no core, each meeting
// takes a time slice. So a graph runs in stretches, and the count is chosen anew for each.

#include "common.h"
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "ggml-rpc.h"
#include "llama-context.h"
#include "refusals.h"
#include "shim.h"
#include "streams.h"

#include <map>

namespace {

// About two layers.
constexpr int STRETCH = 64;

// Contexts on one thread take turns, so they share their pools and their work buffer.
struct Runner {
    std::map<ggml_backend_t, lw_threads> contexts;
    // One for each count, since the threads that a graph leaves out of a pool spin beside it.
    std::map<int, ggml_threadpool *> pools;
    std::unique_ptr<uint8_t[]> work;
    size_t work_size = 0;
    int64_t stopped_us = 0;

    ggml_threadpool *pool(int count, const lw_threads &threads) {
        if (!pools.count(count)) {
            // The counts that come and go with the load would add up to thousands of threads.
            for (auto other = pools.begin(); other != pools.end();) {
                if (other->first == 1 || other->first == threads.wanted || count == 1) {
                    ++other;
                } else {
                    ggml_threadpool_free(other->second);
                    other = pools.erase(other);
                }
            }
            ggml_threadpool_params params = ggml_threadpool_params_default(count);
            // They sleep after a few milliseconds without work, which outlasts the gap between
            // steps.
            params.poll = 1;
            threads.choose_cpus(count, params.cpumask, GGML_MAX_N_THREADS);
            pools[count] = ggml_threadpool_new(&params);
        }
        return pools[count];
    }

    ggml_status run(ggml_cgraph *stretch, const lw_threads &threads) {
        // The plan takes one thread for mere lookups, which is all that a GPU leaves to the CPU.
        ggml_cplan plan = ggml_graph_plan(stretch, threads.wanted, nullptr);
        const bool is_shared = plan.n_threads > 1;
        if (is_shared) {
            const int count = threads.usable(threads.wanted, ggml_time_us() - stopped_us);
            plan = count == threads.wanted ? plan : ggml_graph_plan(stretch, count, nullptr);
        }
        if (plan.work_size > work_size) {
            work.reset();
            work.reset(new (std::nothrow) uint8_t[plan.work_size]);
            work_size = work ? plan.work_size : 0;
            if (!work) {
                note_refusal();
                return GGML_STATUS_ALLOC_FAILED;
            }
        }
        plan.work_data = work.get();
        plan.threadpool = pool(plan.n_threads, threads);
        plan.abort_callback = threads.count_progress;
        const ggml_status status = ggml_graph_compute(stretch, &plan);
        stopped_us = is_shared ? ggml_time_us() : stopped_us;
        return status;
    }
};

thread_local Runner runner;

ggml_status compute(ggml_backend_t backend, ggml_cgraph *graph) {
    const int64_t began = ggml_time_us();
    ggml_status status = GGML_STATUS_SUCCESS;
    for (int start = 0; start < graph->n_nodes && status == GGML_STATUS_SUCCESS; start += STRETCH) {
        ggml_cgraph stretch =
            ggml_graph_view(graph, start, std::min(start + STRETCH, graph->n_nodes));
        status = runner.run(&stretch, runner.contexts.at(backend));
    }
    count_cpu_time(ggml_time_us() - began);
    return status;
}

} // namespace

// The back end must stay on the calling thread. One that is not the CPU's may have threads too.
extern "C" void lw_give_threads(ggml_backend *backend, lw_threads threads) noexcept {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(backend->device);
    if (ggml_backend_is_cpu(backend)) {
        runner.contexts[backend] = threads;
        backend->iface.graph_compute = compute;
    } else if (void *set =
                   ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads")) {
        reinterpret_cast<ggml_backend_set_n_threads_t>(set)(backend, threads.wanted);
    }
}

extern "C" void lw_use_threads(llama_context *context, lw_threads threads) noexcept {
    lw_give_threads(context->backend_cpu, threads);
}

// On Apple silicon it counts the performance cores only.
extern "C" int32_t lw_physical_cores() noexcept { return common_cpu_get_num_physical_cores(); }
