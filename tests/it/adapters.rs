//! LoRA adapters over one copy of the weights.

use crate::support::companions::write_adapter;
use crate::support::*;

on_each_machine!(interleaved_requests_match_the_merged_models_and_share_no_kv);

fn interleaved_requests_match_the_merged_models_and_share_no_kv(machine: Machine) {
    let base = Tiny::of(Family::Plain);
    let home = machine.with(&base);
    let request = chat(&[&letters(0, 600), "a"], 24);
    write_adapter(&base, 1, &home.path("one.gguf"));
    write_adapter(&base, 2, &home.path("second.gguf"));
    let serve = || home.serve("--lora one.gguf --lora two=second.gguf");
    let names = ["tiny", "one", "two"];
    let server = serve();
    let ask =
        |server: &Server, name| server.post(CHAT, &with(request.clone(), json!({"model": name})));
    let replies = at_once(names, |name| ask(&server, name));
    let listed = server.get("/v1/models");
    assert_eq!(items(&listed["data"]).iter().map(|model| &model["id"]).collect::<Vec<_>>(), names);
    assert_eq!(server.worker_pids().len(), 1);
    server.stop();

    let restarted = serve();
    for ((name, merged), reply) in names.into_iter().zip([None, Some(1), Some(2)]).zip(&replies) {
        assert_eq!((&reply["model"], cached(reply)), (&json!(name), 0));
        let alone = Home::with(&Tiny { merged, ..base.clone() });
        part_only_at_a_tie(0.03, reply, &alone.serve("").post(CHAT, &request));
        let resumed = ask(&restarted, name);
        assert_eq!(cached(&resumed), prompt_tokens(reply) - 1);
        part_only_at_a_tie(TOLERANCE, &resumed, reply);
    }
    let first = |at: usize| {
        replies[at]["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap()
    };
    assert!((first(0) - first(1)).abs() > 0.06 && (first(1) - first(2)).abs() > 0.06);
}

#[test]
fn an_entry_has_adapters_and_one_for_another_model_is_refused() {
    let base = Tiny::of(Family::Plain);
    let home = Home::of(Family::Plain);
    write_adapter(&base, 1, &home.path("one.gguf"));
    write_adapter(&Tiny { width: 64, ..base }, 1, &home.path("narrow.gguf"));
    home.write(
        "models.toml",
        "[[model]]\nname = \"m\"\npath = \"tiny.gguf\"\nlora = [\"poet=~/one.gguf\"]\n",
    );
    assert_eq!(
        Server::start(&home, "").post(CHAT, &with(chat(&["", "a"], 1), json!({"model": "Poet"})))["model"],
        "poet"
    );
    assert_has(
        &home.fail("serve tiny.gguf --port 0 --lora narrow.gguf"),
        "cannot use the adapter narrow.gguf",
    );
    assert_has(
        &home.fail("serve tiny.gguf --port 0 --lora tiny=one.gguf"),
        "the name tiny is taken",
    );
}

#[test]
fn a_lone_adapter_applies_unless_it_was_given_a_name() {
    let base = Tiny::of(Family::Plain);
    let home = Home::with(&base);
    write_adapter(&base, 1, &home.path("one.gguf"));
    let request = chat(&["", "a"], 8);
    for (flag, merged) in [("one.gguf", Some(1)), ("poet=one.gguf", None)] {
        let reply = home.serve(&format!("--lora {flag}")).post(CHAT, &request);
        let alone = Home::with(&Tiny { merged, ..base.clone() });
        part_only_at_a_tie(0.03, &reply, &alone.serve("").post(CHAT, &request));
    }
}
