// What a plan is made with: contexts that allocate nothing, and cards that are not here. llama.cpp
// places a model on such a card and sizes its buffers as on a real one, so a plan needs no formula.

#include "ggml-backend-impl.h"
#include "llama-model.h"
#include "shim.h"

#include <map>
#include <string>
#include <utility>

namespace {

struct Card {
    std::string name;
    size_t bytes;
    ggml_backend_device device{};
    ggml_backend_buffer_type buffer_type{};
};

Card &card(ggml_backend_dev_t device) { return *static_cast<Card *>(device->context); }

ggml_backend_reg_t registry() {
    static ggml_backend_reg entry = [] {
        ggml_backend_reg made{};
        made.api_version = GGML_BACKEND_API_VERSION;
        made.iface.get_name = [](ggml_backend_reg_t) { return "imagined"; };
        return made;
    }();
    return &entry;
}

// The buffer has an address that nothing follows.
ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_i buffer{};
    buffer.get_base = [](ggml_backend_buffer_t) { return reinterpret_cast<void *>(0x1000); };
    buffer.clear = [](ggml_backend_buffer_t, uint8_t) {};
    buffer.memset_tensor = [](ggml_backend_buffer_t, ggml_tensor *, uint8_t, size_t, size_t) {};
    return ggml_backend_buffer_init(type, buffer, nullptr, size);
}

ggml_backend_t start(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {'l', 'o', 'n', 'g', 'w', 'i', 'c', 'k'};
    auto *backend = new ggml_backend{&guid, {}, device, nullptr};
    backend->iface.get_name = [](ggml_backend_t self) { return card(self->device).name.c_str(); };
    backend->iface.free = [](ggml_backend_t self) { delete self; };
    return backend;
}

void describe(ggml_backend_dev_t device, ggml_backend_dev_props *props) {
    *props = {};
    props->name = ggml_backend_dev_name(device);
    props->description = ggml_backend_dev_description(device);
    props->type = ggml_backend_dev_type(device);
    props->memory_free = props->memory_total = card(device).bytes;
}

// Like CUDA and Vulkan, take the large batches of layers whose weights stay in RAM.
bool wants(ggml_backend_dev_t, const ggml_tensor *op) {
    const int64_t batch = op->op == GGML_OP_MUL_MAT_ID ? op->ne[2] : op->ne[1];
    return op->op != GGML_OP_GET_ROWS && batch >= 32;
}

} // namespace

// llama.cpp allocates recurrent state even for a model that it has not read, so meanwhile no device
// really allocates. No other thread may use ggml during this.
extern "C" llama_context *lw_dry_context(llama_model *model,
                                         const llama_context_params *params) noexcept {
    std::map<ggml_backend_buffer_type_t, decltype(&allocate)> real{
        {ggml_backend_cpu_buffer_type(), nullptr}};
    for (const auto &device : model->devices) {
        real[ggml_backend_dev_buffer_type(device.dev)];
    }
    for (auto &[type, function] : real) {
        function = std::exchange(type->iface.alloc_buffer, allocate);
    }
    llama_context *context = llama_init_from_model(model, *params);
    for (const auto &[type, function] : real) {
        type->iface.alloc_buffer = function;
    }
    return context;
}

// The card is registered for the life of the process.
extern "C" void lw_imagine_gpu(const char *name, size_t bytes) noexcept {
    auto *made = new Card{name, bytes};
    made->device.reg = registry();
    made->device.context = made;
    made->buffer_type.device = &made->device;

    ggml_backend_buffer_type_i &type = made->buffer_type.iface;
    type.get_name = [](ggml_backend_buffer_type_t self) { return card(self->device).name.c_str(); };
    type.alloc_buffer = allocate;
    type.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{128}; };

    ggml_backend_device_i &device = made->device.iface;
    device.get_name = [](ggml_backend_dev_t self) { return card(self).name.c_str(); };
    device.get_description = [](ggml_backend_dev_t) { return "imagined"; };
    device.get_memory = [](ggml_backend_dev_t self, size_t *free, size_t *total) {
        *free = *total = card(self).bytes;
    };
    device.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    device.get_props = describe;
    device.init_backend = start;
    device.get_buffer_type = [](ggml_backend_dev_t self) { return &card(self).buffer_type; };
    device.supports_op = [](ggml_backend_dev_t, const ggml_tensor *) { return true; };
    device.supports_buft = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t other) {
        return other->device == self;
    };
    device.offload_op = wants;
    ggml_backend_device_register(&made->device);
}
