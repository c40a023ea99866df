// The parts of llama.cpp's grammars that report faults by throwing.

#include "json-schema-to-grammar.h"
#include "llama.h"
#include "reply.h"

extern "C" {

bool lw_schema_to_grammar(const char *schema, Reply reply, void *target) noexcept {
    return answer(reply, target,
                  [&] { return json_schema_to_grammar(common_json::parse(schema), true); });
}

llama_sampler *lw_grammar_new(const llama_vocab *vocab, const char *rules, const char **patterns,
                              size_t pattern_count, const llama_token *tokens,
                              size_t token_count) noexcept {
    try {
        return pattern_count + token_count == 0
                   ? llama_sampler_init_grammar(vocab, rules, "root")
                   : llama_sampler_init_grammar_lazy_patterns(vocab, rules, "root", patterns,
                                                              pattern_count, tokens, token_count);
    } catch (const std::exception &) {
        return nullptr;
    }
}

bool lw_grammar_accept(llama_sampler *grammar, llama_token token) noexcept {
    try {
        llama_sampler_accept(grammar, token);
        return true;
    } catch (const std::exception &) {
        return false;
    }
}
}
