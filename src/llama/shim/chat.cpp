// llama.cpp's Jinja chat layer, as JSON in and JSON out. No exception leaves this file.

#include "chat.h"

#include <exception>
#include <string>

namespace {

// Hands a string to Rust, which copies it.
using Reply = void (*)(void *target, const char *text, size_t size);

void send(Reply reply, void *target, const std::string &text) {
    reply(target, text.data(), text.size());
}

common_chat_templates_inputs read_inputs(const common_json &request) {
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(request.at("tools"));
    for (const auto &[name, value] : request.at("variables").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
        if (name == "enable_thinking" && value.is_boolean()) {
            inputs.enable_thinking = value.get<bool>();
        }
    }
    return inputs;
}

} // namespace

extern "C" {

// An empty `source` means the model's own template. Replies with the reason for a null result.
common_chat_templates *lw_template_new(const llama_model *model, const char *source, Reply reply,
                                       void *target) noexcept {
    try {
        return common_chat_templates_init(model, source).release();
    } catch (const std::exception &error) {
        send(reply, target, error.what());
        return nullptr;
    }
}

void lw_template_free(common_chat_templates *templates) noexcept {
    common_chat_templates_free(templates);
}

// Replies with the rendered chat as JSON or, returning false, with the reason for the failure.
bool lw_template_render(const common_chat_templates *templates, const char *request, Reply reply,
                        void *target) noexcept {
    try {
        const auto inputs = read_inputs(common_json::parse(request));
        const auto rendered = common_chat_templates_apply(templates, inputs);
        common_json result = common_json::object();
        result["text"] = rendered.prompt;
        result["opening"] = rendered.generation_prompt;
        result["stops"] = rendered.additional_stops;
        send(reply, target, result.dump());
        return true;
    } catch (const std::exception &error) {
        send(reply, target, error.what());
        return false;
    }
}
}
