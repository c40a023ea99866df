// A lasting pool of CPU threads. Without one, ggml starts and joins its threads at every step.
// The functions are looked up by name because the CPU back end may be a loaded module.

#include "ggml-backend.h"
#include "ggml-cpu.h"

namespace {

template <typename Function> Function *cpu_function(const char *name) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    return reinterpret_cast<Function *>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), name));
}

} // namespace

extern "C" {

ggml_threadpool *lw_threads_new(int32_t count) noexcept {
    ggml_threadpool_params params = ggml_threadpool_params_default(count);
    return cpu_function<decltype(ggml_threadpool_new)>("ggml_threadpool_new")(&params);
}

void lw_threads_free(ggml_threadpool *threads) noexcept {
    cpu_function<decltype(ggml_threadpool_free)>("ggml_threadpool_free")(threads);
}
}
