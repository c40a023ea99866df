//! Keys as people: what each has of its own, and what none can learn of another.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

const RESPONSES: &str = "/v1/responses";

/// The figures that tell where a prompt was found, and how well it was drafted for.
fn telltales(reply: &Value) -> Value {
    let names = [
        "cache_hit",
        "cache_miss_reason",
        "cache_common_prefix_tokens",
        "cache_checkpoint_tokens",
        "cache_diverged_at",
        "prefill_tokens",
    ];
    let usage = &reply["usage"];
    let drafts = ["draft_tokens", "draft_tokens_accepted"].map(|name| number(&usage[name]));
    json!([usage["cached_tokens"], drafts, names.map(|name| &figures(reply)[name])])
}

#[test]
fn every_way_of_naming_several_keys_lets_all_of_them_in() {
    let home = Home::with(&Tiny::thin());
    home.write("keys.txt", "\u{feff}# family\r\na\r\n\r\n b \r\n");
    for flags in ["--api-key a --api-key b", "--api-key a,b", "--api-key-file keys.txt"] {
        let server = home.serve(flags);
        let status = |key| server.signed(key).call("GET", "/v1/models", &Value::Null).0;
        assert_eq!(["a", "b", "a,b", "# family"].map(status), [200, 200, 401, 401], "{flags}");
    }
    home.write("keys.txt", "\n");
    assert_has(&home.fail("serve tiny.gguf --port 0 --api-key-file keys.txt"), "has no key");
    assert_has(&home.fail("serve tiny.gguf --port 0 --api-key a,"), "an empty key");
}

#[test]
fn what_one_key_or_salt_sees_does_not_depend_on_what_another_wrote() {
    for (seed, family) in
        [Family::Plain, Family::Hybrid, Family::Window, Family::Plain].into_iter().enumerate()
    {
        let is_salted = seed == 3;
        let run = |overlaps: bool| {
            let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
            let home = Home::of(family);
            let serve = || home.serve("--api-key a,b --draft-length 3");
            let mut server = serve();
            let mut replies = Vec::new();
            let mut seen = Vec::new();
            for step in 0..10 {
                let system = letters(random.random_range(0..2), 300);
                let question = letters(random.random_range(10..13), random.random_range(20..80));
                let others =
                    if overlaps { question.clone() } else { letters(step + 50, question.len()) };
                let request = chat(&[if overlaps { &system } else { "other" }, &others], 12);
                match is_salted {
                    true => {
                        server.signed("a").post(CHAT, &with(request, json!({"cache_salt": "s"})))
                    }
                    false => server.signed("b").post(CHAT, &request),
                };
                let reply = server.signed("a").post(CHAT, &chat(&[&system, &question], 12));
                server.signed("a").wait_until_saved();
                let activity = server.signed("a").get("/activity");
                let listed = server.signed("a").get("/cache");
                let openings: Vec<_> =
                    items(&listed["conversations"]).iter().map(|it| &it["opening"]).collect();
                let stored = &activity["stored"][0]["tokens"];
                seen.push(json!([
                    telltales(&reply),
                    items(&activity["requests"]).len(),
                    activity["saved"]["tokens"],
                    stored,
                    openings.len()
                ]));
                replies.push(reply);
                if step == 5 {
                    server.stop();
                    server = serve();
                }
            }
            (replies, seen)
        };
        let [(beside_twin, seen), (beside_stranger, expected)] = [true, false].map(run);
        assert_eq!(seen, expected, "{family:?}");
        assert!(beside_twin.iter().any(|reply| cached(reply) > 300));
        beside_twin
            .iter()
            .zip(&beside_stranger)
            .for_each(|(a, b)| part_only_at_a_tie(TOLERANCE, a, b));
    }
}

#[test]
fn a_reply_is_drafted_only_from_those_of_its_own_key() {
    let home = Home::with(&Tiny::reciting(
        "The quick brown fox jumps over a lazy dog, twice: 0123456789.",
    ));
    let server = home.serve("--api-key a,b --speculate lookup --draft-length 4");
    let accepted = |key| {
        let reply = server.signed(key).post(CHAT, &ask("go"));
        number(&reply["usage"]["draft_tokens_accepted"])
    };
    let [first, again, other] = ["a", "a", "b"].map(accepted);
    assert!(again > first + 20 && other == first, "{first}, {again}, {other}");
}

