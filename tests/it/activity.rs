//! What the dashboard reads and does: `/activity`, `/served` and `/sweep`.

use crate::support::*;

fn sweep_when(server: &Server, what: &str, is_so: impl Fn(&Value) -> bool) -> Value {
    wait_until(what, || is_so(&server.get("/sweep")));
    server.get("/sweep")
}

#[test]
fn each_failure_is_listed_once_in_its_order_and_none_without_the_key() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    server.post(COMPLETIONS, &json!({"prompt": "a"}));
    server.refusal(COMPLETIONS, &json!({"prompt": [1 << 30]}), 400);
    server.try_post("/api/chat", &json!({"messages": 1}));
    server.get("/absent");
    let activity = server.get("/activity");
    let listed =
        items(&activity["failures"]).iter().map(|it| json!([it["order"], it["model"], it["code"]]));
    assert_eq!(
        listed.collect::<Value>(),
        json!([[3, null, "invalid_request"], [2, "tiny", "invalid_request"]])
    );
    assert_eq!(activity["requests"][0]["order"], 1);
    server.post("/v1/embeddings", &json!({"input": ["a", "bc"]}));
    assert_eq!(server.latest_usage()["prompt_tokens"], 3);
    // One token says nothing of the model's speed.
    assert_eq!(activity["saved"], json!({"tokens": 0, "ms": null}));

    let locked = home.serve("--api-key sesame");
    locked.refusal(CHAT, &json!({}), 401);
    let mut activity = locked.get_with("/activity", &[("x-api-key", "sesame")]);
    assert_eq!(activity.body_mut().read_json::<Value>().unwrap()["failures"], json!([]));
    let statuses = ["/dashboard/main.js", "/dashboard/mod.rs", "/served", "/sweep"]
        .map(|path| locked.get_with(path, &[]).status().as_u16());
    assert_eq!(statuses, [200, 401, 401, 401]);
}

#[test]
fn a_sweep_has_the_model_to_itself_and_requests_wait_for_it() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("--ctx-size 100000");
    server.post("/sweep", &json!({"depth": 100, "gen_tokens": 2}));
    let sweep = sweep_when(&server, "it ends", |sweep| sweep["state"] != "running");
    let depths: Value = items(&sweep["rows"]).iter().map(|row| row["ctx_tokens"].clone()).collect();
    assert_eq!(
        (&sweep["state"], depths),
        (&json!("finished"), json!([13, 26, 39, 52, 65, 78, 91, 100]))
    );
    let own = home.json("serve tiny.gguf --bench-ctx 100 --gen-tokens 2 --threads 1");
    assert_eq!(sweep["rows"][7]["kvcache_bytes"], own["rows"][0]["kvcache_bytes"]);

    let start_a_long_one = || {
        server.post("/sweep", &json!({"depth": 100_000, "gen_tokens": 4096}));
        sweep_when(&server, "it measures", |sweep| sweep["frontiers"] != json!([]));
    };
    start_a_long_one();
    assert_eq!(server.refusal("/sweep", &json!({}), 409)["code"], "conflict");
    assert_eq!(server.get("/served")["models"][0]["state"], "sweeping");
    std::thread::scope(|scope| {
        scope.spawn(|| server.post(COMPLETIONS, &json!({"prompt": "a"})));
        wait_until("it waits", || server.get("/served")["models"][0]["requests"] == 1);
        assert_eq!((server.worker_pids().len(), server.ledger()), (1, Value::Null));
        server.delete("/sweep");
    });
    assert_eq!(server.get("/activity")["requests"][0]["held_by"], "sweep");
    assert_eq!(
        (server.worker_pids().len(), &server.get("/sweep")["state"]),
        (1, &json!("stopped"))
    );

    start_a_long_one();
    server.kill_workers();
    let sweep = sweep_when(&server, "it fails", |sweep| sweep["state"] == "failed");
    assert_has(&sweep["error"].to_string(), "SIGKILL");

    start_a_long_one();
    let pid = server.worker_pids()[0];
    server.stop();
    wait_until("the sweep has ended with its server", || status_kib(pid, "VmRSS:").is_none());
}

#[test]
fn a_request_waits_for_an_unload_that_was_given_up_half_way() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    server.signal_workers("STOP");
    server.post("/sweep", &json!({"depth": 100, "gen_tokens": 2}));
    assert_eq!(server.get("/served")["models"][0]["state"], "sweeping");
    server.delete("/sweep");
    sweep_when(&server, "it is stopped", |sweep| sweep["state"] == "stopped");
    std::thread::scope(|scope| {
        let reply = scope.spawn(|| server.post(CHAT, &chat(&["a", "b"], 2)));
        wait_until("it waits", || {
            reply.is_finished() || server.get("/served")["models"][0]["requests"] == 1
        });
        server.signal_workers("CONT");
        assert_eq!(content(&reply.join().unwrap()).len(), 2);
    });
}

#[test]
fn one_id_joins_a_reply_or_a_refusal_to_its_line_in_the_log() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    let id_of = |body: &str| {
        let mut response = server.send(CHAT, body);
        let id = response.headers()["x-request-id"].to_str().unwrap().to_owned();
        (id, response.body_mut().read_to_string().unwrap())
    };
    let (answered, reply) = id_of(&chat(&["", "a"], 2).to_string());
    assert_has(&reply, &format!("\"chatcmpl-{answered}"));
    let (refused, _) = id_of("{}");
    let log = server.stop();
    assert_has(&log, &format!("request {answered}: "));
    assert_has(&log, &format!("request{{id={refused}}}: refused POST"));
}

#[test]
fn the_time_saved_is_given_only_if_the_speed_of_each_model_that_reused_is_known() {
    let home = Home::with(&Tiny::thin());
    Tiny { seed: 2, ..Tiny::thin() }.write(&home.path("other.gguf"));
    let saved = |server: &Server, model: &str, seed| {
        server.post(
            COMPLETIONS,
            &json!({"model": model, "prompt": letters(seed, 600), "max_tokens": 1}),
        );
        server.get("/activity")["saved"]["ms"].is_number()
    };
    let server = Server::start(&home, "tiny.gguf other.gguf");
    saved(&server, "tiny", 0);
    server.stop();
    let server = Server::start(&home, "tiny.gguf other.gguf");
    let asked = [("other", 0), ("other", 0), ("tiny", 0), ("tiny", 1)];
    assert_eq!(asked.map(|(model, seed)| saved(&server, model, seed)), [false, true, false, true]);
}

#[test]
fn a_prompt_that_gets_no_share_of_a_step_has_waited_for_the_others() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("--ubatch-size 64");
    let prompts = [0, 1, 2].map(|seed| letters(seed, 600));
    server.post(COMPLETIONS, &json!({"prompt": prompts, "max_tokens": 1}));
    let activity = server.get("/activity");
    let has_waited =
        |request: &&Value| request["usage"]["figures"]["behind_prompts_ms"].as_f64() > Some(0.0);
    assert_eq!(items(&activity["requests"]).iter().filter(has_waited).count(), 2);
}
