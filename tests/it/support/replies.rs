//! Requests that make a random model repeatable, and ways to read and compare its replies.

use super::{Server, Stream, Value, items, json, number, vocab, with};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// How far a logprob may move with the shape of the batch and the order of the KV cells.
pub const TOLERANCE: f64 = 0.01;
/// The same between a resumed prompt and a cold one.
const AFTER_A_RESTORE: f64 = 0.003;

/// Random letters, one token each.
pub fn letters(seed: u64, length: usize) -> String {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes.into_iter().map(|byte| char::from(b'a' + byte % 26)).collect()
}

/// Greedy and held to letters, so that the reply tokenises again as it was sampled.
pub fn greedy(max_tokens: usize) -> Value {
    let bias: Value = (b'a'..=b'z').map(|byte| (vocab::token(byte).to_string(), 100)).collect();
    json!({"max_tokens": max_tokens, "temperature": 0, "logit_bias": bias,
        "logprobs": true, "top_logprobs": 5, "return_token_ids": true})
}

/// A system prompt, then the user and the assistant in turn.
pub fn chat(turns: &[&str], max_tokens: usize) -> Value {
    let role = |at| if at == 0 { "system" } else { ["assistant", "user"][at % 2] };
    let messages =
        turns.iter().enumerate().map(|(at, text)| json!({"role": role(at), "content": text}));
    with(greedy(max_tokens), json!({"messages": messages.collect::<Value>()}))
}

pub fn ask(question: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}]})
}

/// A reply that goes on until its client leaves.
pub fn endless(server: &Server, seed: u64) -> Stream {
    let mut stream = server.stream(CHAT, &chat(&["", &letters(seed, 8)], 1 << 30));
    stream.find(|chunk| !delta_text(chunk).is_empty()).unwrap();
    stream
}

/// The answer with nothing reused.
pub fn cold(server: &Server, request: &Value) -> Value {
    server.post(CHAT, &with(request.clone(), json!({"cache_prompt": false})))
}

pub fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}

pub fn delta_text(chunk: &Value) -> &str {
    chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default()
}

pub fn cached(reply: &Value) -> u64 {
    number(&reply["usage"]["cached_tokens"])
}

pub fn say(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// All of a reply is in the cache but its last token, which was never computed.
pub fn all_of(reply: &Value) -> u64 {
    number(&reply["usage"]["total_tokens"]) - 1
}

pub fn prompt_tokens(reply: &Value) -> u64 {
    number(&reply["usage"]["prompt_tokens"])
}

pub fn figures(reply: &Value) -> &Value {
    &reply["usage"]["longwick"]
}

/// The server tokenises and scores a text as in `reference`, which scripts/reference-logprobs made.
#[track_caller]
pub fn assert_scores_as(server: &Server, reference: &str, tolerance: f64) {
    let reference: Value = serde_json::from_str(reference).unwrap();
    let text = json!({"prompt": reference.get("text").unwrap_or(&reference["token_ids"])});
    if text["prompt"].is_string() {
        assert_eq!(server.post("/tokenize", &text)["tokens"], reference["token_ids"]);
    }
    let reply = server
        .post(COMPLETIONS, &with(text, json!({"max_tokens": 0, "echo": true, "logprobs": 0})));
    let actual = &items(&reply["choices"][0]["logprobs"]["token_logprobs"])[1..];
    let expected = items(&reference["logprobs"]);
    assert_eq!(actual.len(), expected.len());
    let gaps =
        actual.iter().zip(expected).map(|(a, b)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs());
    let widest = gaps.fold(0.0, f64::max);
    println!("the logprobs differ by at most {widest:.4}");
    assert!(widest < tolerance, "{actual:?} is not {expected:?}");
}

/// Two greedy replies have the same tokens, and agree in every logprob.
#[track_caller]
pub fn assert_same_reply(actual: &Value, expected: &Value) {
    // Timing decides the length of a draft, and with it the shape of a batch.
    let has_drafts = |reply: &Value| reply["usage"]["draft_tokens"].as_u64() > Some(0);
    let tolerance =
        if has_drafts(actual) || has_drafts(expected) { TOLERANCE } else { AFTER_A_RESTORE };
    assert_eq!(parting(tolerance, actual, expected), None, "the replies part at this token");
}

impl Server {
    /// For replies that are long, or were computed in other batches. They may part where two tokens
    /// nearly tie; the rest of `actual` must then be what the model gives when it reads it afresh.
    #[track_caller]
    pub fn assert_equivalent(&self, actual: &Value, expected: &Value) {
        self.assert_equivalent_within(TOLERANCE, actual, expected);
    }

    #[track_caller]
    pub fn assert_equivalent_within(&self, tolerance: f64, actual: &Value, expected: &Value) {
        if parting(tolerance, actual, expected).is_some() {
            self.assert_scores_the_same_afresh(actual);
        }
    }

    #[track_caller]
    pub fn assert_scores_the_same_afresh(&self, actual: &Value) {
        let choice = &actual["choices"][0];
        let generated = generated(actual);
        let text = [items(&choice["prompt_token_ids"]), items(&choice["token_ids"])].concat();
        let scored = self.post(
            COMPLETIONS,
            &json!({"prompt": text, "max_tokens": 0, "echo": true, "logprobs": 0, "cache_prompt": false}),
        );
        let afresh = &items(&scored["choices"][0]["logprobs"]["token_logprobs"])
            [text.len() - generated.len()..];
        for (at, (token, afresh)) in generated.iter().zip(afresh).enumerate() {
            let gap = token["logprob"].as_f64().unwrap() - afresh.as_f64().unwrap();
            assert!(
                gap.abs() <= TOLERANCE,
                "token {at} has the logprob {}, not {afresh}",
                token["logprob"]
            );
        }
    }
}

#[track_caller]
pub fn part_at_a_tie(actual: &Value, expected: &Value) -> bool {
    parting(TOLERANCE, actual, expected).is_some()
}

/// For replies that no one server can score afresh.
#[track_caller]
pub fn part_only_at_a_tie(tolerance: f64, actual: &Value, expected: &Value) {
    parting(tolerance, actual, expected);
}

fn generated(reply: &Value) -> &[Value] {
    items(&reply["choices"][0]["logprobs"]["content"])
}

/// The first token in which two replies differ. Their logprobs must agree up to it and at it, which
/// shows that the two choices there nearly tie.
#[track_caller]
fn parting(tolerance: f64, actual: &Value, expected: &Value) -> Option<usize> {
    let logprobs = |token: &Value| -> Vec<f64> {
        let all = items(&token["top_logprobs"]).iter().chain([token]);
        all.map(|token| token["logprob"].as_f64().unwrap()).collect()
    };
    let actual = generated(actual);
    let expected = generated(expected);
    assert!(!actual.is_empty() && actual.len() == expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        for (a, b) in logprobs(actual).into_iter().zip(logprobs(expected)) {
            assert!((a - b).abs() <= tolerance, "token {at} has the logprob {a}, not {b}");
        }
        if actual["id"] != expected["id"] {
            return Some(at);
        }
    }
    None
}
