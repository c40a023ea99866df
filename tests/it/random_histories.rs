//! Any history and any tools, on every template.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::templates::*;
use crate::support::*;

/// Makes requests in which every text begins with a word of its own, and may go on to spell markup.
struct Author<'a> {
    random: ChaCha8Rng,
    markup: Vec<&'a String>,
    /// With the markup replaced by other letters, it makes the same requests.
    spells_markup: bool,
    /// What the prompt must show.
    texts: Vec<String>,
    has_system: bool,
    has_reasoning: bool,
    unanswered: Vec<Value>,
}

impl<'a> Author<'a> {
    fn new(family: &'a ChatFamily, seed: u64, spells_markup: bool) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let has_system = random.random();
        let has_reasoning = random.random_bool(0.3);
        let markup = family.markup().collect();
        Self {
            random,
            markup,
            spells_markup,
            texts: Vec::new(),
            has_system,
            has_reasoning,
            unanswered: Vec::new(),
        }
    }

    fn word(&mut self) -> String {
        self.texts.push(format!("w{}w", self.texts.len()));
        self.texts.last().unwrap().clone()
    }

    fn markup(&mut self) -> String {
        let count = self.random.random_range(0..3);
        let chosen = self.markup.sample(&mut self.random, count);
        chosen.map(|token| if self.spells_markup { token.as_str() } else { "x" }).collect()
    }

    /// Some templates escape quotes, so the markup is looked for apart from that.
    fn text(&mut self) -> String {
        let text = [self.markup(), self.word(), self.markup()].concat();
        self.texts.extend(text.split('"').map(String::from));
        text
    }

    fn content(&mut self) -> Value {
        match self.random.random_range(0..10) {
            0 => Value::Null,
            1 => {
                json!([{"type": "text", "text": self.text()}, {"type": "text", "text": self.text()}])
            }
            _ => self.text().into(),
        }
    }

    fn schema(&mut self, depth: usize) -> Value {
        let kinds = if depth == 0 { 10 } else { 14 };
        match self.random.random_range(0..kinds) {
            0 => json!(true),
            1 => json!({"type": "array"}),
            2 => json!({"enum": []}),
            3 => json!({"$ref": (["#", "#/nowhere"].choose(&mut self.random))}),
            4 => json!({"enum": [self.text(), 3], "default": 3}),
            5 => json!({"type": ["string", "null"], "description": self.text()}),
            6 => {
                json!({"type": "array", "items": {"type": "integer"}, "minItems": 5, "maxItems": 2})
            }
            7 => json!({"type": "string", "pattern": "^(?!a)\\d+[", "maxLength": 100_000}),
            8 => json!({"$ref": "#/$defs/shared"}),
            9 => json!({"type": "string", "description": self.text()}),
            10 => json!({"anyOf": [self.schema(depth - 1), {"type": "null"}]}),
            11 => json!({"type": "array", "items": self.schema(depth - 1)}),
            12 => json!({"allOf": [self.object(depth - 1), self.object(depth - 1)]}),
            _ => self.object(depth - 1),
        }
    }

    fn object(&mut self, depth: usize) -> Value {
        let count = self.random.random_range(0..4);
        let all: serde_json::Map<_, _> =
            (0..count).map(|_| (self.word(), self.schema(depth))).collect();
        json!({"type": "object", "required": all.keys().take(1).collect::<Vec<_>>(), "properties": all})
    }

    fn tool(&mut self) -> Value {
        let mut parameters = self.object(2);
        parameters["$defs"] =
            json!({"shared": {"properties": {self.word(): {"$ref": "#/$defs/shared"}}}});
        parameters["properties"]["description"] =
            json!({"$ref": "#/$defs/shared", "description": self.text()});
        json!({"type": "function", "function": {"name": self.word(), "description": self.text(), "parameters": parameters}})
    }

    fn call(&mut self) -> Value {
        let ids = [Value::Null, json!("same"), json!(format!("toolu_{}", self.texts.len()))];
        let id = ids.choose(&mut self.random).unwrap().clone();
        self.unanswered.push(id.clone());
        let arguments = match self.random.random_range(0..5) {
            0 => format!("{{\"cut\": \"{}", self.word()),
            1 => json!({self.word(): {"inner": [self.text(), 1, null]}}).to_string(),
            _ => json!({self.word(): self.text()}).to_string(),
        };
        json!({"id": id, "type": "function", "function": {"name": self.word(), "arguments": arguments}})
    }

    fn result(&mut self) -> Value {
        let at = self.random.random_range(0..self.unanswered.len().max(1));
        let id = (at < self.unanswered.len()).then(|| self.unanswered.remove(at));
        let content = match self.random.random_range(0..5) {
            0 => json!({"value": self.text()}),
            1 => json!([{"row": self.text()}, 4]),
            _ => self.content(),
        };
        json!({"role": "tool", "tool_call_id": id, "content": content})
    }

    fn reply(&mut self, calls: usize) -> Value {
        self.unanswered.clear();
        let calls: Vec<_> = (0..calls).map(|_| self.call()).collect();
        // Whether reasoning is shown is the template's to say.
        let reasoning = self.has_reasoning.then(|| format!("Hm.{}", self.markup()));
        json!({"role": "assistant", "content": self.content(), "tool_calls": calls, "reasoning_content": reasoning})
    }

