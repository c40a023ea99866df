// The rate at which a device moves its own memory.

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpp.h"
#include "shim.h"

#include <algorithm>
#include <vector>

namespace {

constexpr int64_t COLUMNS = 4096;
// The first run also loads the kernel, and a card takes a few more to raise its clock.
constexpr int RUNS = 12;

// Bytes a second in the fastest run, or zero if the device cannot compute it.
double best_rate(ggml_backend_t backend, ggml_context *context, ggml_tensor *result, size_t bytes) {
    ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, result);
    double best = 0;
    for (int run = 0; run < RUNS && ggml_backend_supports_op(backend, result); run++) {
        const int64_t started = ggml_time_us();
        if (ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS) {
            best = std::max(best, bytes * 1e6 / std::max<int64_t>(1, ggml_time_us() - started));
        }
    }
    return best;
}

// Constant data would flatter a card that compresses its memory, and untouched pages a CPU.
void fill(ggml_tensor *tensor) {
    std::vector<float> values(std::min<int64_t>(ggml_nelements(tensor), 1 << 20));
    for (size_t at = 0; at < values.size(); at++) {
        values[at] = static_cast<float>(at * 2654435761u % 1009);
    }
    const size_t total = ggml_nbytes(tensor), step = values.size() * sizeof(float);
    for (size_t offset = 0; offset < total; offset += step) {
        ggml_backend_tensor_set(tensor, values.data(), offset, std::min(step, total - offset));
    }
}

} // namespace

// The better of a copy, which suits a GPU, and a product with a vector, which only reads and suits
// a CPU. It takes twice `bytes` of the device's memory. Zero means a failure.
extern "C" double lw_bandwidth(ggml_backend_dev_t device, size_t bytes, int32_t threads) noexcept {
    const ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    const ggml_context_ptr context(
        ggml_init({8 * ggml_tensor_overhead() + 2 * ggml_graph_overhead(), nullptr, true}));
    if (!backend) {
        return 0;
    }
    if (void *set_threads = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device),
                                                              "ggml_backend_set_n_threads")) {
        reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(backend.get(), threads);
    }
    const int64_t rows = std::max<int64_t>(1, bytes / sizeof(float) / COLUMNS);
    ggml_tensor *matrix = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, COLUMNS, rows);
    ggml_tensor *vector = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, COLUMNS);
    ggml_tensor *product = ggml_mul_mat(context.get(), matrix, vector);
    ggml_tensor *copy = ggml_dup(context.get(), matrix);
    const ggml_backend_buffer_ptr buffer(
        ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));
    if (!buffer) {
        return 0;
    }
    fill(matrix);
    fill(vector);
    return std::max(best_rate(backend.get(), context.get(), product, ggml_nbytes(matrix)),
                    best_rate(backend.get(), context.get(), copy, 2 * ggml_nbytes(matrix)));
}
