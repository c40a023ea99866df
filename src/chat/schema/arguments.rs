//! Lets a model write a call's arguments in any order.
//!
//! llama.cpp's grammars want the required ones first, and often the schema's order, so a model that
//! begins with another loses one. Its rules for an object are rewritten here to keep count of which
//! required arguments are still lacking.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::walk::{listed, properties};

/// Counting takes a rule for every subset. With more required arguments, llama.cpp's order stays.
const MAX_COUNTED: usize = 6;
/// A parameter that stands for any name, in formats that have markup for each argument.
const UNLISTED: &str = "longwick-unlisted";
const NAME_ENDS: &str = "<>=,()\"\n";
/// Begins the name of a parameter's twin, which is tried first and reads its value as JSON.
const TWIN: &str = "longwick-json-";

/// Whether a parser spells out this argument's name.
pub fn is_named_in(parser: &str, name: &str) -> bool {
    parser.contains(&json!({"type": "literal", "literal": name}).to_string())
}

/// Such a format takes only the names that are listed, even if the schema allows others. It also
/// leaves strings unquoted, so a value of any type must be read both ways.
pub fn allow_free(schema: &mut Value) {
    let others = &schema["additionalProperties"];
    if others != false && (schema["properties"].is_null() || !others.is_null()) {
        schema["properties"][UNLISTED] = json!({});
    }
    let typing = ["type", "enum", "const", "anyOf", "oneOf", "properties", "items"];
    let both_ways = |(name, schema): (&String, &Value)| {
        if typing.iter().any(|keyword| schema.get(keyword).is_some()) {
            return vec![(name.clone(), schema.clone())];
        }
        let json = json!({"type": ["object", "array", "number", "boolean", "null"]});
        vec![(format!("{TWIN}{name}"), json), (name.clone(), json!({"type": "string"}))]
    };
    schema["properties"] = properties(schema).flat_map(both_ways).collect();
}

/// Takes the required names out of the tools, so that llama.cpp's parser reads arguments in any
/// order. Returns the names that their rules will have.
pub fn take_required(tools: &mut [Value]) -> HashSet<String> {
    let mut rules = HashSet::new();
    for function in tools.iter_mut().map(|tool| &mut tool["function"]) {
        if listed(&function["parameters"]["required"]).len() > MAX_COUNTED {
            continue;
        }
        let required = function["parameters"]["required"].take();
        let tool = function["name"].as_str().unwrap_or_default();
        let names = listed(&required).iter().filter_map(Value::as_str);
        rules.extend(names.map(|name| rule_name(&format!("tool-{tool}-arg-{name}"))));
    }
    rules
}

/// Makes a parser's nodes read the parameters that `allow_free` added.
pub fn read_free(nodes: &mut Vec<Value>) {
    let ends = NAME_ENDS.chars().map(|end| json!({"start": end as u32, "end": end as u32}));
    let any_name = json!({"type": "chars", "pattern": "a name", "ranges": ends.collect::<Value>(),
        "negated": true, "min_count": 1, "max_count": -1});
    for at in 0..nodes.len() {
        if let Some(name) = nodes[at]["literal"].as_str().and_then(|name| name.strip_prefix(TWIN)) {
            nodes[at]["literal"] = name.to_owned().into();
        }
        if nodes[at]["literal"] == UNLISTED {
            nodes[at] = any_name.clone();
        }
        // What begins as a number may turn out to be a date, so none of it is sent until it is whole.
        let rule = nodes[at]["name"].as_str().filter(|_| nodes[at]["type"] == "rule");
        if rule.is_some_and(|name| name.contains(TWIN)) {
            nodes.push(json!({"type": "atomic", "child": nodes[at]["child"]}));
            nodes[at]["child"] = (nodes.len() - 1).into();
        }
    }
}

/// `required` comes from `take_required`.
pub fn in_any_order(grammar: &str, required: &HashSet<String>) -> String {
    let any_name = format!("[^{}]+", NAME_ENDS.escape_default());
    let grammar =
        grammar.replace(&format!("\"{TWIN}"), "\"").replace(&format!("\"{UNLISTED}\""), &any_name);
    let rewrite = |line: &str| {
        let (name, body) = line.split_once(" ::= ")?;
        json_object(name, body).or_else(|| named_arguments(name, body, required))
    };
    grammar.lines().map(|line| rewrite(line).unwrap_or_else(|| format!("{line}\n"))).collect()
}

