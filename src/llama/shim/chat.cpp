// llama.cpp's Jinja chat layer, as JSON in and JSON out. No exception leaves this file.

#include "chat.h"
#include "chat-auto-parser.h"
#include "log.h"
#include "reply.h"

#include <ctime>
#include <map>
#include <regex>

// chat.cpp keeps this definition to itself.
struct common_chat_templates {
    bool add_bos;
    bool add_eos;
    bool has_explicit_template;
    std::unique_ptr<common_chat_template> template_default;
    std::unique_ptr<common_chat_template> template_tool_use;
};

struct lw_template {
    common_chat_templates_ptr parsed;
    // Variables that stand for the time, with their strftime formats.
    std::map<std::string, std::string> times;
    // Without tools and with them: whether llama.cpp has code of its own for this family.
    bool is_specialised[2] = {};
};

struct lw_parser : common_chat_parser_params {};

namespace {

// How many more times a template may run on this thread. Negative is no limit.
thread_local int runs_left = -1;

// llama.cpp runs a template three times for one prompt, the last two only to find the assistant's
// opening. Wrapped in this, the template writes nothing once its runs are used up.
struct Rationed : jinja::statement {
    jinja::program whole;

    explicit Rationed(jinja::program &&whole) : jinja::statement(), whole(std::move(whole.body)) {}

