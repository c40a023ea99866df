// What a plan is made with: contexts that allocate nothing, and cards that are not here. llama.cpp
// places a model on such a card and sizes its buffers as on a real one, so a plan needs no formula.

#include "ggml-backend-impl.h"
#include "llama-model.h"
#include "shim.h"

#include <algorithm>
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

// The rest is as with CUDA. It takes the large batches of layers whose weights stay in RAM.
bool wants(ggml_backend_dev_t, const ggml_tensor *op) {
    const int64_t batch = op->op == GGML_OP_MUL_MAT_ID ? op->ne[2] : op->ne[1];
    return op->op != GGML_OP_GET_ROWS && batch >= 32;
}

// Its flash attention takes only some sizes of keys and values.
bool computes(ggml_backend_dev_t, const ggml_tensor *op) {
    constexpr std::pair<int64_t, int64_t> HEADS[] = {
        {40, 40},   {64, 64},   {72, 72},   {80, 80},   {96, 96},   {112, 112},
        {128, 128}, {192, 128}, {256, 256}, {320, 256}, {512, 512}, {576, 512}};
    return op->op != GGML_OP_FLASH_ATTN_EXT ||
           std::count(std::begin(HEADS), std::end(HEADS),
                      std::pair{op->src[1]->ne[0], op->src[2]->ne[0]}) > 0;
}

// For a batch, that reads quantised KV from a copy in half precision, which lies after its result.
size_t bytes_for(ggml_backend_buffer_type_t, const ggml_tensor *tensor) {
    size_t bytes = ggml_nbytes(tensor);
    if (tensor->op == GGML_OP_FLASH_ATTN_EXT && tensor->src[0]->ne[1] > 1) {
        for (const ggml_tensor *kv : {tensor->src[1], tensor->src[2]}) {
            bytes += kv->type == GGML_TYPE_F16 ? 0 : GGML_PAD(2 * ggml_nelements(kv), 128);
        }
    }
    return bytes;
}

// With pinned memory to be had, llama.cpp leaves weights in RAM in the form that a card can take.
ggml_backend_buffer_type_t pinned_memory(ggml_backend_dev_t device) {
    static ggml_backend_buffer_type type = [&] {
        ggml_backend_buffer_type made{ggml_backend_cpu_buffer_type()->iface, device, nullptr};
        made.iface.get_name = [](ggml_backend_buffer_type_t) { return "imagined_Host"; };
        made.iface.alloc_buffer = allocate;
        return made;
    }();
    return &type;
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
        if (ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(device.dev)) {
            real[pinned];
        }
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
    type.get_alloc_size = bytes_for;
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
    device.get_host_buffer_type = pinned_memory;
    device.supports_op = computes;
    device.supports_buft = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t other) {
        return other == &card(self).buffer_type;
    };
    device.offload_op = wants;
    ggml_backend_device_register(&made->device);
}
