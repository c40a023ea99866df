// A lasting pool of CPU threads. Without one, ggml starts and joins its threads at every step.

#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml-rpc.h"
#include "shim.h"

#include <map>

// Contexts on one thread share a pool: an idle pool spins for a while, on the cores that the next
// context needs. The function is looked up by name because the CPU back end may be a loaded module.
extern "C" ggml_threadpool *lw_threads(int32_t count) noexcept {
    thread_local std::map<int32_t, ggml_threadpool *> pools;
    ggml_threadpool *&pool = pools[count];
    if (!pool) {
        ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
        auto *make =
            reinterpret_cast<decltype(ggml_threadpool_new) *>(ggml_backend_reg_get_proc_address(
                ggml_backend_dev_backend_reg(cpu), "ggml_threadpool_new"));
        ggml_threadpool_params params = ggml_threadpool_params_default(count);
        pool = make(&params);
    }
    return pool;
}