    jinja::value execute_impl(jinja::context &context) const override {
        if (runs_left == 0) {
            return jinja::mk_val<jinja::value_array>();
        }
        runs_left -= runs_left > 0;
        return jinja::runtime(context).execute(whole);
    }
};

void ration(common_chat_template &jinja) {
    auto rationed = std::make_unique<Rationed>(std::move(jinja.prog));
    jinja.prog.body.clear();
    jinja.prog.body.push_back(std::move(rationed));
}

bool is_specialised(const common_chat_template &jinja) {
    autoparser::generation_params nothing;
    nothing.messages = common_json::array();
    try {
        return common_chat_try_specialized_template(jinja, jinja.source(), nothing).has_value();
    } catch (const std::exception &) {
        // Only a family's own code runs the template, which may refuse an empty chat.
        return true;
    }
}

// The chat layer reads the clock itself. Turning each reading into a variable lets a conversation
// keep the date that it began with.
std::string name_times(std::string source, std::map<std::string, std::string> &times) {
    static const std::regex reading(R"(strftime_now\(\s*['"]([^'"]*)['"]\s*\))");
    std::string named;
    for (std::smatch found; std::regex_search(source, found, reading);
         source = found.suffix().str()) {
        const std::string name = "longwick_time_" + std::to_string(times.size());
        times[name] = found[1];
        named += found.prefix().str() + "(" + name + " | default(" + found.str() + "))";
    }
    return named + source;
}

std::string json_time(std::time_t time, const std::string &format) {
    std::tm parts{};
    char text[256] = {};
    std::strftime(text, sizeof text, format.c_str(), localtime_r(&time, &parts));
    common_json quoted = common_json::object();
    quoted["time"] = std::string(text);
    return quoted.at("time").dump();
}

common_chat_templates_inputs read_inputs(const lw_template &self, const common_json &request) {
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(request.at("tools"));
    inputs.tool_choice =
        common_chat_tool_choice_parse_oaicompat(request.at("calls").get<std::string>());
    inputs.parallel_tool_calls = request.at("parallel_calls").get<bool>();
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    const std::string ending = request.at("ending").get<std::string>();
    inputs.add_generation_prompt = ending == "opening";
    if (ending == "continued") {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
    }
    for (const auto &[name, format] : self.times) {
        inputs.chat_template_kwargs[name] = json_time(request.at("time").get<int64_t>(), format);
    }
    for (const auto &[name, value] : request.at("variables").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
        if (name == "enable_thinking" && value.is_boolean()) {
            inputs.enable_thinking = value.get<bool>();
        }
    }
    return inputs;
}

common_json describe(const common_chat_params &rendered) {
    std::vector<std::string> words, patterns;
    for (const auto &trigger : rendered.grammar_triggers) {
        const bool is_whole = trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL;
        if (is_whole || trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN) {
            patterns.push_back(is_whole ? "^" + trigger.value + "$" : trigger.value);
        } else {
            words.push_back(trigger.value);
        }
    }
    common_json result = common_json::object();
    result["opening"] = rendered.generation_prompt;
    result["stops"] = rendered.additional_stops;
    result["grammar"] = rendered.grammar;
    result["trigger_words"] = words;
    result["trigger_patterns"] = patterns;
    result["thinks"] = rendered.supports_thinking;
    result["thinking_start"] = rendered.thinking_start_tag;
    result["thinking_ends"] = rendered.thinking_end_tags;
    result["format"] = static_cast<int>(rendered.format);
    result["parser"] = rendered.parser;
    return result;
}

} // namespace

extern "C" {

// An empty `source` means the model's own template. Replies with what the template can do.
lw_template *lw_template_new(const llama_model *model, const char *source, lw_reply reply,
                             void *target) noexcept {
    // Its warnings quote users' text, and what matters of them comes back as an error.
    common_log_set_verbosity_thold(-1);
    runs_left = -1;
    auto made = std::make_unique<lw_template>();
    const bool is_made = answer(reply, target, [&] {
        made->parsed = common_chat_templates_init(model, source);
        const std::string original = common_chat_templates_source(made->parsed.get());
        if (const std::string named = name_times(original, made->times); named != original) {
            made->parsed = common_chat_templates_init(model, named);
        }
        for (const auto &[name, format] :
             {std::pair{"date_string", "%d %b %Y"}, {"datetime", "%b %d %Y"}}) {
            if (original.find(name) != std::string::npos) {
                made->times[name] = format;
            }
        }
        auto *plain = made->parsed->template_default.get();
        auto *for_tools = made->parsed->template_tool_use.get();
        made->is_specialised[false] = is_specialised(*plain);
        made->is_specialised[true] = is_specialised(for_tools ? *for_tools : *plain);
        ration(*plain);
        if (for_tools) {
            ration(*for_tools);
        }
        auto abilities = common_chat_templates_get_caps(made->parsed.get());
        common_json result = common_json::object();
        result["source"] = original;
        result["reads_effort"] = abilities["supports_reasoning_effort"];
        result["is_dated"] = !made->times.empty();
        return result.dump();
    });
    return is_made ? made.release() : nullptr;
}

void lw_template_free(lw_template *self) noexcept { delete self; }

// Replies with the prompt alone, for which the template runs once.
bool lw_template_render(const lw_template *self, const char *request, lw_reply reply,
                        void *target) noexcept {
    return answer(reply, target, [&] {
        auto inputs = read_inputs(*self, common_json::parse(request));
        inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_NONE;
        // This skips the analysis of a template, but would skip a family's own changes to messages.
        inputs.force_pure_content = !self->is_specialised[!inputs.tools.empty()];
        runs_left = 1;
        return common_chat_templates_apply(self->parsed.get(), inputs).prompt;
    });
}

// Replies with the form that the reply to a chat takes.
bool lw_template_derive(const lw_template *self, const char *request, lw_reply reply,
                        void *target) noexcept {
    return answer(reply, target, [&] {
        const auto inputs = read_inputs(*self, common_json::parse(request));
        runs_left = -1;
        return describe(common_chat_templates_apply(self->parsed.get(), inputs)).dump();
    });
}

lw_parser *lw_parser_new(int32_t format, const char *rules, const char *opening, lw_reply reply,
                         void *target) noexcept {
    auto made = std::make_unique<lw_parser>();
    const bool is_made = answer(reply, target, [&] {
        made->format = static_cast<common_chat_format>(format);
        made->reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
        made->generation_prompt = opening;
        made->parser.load(rules);
        return "";
    });
    return is_made ? made.release() : nullptr;
}

void lw_parser_free(lw_parser *parser) noexcept { delete parser; }

// Replies with a list: the reasoning, the content, then the name, arguments and id of each call.
bool lw_parser_parse(const lw_parser *parser, const char *text, size_t size, bool is_partial,
                     lw_reply reply, void *target) noexcept {
    return answer(reply, target, [&] {
        const common_chat_msg message = common_chat_parse({text, size}, is_partial, *parser);
        std::vector<std::string> parts = {message.reasoning_content, message.content};
        for (const auto &call : message.tool_calls) {
            parts.insert(parts.end(), {call.name, call.arguments, call.id});
        }
        common_json result = common_json::object();
        result["parts"] = parts;
        return result.at("parts").dump();
    });
}
}