#[test]
fn a_stored_response_is_only_its_own_keys_to_read_continue_or_delete() {
    let home = Home::with(&Tiny::reciting("Yes."));
    let server = home.serve("--api-key a,b");
    let [own, other] = ["a", "b"].map(|key| server.signed(key));
    let first = own.post(RESPONSES, &json!({"input": "go", "metadata": {"tag": "x"}}));
    let path = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
    let follow_up = json!({"previous_response_id": first["id"], "input": "more"});
    let reference = json!({"input": [{"type": "item_reference", "id": first["output"][0]["id"]}, say("user", "more")]});
    for request in [&follow_up, &reference] {
        assert_eq!(other.call("POST", RESPONSES, request).0, 400);
        assert_eq!(
            own.call("POST", RESPONSES, &with(request.clone(), json!({"cache_salt": "s"}))).0,
            400
        );
    }
    assert_eq!(["GET", "DELETE"].map(|method| other.call(method, &path, &Value::Null).0), [404; 2]);

    assert_eq!(own.get(&path), first);
    let count = own.post("/v1/responses/input_tokens", &follow_up);
    let second = own.post(RESPONSES, &follow_up);
    assert_eq!(count["input_tokens"], second["usage"]["input_tokens"]);
    assert_eq!(own.call("DELETE", &path, &Value::Null).1["deleted"], true);
    assert_eq!(
        [own.call("GET", &path, &Value::Null).0, own.call("POST", RESPONSES, &follow_up).0],
        [404, 400]
    );
    own.post(RESPONSES, &json!({"previous_response_id": second["id"], "input": "still"}));
}

#[test]
fn what_is_stored_goes_once_to_the_first_key_and_follows_it_when_it_is_changed() {
    let home = Home::of(Family::Plain);
    let hits = |flags: &str, key: &str, seed| {
        let server = home.serve(flags);
        let reply = server.signed(key).post(CHAT, &chat(&[&letters(seed, 100), "go"], 1));
        server.stop();
        cached(&reply) > 100
    };
    assert!(!hits("", "", 1));
    assert!(hits("--api-key a,b", "a", 1));
    assert!(!hits("--api-key c,a", "c", 1));
    assert!(!hits("--api-key a,b", "a", 2));
    assert!(!hits("", "", 2));
    assert_has(&home.fail("cache rekey a c"), "has conversations of its own");
    assert_has(&home.fail("cache rekey typo new"), "nothing is stored for the old key");
    home.run("cache rekey a new");
    assert!(hits("--api-key a,new", "new", 2));
    assert!(!hits("--api-key a,new", "a", 2));
}

#[test]
fn a_key_may_fill_the_disk_but_gives_way_to_a_smaller_holder_whatever_its_salts_and_pins() {
    let home = Home::of(Family::Plain);
    let serve = || home.serve("--api-key small,large --cache-size 6MB");
    let request = |seed| chat(&["", &letters(seed, 600)], 1);
    let server = serve();
    server.signed("small").post(CHAT, &request(0));
    for seed in 1..30 {
        server
            .signed("large")
            .post(CHAT, &with(request(seed), json!({"cache_salt": seed.to_string()})));
    }
    server.signed("large").wait_until_saved();
    assert!(home.cache_bytes() > 4_500_000 && items(&home.json("cache list --prompts")).len() < 25);
    for listed in items(&home.json("cache list --prompts")) {
        home.run(&format!("cache pin {}", listed["id"].as_str().unwrap()));
    }
    server.signed("small").post(CHAT, &request(100));
    server.stop();
    let server = serve();
    assert_eq!(
        [0, 100].map(|seed| cached(&server.signed("small").post(CHAT, &request(seed))) > 600),
        [true; 2]
    );
}

#[test]
fn a_server_without_a_key_gives_up_what_is_stored_once_another_names_a_key() {
    let home = Home::of(Family::Plain);
    let open = home.serve("");
    open.post(CHAT, &chat(&["", "mine"], 1));
    open.wait_until_saved();
    assert_eq!(items(&open.get("/cache")["conversations"]).len(), 1);
    let keyed = home.serve("--api-key a");
    assert_eq!(items(&keyed.signed("a").get("/cache")["conversations"]).len(), 1);
    wait_until("it has a part of its own", || open.get("/cache")["conversations"] == json!([]));
}

#[test]
fn the_key_with_the_most_stored_responses_gives_way_even_if_they_are_one_chain() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("--api-key a,b --cache-size 8MB");
    let create = |key, padding: usize, previous: &Value| {
        let unread =
            json!({"type": "web_search_call", "padding": letters(padding as u64, padding)});
        let request = json!({"input": [unread, say("user", "go")], "max_output_tokens": 1, "previous_response_id": previous});
        server.signed(key).post(RESPONSES, &request)
    };
    let first = create("a", 800_000, &Value::Null);
    create("a", 1, &first["id"]);
    let own: Vec<_> = (0..8).map(|at| create("b", 30_000 + at, &Value::Null)).collect();
    for response in own {
        assert_eq!(
            server.signed("b").get(&format!("{RESPONSES}/{}", response["id"].as_str().unwrap())),
            response
        );
    }
}
