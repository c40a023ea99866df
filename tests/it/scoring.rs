//! Prompts that are scored share their prefixes, as others do.

use crate::support::*;

const EXAMPLES: usize = 600;
const QUESTION: usize = 40;

fn evaluation(questions: std::ops::Range<u64>, alternatives: usize) -> Value {
    let prompts: Value = questions
        .map(|seed| format!("{}{seed}{}", letters(99, EXAMPLES), letters(seed, QUESTION - 1)))
        .collect();
    json!({"prompt": prompts, "echo": true, "logprobs": alternatives, "max_tokens": 1, "temperature": 0})
}

/// The reply, and how many tokens were computed for it.
fn scored(server: &Server, request: &Value) -> (Value, usize) {
    let computed = || number(&server.ledger()["prefilled_tokens"]) as usize;
    let before = computed();
    (server.post(COMPLETIONS, request), computed() - before)
}

#[track_caller]
fn assert_as_alone(server: &Server, request: &Value, reply: &Value) {
    let alone = server.post(COMPLETIONS, &with(request.clone(), json!({"cache_prompt": false})));
    for (actual, expected) in items(&reply["choices"]).iter().zip(items(&alone["choices"])) {
        let [actual, expected] = [actual, expected].map(|choice| &choice["logprobs"]);
        assert_eq!(actual["tokens"], expected["tokens"]);
        for at in 1..items(&expected["tokens"]).len() {
            let [gap, count] = [
                actual["token_logprobs"][at].as_f64().unwrap()
                    - expected["token_logprobs"][at].as_f64().unwrap(),
                actual["top_logprobs"][at].as_object().unwrap().len() as f64,
            ];
            assert!(gap.abs() < TOLERANCE, "token {at} is off by {gap}");
            assert!(count <= request["logprobs"].as_f64().unwrap() + 1.0);
        }
    }
}

#[test]
fn a_few_shot_evaluation_computes_its_examples_once() {
    for family in Family::MEMORIES {
        let home = Home::of(family);
        let server = home.serve("");
        // Each question also computes the examples' last token, for the logits that score its first.
        let together = evaluation(0..6, 3);
        let later = evaluation(6..8, 1);
        let (reply, computed) = scored(&server, &together);
        assert_eq!(computed, EXAMPLES - 1 + 6 * (QUESTION + 1), "{family:?}");
        let (later_reply, computed) = scored(&server, &later);
        assert_eq!(computed, 2 * (QUESTION + 1), "{family:?}");
        assert_as_alone(&server, &together, &reply);
        assert_as_alone(&server, &later, &later_reply);
    }
}

#[test]
fn kv_without_its_scores_or_with_too_few_alternatives_is_computed_again() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    server.post(COMPLETIONS, &with(evaluation(0..1, 0), json!({"echo": false})));
    let computed = [1, 1, 2].map(|alternatives| scored(&server, &evaluation(0..1, alternatives)).1);
    assert_eq!(computed, [EXAMPLES + QUESTION, 1, EXAMPLES + QUESTION]);
}

#[test]
fn scores_outlast_a_restart_but_not_their_conversation_and_are_no_other_salts() {
    for family in Family::MEMORIES {
        let home = Home::of(family);
        let server = home.serve("");
        scored(&server, &evaluation(0..3, 3));
        server.stop();

        let server = home.serve("");
        let again = evaluation(1..2, 2);
        let (reply, computed) = scored(&server, &again);
        assert_eq!(computed, 1, "{family:?}");
        assert_as_alone(&server, &again, &reply);
        let salted = with(again.clone(), json!({"cache_salt": "other"}));
        assert_eq!(scored(&server, &salted).1, EXAMPLES + QUESTION, "{family:?}");
        server.stop();

        home.run("cache clear");
        let server = home.serve("");
        server.post(COMPLETIONS, &with(again.clone(), json!({"echo": false})));
        assert_eq!(scored(&server, &again).1, EXAMPLES + QUESTION, "{family:?}");
    }
}

#[test]
fn scores_stay_for_as_long_as_their_blocks_do() {
    let home = Home::of(Family::Plain);
    let after_a_restart = |request: &Value| {
        let server = home.serve("--cache-size 64MiB");
        let computed = scored(&server, request).1;
        server.stop();
        computed
    };
    let [first, second] = [0..1, 1..2].map(|question| evaluation(question, 0));
    assert_eq!(after_a_restart(&first), EXAMPLES + QUESTION);
    let id = home.json("cache list --prompts")[0]["id"].clone();
    assert_eq!(after_a_restart(&second), QUESTION + 1);

    let large = json!({"prompt": letters(7, 3500), "echo": true, "logprobs": 20, "max_tokens": 1});
    assert_eq!([after_a_restart(&large), after_a_restart(&large)], [3500, 1]);
    home.run(&format!("cache rm {}", id.as_str().unwrap()));
    assert_eq!(after_a_restart(&second), 1);
    assert_eq!(after_a_restart(&first), QUESTION + 1);
}
