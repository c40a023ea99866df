//! T5, against what transformers computes for it.

use crate::smollm2::pulled;
use crate::support::card::Panel;
use crate::support::checkpoints::FAMILIES;
use crate::support::*;

const FLAN: &str = "google/flan-t5-small";

fn complete(server: &Server, prompt: &Value, max_tokens: usize) -> Value {
    let request =
        json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0});
    server.post(COMPLETIONS, &request)
}

#[track_caller]
fn assert_logprobs(reply: &Value, reference: &Value, tolerance: f64) {
    let [actual, expected] =
        [&reply["choices"][0]["logprobs"]["token_logprobs"], &reference["logprobs"]].map(items);
    assert_eq!(actual.len(), expected.len(), "{reply}");
    let is_near =
        |(a, b): (&Value, &Value)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < tolerance;
    assert!(actual.iter().zip(expected).all(is_near), "{actual:?} is not {expected:?}");
}

#[test]
fn flan_t5_gives_the_greedy_text_of_transformers_to_six_clients_at_once_with_and_without_a_draft() {
    let home = Home::new();
    let references = items(&FAMILIES["real"]["flan-t5-small"]);
    let drafting = format!(
        "--speculate draft --draft-length 3 --parallel 4 --draft {}",
        pulled(&format!("{FLAN}:q4_0"))
    );
    for flags in ["--speculate off", &drafting] {
        let server = Server::start(&home, &format!("{} {flags}", pulled(&format!("{FLAN}:f16"))));
        let replies = at_once(references, |reference| complete(&server, &reference["prompt"], 48));
        for (reply, reference) in replies.iter().zip(references) {
            assert_eq!(reply["choices"][0]["text"], reference["text"]);
            assert_eq!(prompt_tokens(reply), items(&reference["token_ids"]).len() as u64);
            assert_logprobs(reply, reference, 0.05);
        }
        assert!(
            replies.iter().any(|reply| number(&figures(reply)["physical_execution_width"]) > 1)
        );
        assert_eq!(number(&server.latest_usage()["draft_tokens_accepted"]) > 0, flags == drafting);

        let question = with(
            ask(references[2]["prompt"].as_str().unwrap()),
            json!({"temperature": 0, "max_tokens": 48}),
        );
        let streamed: String =
            server.stream(CHAT, &question).map(|chunk| delta_text(&chunk).to_owned()).collect();
        assert_eq!(streamed, references[2]["text"]);
    }
}

#[test]
fn the_first_t5_gives_the_logprobs_of_transformers_on_a_card_and_takes_what_was_planned() {
    let home = Home::new().with_cards(&[CARD_MIB]);
    let reference = &FAMILIES["tiny"]["t5"];
    let flags = format!("{} --parallel 1", home.converted("t5"));
    let plan = home.json(&format!("plan {flags}"));
    let server = Server::start(&home, &flags);
    let reply = complete(&server, &reference["token_ids"], 24);
    assert_logprobs(&reply, reference, 0.002);
    assert_eq!(figures(&reply)["client_queue_depth_at_submit"], 1);
    let held = &server.ledger()["devices"][0];
    let parts = ["weights_bytes", "compute_bytes", "kv_bytes"];
    assert_eq!(held["name"], "SIM0");
    assert_eq!(parts.map(|part| &held[part]), parts.map(|part| &plan[part]));
    assert_eq!(home.card(0).get(Panel::BufferBytes), number(&plan["devices"][0]["total_bytes"]));
}

/// The large T5s have activations beyond the 65,504 that half precision holds.
#[test]
fn activations_that_overflow_half_precision_leave_the_logprobs_right() {
    // With either factor, the feed-forward layers drown out the rest, and the norms undo its size.
    let reply = |factor: f32| {
        let home = Home::new().with_cards(&[CARD_MIB]);
        home.write_checkpoint("t5");
        home.scale_weights("t5", |name| if name.ends_with("wi.weight") { factor } else { 1.0 });
        complete(&Server::start(&home, "t5:f16"), &FAMILIES["tiny"]["t5"]["token_ids"], 4)
    };
    let within_range = &reply(2048.0)["choices"][0]["logprobs"]["token_logprobs"];
    assert_logprobs(&reply(131_072.0), &json!({"logprobs": within_range}), 0.01);
}

#[test]
fn a_slot_that_is_refused_memory_costs_no_reply_and_a_failing_card_gives_no_text() {
    let home = Home::new().with_cards(&[CARD_MIB]);
    let server = Server::start(&home, &home.converted("t5"));
    let card = home.card(0);
    let request = json!({"prompt": ["a b", "c d e", "f"], "max_tokens": 6, "temperature": 0, "ignore_eos": true});
    card.refuse(0, 3);
    let expected = server.post(COMPLETIONS, &with(request.clone(), json!({"prompt": "f"})));
    card.refuse(0, 1000);
    assert_eq!(
        server.post(COMPLETIONS, &request)["choices"][2]["text"],
        expected["choices"][0]["text"]
    );
    assert_eq!(server.ledger()["allocated_slots"], 1);
    card.refuse(0, 0);
    card.set(Panel::ReturnsNan, 1);
    assert_has(&server.refusal(COMPLETIONS, &request, 500).to_string(), "not numbers");
}

#[test]
fn a_prompt_and_a_reply_each_have_the_whole_context_and_the_rest_is_refused() {
    let home = Home::new();
    let server = Server::start(&home, &format!("{} --ctx-size 16", home.converted("t5")));
    let reply = server
        .post(COMPLETIONS, &json!({"prompt": vec![5; 16], "max_tokens": 99, "ignore_eos": true}));
    assert_eq!(reply["usage"]["completion_tokens"], 16);
    let refusals = [
        (COMPLETIONS, json!({"prompt": vec![5; 17]}), "context_length_exceeded"),
        (COMPLETIONS, json!({"prompt": "a", "prompt_logprobs": 1}), "does not predict"),
        ("/v1/embeddings", json!({"input": "a"}), "does not embed"),
    ];
    for (path, body, cause) in refusals {
        assert_has(&server.refusal(path, &body, 400).to_string(), cause);
    }
    let other = home.converted("whisper");
    assert_has(&home.fail(&format!("plan t5:f16 --draft {other}")), "vocabularies differ");
}
