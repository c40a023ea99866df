// llama.cpp's parser of GBNF.

#include "llama-grammar.h"
#include "reply.h"

#include <stdexcept>

namespace {

constexpr bool same(lw_symbol_kind ours, llama_gretype theirs) { return int(ours) == int(theirs); }

static_assert(same(LW_RULE_END, LLAMA_GRETYPE_END) && same(LW_ALTERNATIVE, LLAMA_GRETYPE_ALT) &&
              same(LW_RULE, LLAMA_GRETYPE_RULE_REF) && same(LW_CLASS, LLAMA_GRETYPE_CHAR) &&
              same(LW_NEGATED_CLASS, LLAMA_GRETYPE_CHAR_NOT) &&
              same(LW_RANGE_END, LLAMA_GRETYPE_CHAR_RNG_UPPER) &&
              same(LW_CLASS_MEMBER, LLAMA_GRETYPE_CHAR_ALT) &&
              same(LW_ANY_CHARACTER, LLAMA_GRETYPE_CHAR_ANY) &&
              same(LW_TOKEN, LLAMA_GRETYPE_TOKEN) &&
              same(LW_NEGATED_TOKEN, LLAMA_GRETYPE_TOKEN_NOT));

} // namespace

extern "C" {

// Reports the symbols of every rule in the order of the rules' numbers, of which the root's is 0.
bool lw_grammar_parse(const llama_model *model, const char *text, lw_symbol_report report,
                      void *symbols, lw_reply reply, void *target) noexcept {
    return answer(reply, target, [&] {
        llama_grammar_parser parser(model ? llama_model_get_vocab(model) : nullptr);
        // Rule by rule, since `parse` only prints its reason. A stand-in for the root takes the
        // first number, and the parser past any opening comments.
        const std::string rules = std::string("root ::= \"\"\n") + text;
        const char *next = parser.parse_rule(rules.c_str());
        parser.rules[0].clear();
        while (*next) {
            next = parser.parse_rule(next);
        }
        for (const auto &[name, number] : parser.symbol_ids) {
            if (number >= parser.rules.size() || parser.rules[number].empty()) {
                throw std::runtime_error("the grammar has no rule named " + name);
            }
        }
        for (const llama_grammar_rule &rule : parser.rules) {
            for (const llama_grammar_element &symbol : rule) {
                report(symbols, lw_symbol_kind(symbol.type), symbol.value);
            }
        }
        return "";
    });
}
}
