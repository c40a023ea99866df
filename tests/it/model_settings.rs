//! A model's own settings in models.toml, a server that follows that file, and llama-server's flags.

use crate::support::hub::Hub;
use crate::support::*;

const TWO_ENTRIES: &str = r#"
[[model]]
name = "pirate"
path = "~/tiny.gguf"
aliases = ["gpt-4o"]
system = "Arr."
ctx_size = 1024
max-tokens = 3

[[model]]
name = "clerk"
path = "tiny.gguf"
system = "Next."
ctx_size = 2048
no_mmap = true
"#;

fn contexts(server: &Server) -> Value {
    let listed = server.get("/v1/models");
    items(&listed["data"])
        .iter()
        .map(|model| (model["id"].as_str().unwrap(), model["context_length"].clone()))
        .collect()
}

fn prompt(server: &Server, model: &str, messages: Value) -> String {
    server.post("/apply-template", &json!({"model": model, "messages": messages}))["prompt"]
        .to_string()
}

#[test]
fn two_entries_for_one_file_are_served_side_by_side() {
    let home = Home::of(Family::Plain);
    home.write("models.toml", TWO_ENTRIES);
    let server = Server::start(&home, "");
    assert_eq!(contexts(&server), json!({"pirate": 1024, "clerk": 2048}));
    assert!(server.worker_pids().is_empty());

    assert_has(&prompt(&server, "GPT-4o", json!([say("user", "a")])), "Arr.");
    assert_has(&prompt(&server, "clerk", json!([say("user", "a")])), "Next.");
    assert!(
        !prompt(&server, "clerk", json!([say("system", "b"), say("user", "a")])).contains("Next.")
    );
    let reply = server.post(
        CHAT,
        &json!({"model": "gpt-4o", "messages": [say("user", "a")], "ignore_eos": true}),
    );
    assert_eq!(
        (&reply["model"], &reply["usage"]["completion_tokens"]),
        (&json!("pirate"), &json!(3))
    );
    assert_eq!(server.worker_pids().len(), 2);
    server.wait_for_log("clerk: context: 2048 tokens");

    assert_eq!(home.json("plan pirate")["ctx_size"], 1024);
    assert_eq!(home.json("plan pirate -c 512")["ctx_size"], 512);
}

#[test]
fn a_running_server_follows_the_file_and_outlives_a_broken_one() {
    let home = Home::of(Family::Plain);
    home.write("models.toml", TWO_ENTRIES);
    let server = Server::start(&home, "");
    let ask = |model| prompt(&server, model, json!([say("user", "a")]));
    ask("clerk");
    let clerk = server.worker_pids()[0];
    ask("pirate");

    home.write("models.toml", TWO_ENTRIES.replace("Arr.", "Ahoy.").replace("1024", "768"));
    assert_has(&ask("pirate"), "Ahoy.");
    assert!(server.worker_pids().len() == 2 && server.worker_pids().contains(&clerk));
    home.write("models.toml", TWO_ENTRIES.replace("2048", "\"long\""));
    assert_eq!(contexts(&server), json!({"pirate": 768, "clerk": 2048}));
    server.wait_for_log("line 14: invalid value 'long'");

    home.write("models.toml", TWO_ENTRIES);
    ask("clerk");
    home.write("other.gguf", Tiny::reciting("New.").bytes());
    std::fs::rename(home.path("other.gguf"), home.path("tiny.gguf")).unwrap();
    assert_eq!(
        content(&server.post(CHAT, &json!({"model": "clerk", "messages": [say("user", "a")]}))),
        "New."
    );

    home.write("models.toml", "[[model]]\nname = \"new\"\npath = \"tiny.gguf\"\n");
    assert_eq!(contexts(&server), json!({"new": null}));
    wait_until("those that are gone are unloaded", || server.worker_pids().is_empty());
}

