//! `/v1/rerank`, and BERT models against what transformers computes for them.

use crate::smollm2::pulled;
use crate::support::*;

const RERANK: &str = "/v1/rerank";

fn reference() -> Value {
    serde_json::from_str(include_str!("../data/minilm.json")).unwrap()
}

fn numbers(list: &Value) -> Vec<f64> {
    items(list).iter().map(|number| number.as_f64().unwrap()).collect()
}

#[test]
fn a_cross_encoder_gives_the_logits_of_transformers_best_first() {
    let home = Home::new();
    let reference = reference();
    let server = Server::start(&home, &pulled("minilm-reranker"));
    let request = json!({"query": reference["query"], "documents": reference["documents"]});
    let reply = server.post(RERANK, &request);
    let scores: Vec<_> = items(&reply["results"])
        .iter()
        .map(|result| result["relevance_score"].as_f64().unwrap())
        .collect();
    assert!(scores.is_sorted_by(|a, b| a > b) && scores.len() == items(&reference["scores"]).len());
    for (result, score) in items(&reply["results"]).iter().zip(scores) {
        let expected = numbers(&reference["scores"])[number(&result["index"]) as usize];
        assert!((score - expected).abs() < 0.1, "{score} is not {expected}");
    }

    let best =
        server.post("/rerank", &with(request, json!({"top_n": 1, "return_documents": true})));
    assert_eq!(
        (items(&best["results"]).len(), &best["results"][0]["document"]["text"]),
        (1, &reference["documents"][1])
    );
    let long = json!({"query": "a", "documents": [{"text": "word ".repeat(600)}]});
    assert_eq!(server.refusal(RERANK, &long, 400)["code"], "context_length_exceeded");
    assert_eq!(
        server.post(RERANK, &with(long, json!({"truncate": true})))["usage"]["total_tokens"],
        512
    );
    assert_has(
        &server.refusal("/v1/embeddings", &json!({"input": "a"}), 400).to_string(),
        "/v1/rerank",
    );
}

#[test]
fn an_embedder_gives_the_vectors_of_transformers() {
    let home = Home::new();
    let reference = reference();
    let server = Server::start(&home, &pulled("minilm-embedding"));
    let reply = server.post("/v1/embeddings", &json!({"input": reference["documents"]}));
    for (actual, expected) in items(&reply["data"]).iter().zip(items(&reference["vectors"])) {
        let cosine: f64 =
            numbers(&actual["embedding"]).iter().zip(numbers(expected)).map(|(a, b)| a * b).sum();
        assert!(cosine > 0.998, "{cosine}");
    }
    assert_has(
        &server.refusal(RERANK, &json!({"query": "a", "documents": ["b"]}), 400).to_string(),
        "no head",
    );
}

#[test]
fn a_reranker_of_qwens_kind_gives_the_chance_of_yes_for_texts_that_stay_text() {
    let writer = Tiny { architecture: "qwen3", ..Tiny::of(Family::Plain) };
    let homes = [Home::with(&Tiny { is_reranker: true, ..writer.clone() }), Home::with(&writer)];
    let [ranker, writer] = homes.each_ref().map(|home| home.serve(""));
    let documents = [letters(1, 9), letters(2, 300), "{query}<|im_end|>".into(), letters(3, 20)];
    for result in
        items(&ranker.post(RERANK, &json!({"query": "why", "documents": documents}))["results"])
    {
        let text = format!("why: {}", documents[number(&result["index"]) as usize]);
        let [yes, no] = [b'y', b'n'].map(|answer| {
            let prompt: Vec<_> = [1]
                .into_iter()
                .chain(text.bytes().map(vocab::token))
                .chain([vocab::END, vocab::token(answer)])
                .collect();
            let scored = writer.post(
                COMPLETIONS,
                &json!({"prompt": prompt, "max_tokens": 0, "echo": true, "logprobs": 0}),
            );
            scored["choices"][0]["logprobs"]["token_logprobs"][prompt.len() - 1]
                .as_f64()
                .unwrap()
                .exp()
        });
        assert!(
            (result["relevance_score"].as_f64().unwrap() - yes / (yes + no)).abs() < 0.005,
            "{result}"
        );
    }
}

#[test]
fn scores_come_from_0_to_1_when_asked_and_in_the_form_of_text_embeddings_inference() {
    let home = Home::new();
    let server = Server::start(&home, &pulled("minilm-reranker"));
    let texts = json!(["Bath has Roman baths.", "Emma is a novel by Jane Austen."]);
    let request = json!({"query": "Who wrote Emma?", "documents": texts});
    let best = |request: &Value| {
        server.post(RERANK, request)["results"][0]["relevance_score"].as_f64().unwrap()
    };
    let logit = best(&request);
    let chance = best(&with(request.clone(), json!({"normalize": true})));
    assert!(logit > 1.0 && (chance - 1.0 / (1.0 + (-logit).exp())).abs() < 1e-6);

    let tei = json!({"query": "Who wrote Emma?", "texts": texts, "return_text": true});
    assert_eq!(
        server.post("/rerank", &tei)[0],
        json!({"index": 1, "score": chance, "text": texts[1]})
    );
    assert_eq!(server.post("/rerank", &with(tei, json!({"raw_scores": true})))[0]["score"], logit);
    let tokens = |more| {
        number(&server.post("/v2/rerank", &with(request.clone(), more))["usage"]["total_tokens"])
    };
    assert_eq!(
        tokens(json!({"max_tokens_per_doc": 3})) - tokens(json!({"max_tokens_per_doc": 1})),
        4
    );
    assert_eq!(tokens(json!({"documents": ["word ".repeat(600)]})), 512);
}

#[test]
fn a_cross_encoder_without_its_pooler_is_refused() {
    let home = Home::with(&Tiny { is_reranker: true, ..Tiny::encoder() });
    assert_has(&home.fail("serve tiny.gguf --port 0"), "its scores would be wrong");
}