/// llama.cpp writes `"{" space a-kv ( "," space ( b-kv b-rest | c-kv ) )? space "}"`.
fn json_object(name: &str, body: &str) -> Option<String> {
    let inside = body.strip_prefix(r#""{" space "#)?.strip_suffix(r#" space "}""#)?;
    let (required, optional) = inside.split_once('(').unwrap_or((inside, ""));
    let (required, mut optional) = (pairs_in(required), pairs_in(optional));
    optional.dedup();
    let is_worth_it = required.len() <= MAX_COUNTED && required.len() + optional.len() > 1;
    is_worth_it.then(|| {
        let members = Members { name, required, optional, separator: r#""," space"# };
        format!("{name} ::= \"{{\" space {} space \"}}\"\n{}", members.all(), members.rules())
    })
}

fn pairs_in(rule: &str) -> Vec<&str> {
    // A name that was taken gets a number.
    let is_pair =
        |word: &&str| word.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with("-kv");
    rule.split([' ', '(', ')']).filter(is_pair).collect()
}

/// Without required ones llama.cpp writes `(a | b)*`, or `(space (a | b))*`, amid the call's markup.
fn named_arguments(name: &str, body: &str, required: &HashSet<String>) -> Option<String> {
    let prefix = format!("{name}-arg-");
    let first = body.find(&prefix)?;
    let end = first + body[first..].find('*')?;
    let groups = body[first..end].matches(')').count();
    let start = body[..first].rmatch_indices('(').take(groups).last().map_or(first, |(at, _)| at);
    let all = body[first..end].split([' ', '(', ')']).filter(|word| word.starts_with(&prefix));
    let (required, optional): (Vec<_>, Vec<_>) = all.partition(|&rule| required.contains(rule));
    let separator = if body[start..first].contains("space") { "space" } else { "" };
    (!required.is_empty()).then(|| {
        let members = Members { name, required, optional, separator };
        let (before, after) = (&body[..start], &body[end + 1..]);
        format!("{name} ::= {before}{separator} {}{after}\n{}", members.all(), members.rules())
    })
}

/// The rules of an object's members. A set of the required ones is a number with a bit for each.
struct Members<'a> {
    name: &'a str,
    required: Vec<&'a str>,
    optional: Vec<&'a str>,
    separator: &'a str,
}

impl Members<'_> {
    fn all(&self) -> String {
        let every = (1 << self.required.len()) - 1;
        format!("({}){}", self.next(every), if every == 0 { "?" } else { "" })
    }

    /// One member, and what may follow it.
    fn next(&self, lacking: usize) -> String {
        let Self { name, required, optional, .. } = self;
        let bits = required.iter().enumerate().filter(|(bit, _)| lacking >> bit & 1 == 1);
        let required =
            bits.map(|(bit, rule)| format!("{rule} {name}-lacks-{}", lacking ^ 1 << bit));
        let optional =
            (!optional.is_empty()).then(|| format!("{name}-optional {name}-lacks-{lacking}"));
        required.chain(optional).collect::<Vec<_>>().join(" | ")
    }

    fn rules(&self) -> String {
        let Self { name, required, optional, separator } = self;
        let rule = |lacking| match self.next(lacking) {
            none if none.is_empty() => format!("{name}-lacks-0 ::= \"\"\n"),
            next if lacking == 0 => format!("{name}-lacks-0 ::= ({separator} ({next}))?\n"),
            next => format!("{name}-lacks-{lacking} ::= {separator} ({next})\n"),
        };
        let optional = (!optional.is_empty())
            .then(|| format!("{name}-optional ::= {}\n", optional.join(" | ")));
        (0..1 << required.len()).map(rule).chain(optional).collect()
    }
}

/// As llama.cpp makes one: a run of other characters becomes a hyphen.
pub(super) fn rule_name(text: &str) -> String {
    let is_kept = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'-';
    let runs = text.as_bytes().chunk_by(|a, b| !is_kept(a) && !is_kept(b));
    runs.map(|run| if is_kept(&run[0]) { char::from(run[0]) } else { '-' }).collect()
}
