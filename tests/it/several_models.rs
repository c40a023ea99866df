//! Models that are loaded by request and unloaded for room or when idle.

use std::io::Write;
use std::net::TcpStream;

use crate::support::hub::Hub;
use crate::support::*;

fn three_models() -> Home {
    let home = Home::new();
    for (name, seed) in [("a.gguf", 1), ("b.gguf", 2), ("c.gguf", 3)] {
        Tiny { seed, ..Tiny::of(Family::Plain) }.write(&home.path(name));
    }
    home
}

fn loaded(server: &Server) -> String {
    items(&server.get("/api/ps")["models"])
        .iter()
        .map(|model| model["name"].as_str().unwrap())
        .collect()
}

fn request(model: &str) -> Value {
    with(chat(&["", &letters(0, 200)], 8), json!({"model": model}))
}

#[test]
fn the_least_recently_used_makes_room_and_resumes_from_the_cache() {
    let home = three_models();
    let each = number(&home.json("plan a.gguf --ctx-size 512")["devices"][0]["total_bytes"]);
    let server = Server::start(
        &home,
        &format!("a.gguf b.gguf c.gguf --ctx-size 512 --ram-budget {}", each * 5 / 2),
    );
    assert_eq!(loaded(&server), "bc");
    let first = server.post(CHAT, &request("B:latest"));
    assert_eq!(first["model"], "b");
    server.post(CHAT, &request("a"));
    assert_eq!(loaded(&server), "ab");
    server.post(CHAT, &request("c"));
    assert_eq!(loaded(&server), "ac");

    let again = server.post(CHAT, &request("b"));
    assert_eq!((cached(&again), content(&again)), (prompt_tokens(&first) - 1, content(&first)));
    assert_eq!(items(&server.get("/kv")["models"]).len(), 2);
    assert_eq!(server.refusal(CHAT, &request("d"), 404)["code"], "model_not_found");

    let names = ["a", "b", "c"].repeat(4);
    let answered = at_once(&names, |name| server.post(CHAT, &request(name))["model"].clone());
    assert_eq!(answered, names);
}

#[test]
fn bare_serve_loads_an_installed_model_on_demand_and_unloads_it_when_idle() {
    let hub = Hub::with([(
        "m-Q4_0.gguf",
        std::fs::read(Home::of(Family::Plain).path("tiny.gguf")).unwrap(),
    )]);
    let home = hub.home();
    home.run("pull owner/repo");
    let server = Server::start(&home, "--unload-after 0.2");
    assert!(server.get("/health")["status"] == "ok" && server.worker_pids().is_empty());
    assert_eq!(server.get("/api/tags")["models"][0]["name"], "owner/repo:q4_0");
    let refusal = server.refusal(CHAT, &request("owner/rep:q4"), 404);
    assert_has(refusal["message"].as_str().unwrap(), "did you mean owner/repo:q4_0?");
    server.post(CHAT, &request("owner/repo"));
    wait_until("it is unloaded", || server.worker_pids().is_empty());
    assert_eq!(
        figures(&server.post(CHAT, &request("hf.co/owner/repo:Q4_0")))["cache_disk_hit"],
        true
    );
}

#[test]
fn a_model_that_can_never_fit_is_refused_before_any_other_is_unloaded() {
    let home = three_models();
    let server = home.serve_capped("a.gguf b.gguf --ctx-size 512 --ram-budget 500MB");
    server.post("/api/generate", &json!({"model": "b", "keep_alive": 0}));
    Tiny { is_hollow: true, width: 4096, feed_forward: 8192, heads: 32, ..Tiny::of(Family::Plain) }
        .write(&home.path("b.gguf"));
    let workers = server.worker_pids();
    assert_has(
        server.refusal(CHAT, &request("b"), 503)["message"].as_str().unwrap(),
        "does not fit",
    );
    assert_eq!((loaded(&server), server.worker_pids()), ("a".into(), workers));
}

#[test]
fn a_load_that_waits_for_room_is_dropped_with_its_last_client() {
    let home = three_models();
    let each = number(&home.json("plan a.gguf --ctx-size 16384")["devices"][0]["total_bytes"]);
    let flags = format!("b.gguf a.gguf --ctx-size 16384 --ram-budget {}", each * 3 / 2);
    let server = Server::start(&home, &flags);
    let mut long = server.stream(CHAT, &with(request("a"), json!({"max_tokens": 1 << 30})));
    long.nth(2).unwrap();
    let body = request("b").to_string();
    let mut client = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    write!(
        client,
        "POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    let state = || server.get("/served")["models"][0].clone();
    wait_until("b has found no room", || {
        state()["requests"] == 1
            && server.worker_pids().len() == 1
            && state()["state"] == "unloaded"
    });
    let unloadings = server.log().matches("unloaded a").count();
    drop(client);
    wait_until("its client has left", || state()["requests"] == 0);
    server.post(CHAT, &request("a"));
    assert_eq!(server.get("/served")["models"][1]["requests"], 1, "the long reply has ended");
    drop(long);
    assert_eq!(
        (loaded(&server), server.stop().matches("unloaded a").count()),
        ("a".into(), unloadings)
    );
}