    fn message(&mut self) -> Value {
        match self.random.random_range(0..9) {
            _ if !self.unanswered.is_empty() && self.random.random_bool(0.7) => self.result(),
            0 if self.has_system => json!({"role": "system", "content": self.content()}),
            0..=2 => json!({"role": "user", "content": self.content()}),
            3 => self.result(),
            kind => self.reply(kind.max(5) - 5),
        }
    }

    fn request(&mut self) -> Value {
        let tools: Vec<_> = (0..self.random.random_range(0..3)).map(|_| self.tool()).collect();
        let mut messages = Vec::from_iter(self.has_system.then(|| say("system", &self.text())));
        messages.extend((0..self.random.random_range(1..9)).map(|_| self.message()));
        let effort = ["none", "minimal", "high", "max"].choose(&mut self.random);
        json!({"messages": messages, "tools": tools, "reasoning_effort": effort})
    }

    /// The request after one more reply, and what answers that.
    fn next_request(&mut self, request: &Value) -> Value {
        let calls = self.random.random_range(0..3);
        let mut messages = [items(&request["messages"]), &[self.reply(calls)]].concat();
        messages.extend((0..calls).map(|_| self.result()));
        messages.extend((calls == 0).then(|| say("user", &self.text())));
        with(request.clone(), json!({"messages": messages}))
    }

    /// Whether the template keeps the earlier turns of a chat like `request`, but in the usual order.
    fn is_template_steady(&self, server: &Server, request: &Value) -> bool {
        let reasoning = self.has_reasoning.then_some("Hm.");
        let call = json!({"id": "abcdefghi", "function": {"name": "tide", "arguments": "{}"}});
        let usual = [
            say("system", "zero"),
            say("user", "one"),
            json!({"role": "assistant", "tool_calls": [call], "reasoning_content": reasoning}),
            json!({"role": "tool", "tool_call_id": "abcdefghi", "content": "two"}),
            json!({"role": "assistant", "content": "three", "reasoning_content": reasoning}),
            say("user", "four"),
        ];
        let prompts = [2, 4, 5, 6].map(|length| {
            let messages = &usual[usize::from(!self.has_system)..length];
            prompt(server, &with(request.clone(), json!({"messages": messages})))
        });
        let keeps = |earlier: usize, later: usize, text| {
            prompts[later].starts_with(up_to_last(&prompts[earlier], text))
        };
        let ends_with_reply = items(&request["messages"]).last().unwrap()["role"] == "assistant";
        keeps(0, 1, "one") && keeps(1, 3, "two") && (!ends_with_reply || keeps(2, 3, "three"))
    }
}

fn up_to_last<'a>(prompt: &'a str, text: &str) -> &'a str {
    &prompt[..prompt.rfind(text).unwrap() + text.len()]
}

#[test]
fn no_history_is_refused_loses_text_makes_markup_or_changes_its_earlier_turns() {
    for_each_family(|family| {
        let (server, _home) = family.serve_random();
        let single = |token| {
            items(&server.post("/tokenize", &json!({"content": token}))["tokens"])[0].clone()
        };
        let markup: Vec<_> = family.markup().map(single).collect();
        let markup_in = |request: &Value| {
            prompt_ids(&server, request)
                .into_iter()
                .filter(|token| markup.contains(token))
                .collect::<Vec<_>>()
        };
        for seed in 0..scale("LONGWICK_HISTORIES", 16) {
            let mut author = Author::new(family, seed, true);
            let request = author.request();
            let earlier = prompt(&server, &request);
            let lost: Vec<_> =
                author.texts.iter().filter(|text| !earlier.contains(*text)).collect();
            assert!(lost.is_empty(), "seed {seed} loses {lost:?} of {request} in:\n{earlier}");
            let harmless = Author::new(family, seed, false).request();
            assert_eq!(markup_in(&request), markup_in(&harmless), "seed {seed}: {request}");

            let kept = author
                .texts
                .iter()
                .map(|text| up_to_last(&earlier, text))
                .filter(|kept| kept.ends_with('w'));
            let kept = kept.max().unwrap_or_default();
            let later = prompt(&server, &author.next_request(&request));
            assert!(
                later.starts_with(kept) || !author.is_template_steady(&server, &request),
                "seed {seed} changes:\n{earlier}\ninto:\n{later}"
            );
        }
    });
}

#[test]
fn a_long_chat_that_grows_has_the_prompt_that_it_would_have_afresh() {
    for_each_family(|family| {
        let (server, _home) = family.serve_random();
        for seed in 0..scale("LONGWICK_HISTORIES", 16) / 8 {
            let mut author = Author::new(family, seed, true);
            author.has_reasoning = seed % 2 == 0;
            let mut request = author.request();
            for turn in 0..36 {
                request = author.next_request(&request);
                if turn >= 26 {
                    // A chat that opens with another word shares no message with any before it.
                    let opening_with = |word: &str| {
                        let messages =
                            [&[say("system", word)], items(&request["messages"])].concat();
                        prompt(&server, &with(request.clone(), json!({"messages": messages})))
                            .replace(word, "")
                    };
                    assert_eq!(
                        opening_with("usual"),
                        opening_with(&format!("fresh{turn}")),
                        "seed {seed}"
                    );
                }
            }
        }
    });
}
