//! `/v1/embeddings` and `/api/embed`.

use base64::prelude::*;

use crate::support::*;

const EMBEDDINGS: &str = "/v1/embeddings";

fn vector(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn a_batch_gives_what_each_text_gives_alone_in_every_encoding() {
    let last_token = Tiny { extra: vec![("llama.pooling_type", 3)], ..Tiny::of(Family::Plain) };
    for model in [Tiny::encoder(), Tiny::of(Family::Plain), Tiny::of(Family::Hybrid), last_token] {
        let home = Home::with(&model);
        let server = home.serve("");
        let texts = [letters(0, 10), letters(1, 400), "aaaa".into()];
        let batch = server.post(EMBEDDINGS, &json!({"input": texts}));
        assert_eq!(batch["usage"]["prompt_tokens"], 414);
        let vectors: Vec<_> =
            items(&batch["data"]).iter().map(|item| vector(&item["embedding"])).collect();
        assert!(dot(&vectors[0], &vectors[2]) < 0.999);
        for (text, expected) in texts.iter().zip(&vectors) {
            let packed =
                server.post(EMBEDDINGS, &json!({"input": text, "encoding_format": "base64"}));
            let bytes =
                BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
            let unpacked: Vec<_> =
                bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect();
            let ollama =
                vector(&server.post("/api/embed", &json!({"input": text}))["embeddings"][0]);
            for actual in [unpacked, ollama] {
                assert!(actual.len() == 128 && (dot(&actual, expected) - 1.0).abs() < 1e-4);
            }
        }
        let short = vector(
            &server.post(EMBEDDINGS, &json!({"input": "a", "dimensions": 8}))["data"][0]["embedding"],
        );
        assert!(short.len() == 8 && (dot(&short, &short) - 1.0).abs() < 1e-4);
    }
}

#[test]
fn an_embedding_model_neither_truncates_nor_chats() {
    let home = Home::with(&Tiny::encoder());
    let server = home.serve("");
    server.post(EMBEDDINGS, &json!({"input": letters(0, 512)}));
    assert_eq!(
        server.refusal(EMBEDDINGS, &json!({"input": letters(0, 513)}), 400)["code"],
        "context_length_exceeded"
    );
    assert_eq!(server.refusal(EMBEDDINGS, &json!({"input": []}), 400)["param"], "input");
    assert_has(
        server.refusal(CHAT, &ask("a"), 400)["message"].as_str().unwrap(),
        "cannot generate",
    );
}

/// Its file does not say that it is not causal: llama.cpp knows that of the architecture.
#[test]
fn the_first_token_of_a_long_text_sees_the_last() {
    let by_first_token = vec![("gemma-embedding.pooling_type", 2)];
    let home = Home::with(&Tiny {
        architecture: "gemma-embedding",
        extra: by_first_token,
        ..Tiny::of(Family::Window)
    });
    let server = home.serve_capped("tiny.gguf --ubatch-size 64 --ctx-size 2048");
    let embed = |ending: &str| {
        let text = letters(0, 600) + &ending.repeat(600);
        vector(&server.post(EMBEDDINGS, &json!({"input": text}))["data"][0]["embedding"])
    };
    let one = embed("a");
    let other = embed("b");
    assert!(dot(&one, &other) < 0.999 && dot(&one, &embed("a")) > 0.9999);
}

#[test]
fn ollamas_route_cuts_a_long_text_and_says_so_and_the_others_name_it() {
    let home = Home::with(&Tiny::encoder());
    let server = home.serve("");
    let request = json!({"input": ["a", letters(0, 600), ""]});
    let reply = server.post("/api/embed", &request);
    assert_eq!((items(&reply["embeddings"]).len(), number(&reply["prompt_eval_count"])), (3, 514));
    server.wait_for_log("cutting input[1] from 600 tokens to 512");
    for nothing in [json!(""), json!([])] {
        assert_eq!(server.post("/api/embed", &json!({"input": nothing}))["embeddings"], json!([]));
    }

    server.refusal("/api/embed", &json!({"input": ["a", 20, "b"]}), 400);
    let refusal = server.refusal(EMBEDDINGS, &request, 400);
    assert!(
        refusal["param"] == "input[1]" && !refusal.to_string().contains("--ctx-size"),
        "{refusal}"
    );
    let strict = server.refusal("/api/embed", &with(request, json!({"truncate": false})), 400);
    assert_has(&strict.to_string(), "input[1]: has 600 tokens");
    assert_eq!(server.refusal(EMBEDDINGS, &json!({"input": ["a", ""]}), 400)["param"], "input[1]");
}
