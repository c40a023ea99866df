// What llama.cpp knows of GBNF: how to write it for a schema, how to parse it, and how to find the
// place in a reply from which a grammar for calls applies.

#include "json-schema-to-grammar.h"
#include "llama-grammar.h"
#include "reply.h"

#include <stdexcept>

struct lw_pattern : llama_grammar_trigger_pattern {};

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

bool lw_schema_to_grammar(const char *schema, lw_reply reply, void *target) noexcept {
    return answer(reply, target,
                  [&] { return json_schema_to_grammar(common_json::parse(schema), true); });
}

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

lw_pattern *lw_pattern_new(const char *source) noexcept {
    try {
        return new lw_pattern{{source, std::regex(source)}};
    } catch (const std::exception &) {
        return nullptr;
    }
}

void lw_pattern_free(lw_pattern *pattern) noexcept { delete pattern; }

// Where its first group, or else all of it, begins in `text`. Negative if it is not there.
ptrdiff_t lw_pattern_find(const lw_pattern *pattern, const char *text, size_t size) noexcept {
    try {
        return ptrdiff_t(pattern->find({text, size}));
    } catch (const std::exception &) {
        return -1;
    }
}
}
