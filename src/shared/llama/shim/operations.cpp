// Offers each flash attention and matrix product on the CPU to Rust, before ggml's own kernel gets
// it.
//
// ggml lets an "extra buffer type" claim operations. This one has no buffers, and claims by the
// operation alone.

#include "ggml-cpu.h"
#include "ggml-cpu/traits.h"
#include "shim.h"

namespace {

struct Claim : ggml::cpu::extra_buffer_type, ggml::cpu::tensor_traits {
    lw_operations hooks;

    bool supports_op(ggml_backend_dev_t, const ggml_tensor *) override { return false; }

    tensor_traits *get_tensor_traits(const ggml_tensor *op) override {
        const bool is_product = op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID;
        return is_product || op->op == GGML_OP_FLASH_ATTN_EXT ? this : nullptr;
    }

    bool work_size(int, const ggml_tensor *op, size_t &size) override {
        return hooks.plan(op, &size);
    }

    bool compute_forward(ggml_compute_params *params, ggml_tensor *op) override {
        return hooks.compute(op, params->threadpool, params->ith, params->nth, params->wdata);
    }
};

} // namespace

// Call it once, before anything is computed.
extern "C" void lw_claim_operations(lw_operations hooks, bool has_products) noexcept {
    // ggml would copy quantised weights into layouts of its own, and multiply those itself.
    if (has_products) {
        ggml_backend_cpu_get_extra_buffer_types().clear();
    }
    // The list in which llama.cpp looks for homes for weights is copied at its first use: now.
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
        cpu, "ggml_backend_dev_get_extra_bufts"))(ggml_backend_reg_dev_get(cpu, 0));

    auto *claim = new Claim();
    claim->hooks = hooks;
    ggml_backend_cpu_get_extra_buffer_types().push_back(new ggml_backend_buffer_type{
        {}, nullptr, static_cast<ggml::cpu::extra_buffer_type *>(claim)});
}