#[test]
fn a_bad_entry_is_refused_by_its_line() {
    let cases = [
        ("path = \"a\"\nctx_sise = 5", "line 4: unknown field `ctx_sise`; did you mean ctx_size"),
        ("path = \"a\"\nmlock = \"yes\"", "must be true or false"),
        ("path = \"a\"\ntop_p = 2", "line 4: top_p: must be from 0 to 1"),
        ("path = \"a\"\nrepo = \"o/r\"", "line 2: `m` needs exactly one of"),
        ("path = \"a\"\naliases = [\"M\"]", "used twice"),
        ("path = \"a", "line 3"),
    ];
    for (fields, cause) in cases {
        let home = Home::new();
        home.write("models.toml", format!("[[model]]\nname = \"m\"\n{fields}\n"));
        assert_has(&home.fail("list"), cause);
    }
}

#[test]
fn a_pulled_model_is_served_at_once() {
    let hub = Hub::with([
        ("m-Q4_0.gguf", Tiny::reciting("Four.").bytes()),
        ("m-Q8_0.gguf", Tiny::reciting("Eight.").bytes()),
    ]);
    let home = hub.home();
    Tiny::reciting("Named.").write(&home.path("tiny.gguf"));
    let server = home.serve("--stop ur --stop .");
    let answer =
        |model| content(&server.post(CHAT, &with(ask("a"), json!({"model": model})))).to_owned();
    home.run("pull owner/repo:q4_0");
    let lines: Vec<_> =
        server.stream("/api/pull", &json!({"model": "hf.co/owner/repo:Q8_0"})).collect();
    assert_eq!(
        (&lines[1]["completed"], &lines[2]["status"]),
        (&lines[1]["total"], &json!("success"))
    );
    assert_eq!(
        ["owner/repo:q4_0", "hf.co/owner/repo:Q8_0", "any"].map(answer),
        ["Four.", "Eight.", "Named"]
    );
    assert_eq!(answer("owner/repo"), "Four.");
    home.run("rm owner/repo:q4_0");
    assert_eq!(contexts(&server), json!({"tiny": 65_536, "owner/repo:q8_0": null}));

    for path in ["tiny.gguf", "./absent", home.path("").to_str().unwrap()] {
        let refusal = server.refusal("/api/pull", &json!({"model": path, "stream": false}), 404);
        assert_has(refusal.as_str().unwrap(), "not a path");
    }
}

#[test]
fn a_line_from_a_model_card_works() {
    let home = Home::of(Family::Plain);
    let line = "-m tiny.gguf -ngl 99 -fa on -ctk q8_0 -ctv q8_0 -np 2 -b 512 -ub 256 --jinja --temp 0.6 --no-mmap -c 1024";
    let server = Server::start(&home, line);
    let shown = server.post("/api/show", &json!({"model": "tiny"}));
    assert_eq!(shown["parameters"], "num_ctx 1024\ntemperature 0.6");
    assert_eq!(
        (&shown["settings"]["kv_type"], &shown["settings"]["parallel"]),
        (&json!("q8_0"), &json!(2))
    );
    assert_eq!(content(&server.post(CHAT, &chat(&["a", "b"], 3))).len(), 3);
    if let Ok(maps) = std::fs::read_to_string(format!("/proc/{}/maps", server.worker_pids()[0])) {
        assert!(!maps.contains("tiny.gguf"));
    }
    assert_eq!(server.stop().matches("--jinja is not needed").count(), 1);
}

#[test]
fn tensors_that_a_pattern_names_stay_in_ram() {
    let home = Home::of(Family::Experts);
    let on_card =
        |flags| home.json(&format!("plan tiny.gguf --vram 8GB {flags}"))["devices"].clone();
    let weights = |devices: Value| {
        items(&devices).iter().map(|device| number(&device["weights_bytes"])).collect::<Vec<_>>()
    };
    assert_eq!(weights(on_card("-ot .ffn_.*_exps.=CPU")), weights(on_card("-cmoe")));
    assert_ne!(weights(on_card("-cmoe")), weights(on_card("")));
}
