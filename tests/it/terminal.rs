//! `run`, `launch`, `ps`, `stop` and `show`, with a server and without.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use crate::support::companions::{Sight, write_projector};
use crate::support::*;

fn prompt_lengths(server: &Server) -> Vec<u64> {
    items(&server.get("/activity")["requests"])
        .iter()
        .map(|request| number(&request["usage"]["prompt_tokens"]))
        .collect()
}

#[test]
fn run_reads_a_pipe_and_a_prompt_and_uses_the_server_that_has_the_model() {
    let home = Home::with(&Tiny::reciting("Read."));
    let server = home.serve("--alias other");
    assert_eq!(home.run("run tiny.gguf which one"), "Read.\n");
    let mut run = home
        .command("run other which one")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    run.stdin.take().unwrap().write_all("\u{feff}some\r\ntext\r\n".as_bytes()).unwrap();
    assert!(run.wait().unwrap().success());
    let lengths = prompt_lengths(&server);
    assert_eq!(lengths[0].abs_diff(lengths[1]), "some\ntext\n\n".len() as u64);

    // Neither another context nor another file of that name is the server's model.
    home.run("run tiny.gguf hi -c 512 -t 1");
    home.write("copy/tiny.gguf", Tiny::reciting("Copied.").bytes());
    assert_eq!(home.run("run copy/tiny.gguf hi -t 1"), "Copied.\n");
    assert_eq!(prompt_lengths(&server).len(), 2);
}

#[test]
fn ps_stop_and_show_find_the_server_while_it_lives() {
    let home = Home::of(Family::Plain);
    let server = home.serve("-c 1024 --api-key sesame");
    assert_has(&home.fail("ps"), "give --api-key");
    let loaded = home.json("ps --api-key sesame");
    assert_eq!(
        (&loaded[0]["name"], &loaded[0]["ctx_size"], &loaded[0]["server"]),
        (&json!("tiny"), &json!(1024), &json!(server.url))
    );
    let shown = Home::new().json(&format!("show tiny --url {} --api-key sesame", server.url));
    assert_eq!(
        (&shown["ctx_size"], &shown["quant"], &shown["template"]),
        (&json!(1024), &json!("F16"), &json!(vocab::TEMPLATE))
    );

    assert_has(&home.fail("stop tine --api-key sesame"), "did you mean tiny?");
    home.run("stop tiny --api-key sesame");
    assert!(server.worker_pids().is_empty() && home.json("ps --api-key sesame") == json!([]));
    drop(server);
    assert_has(&home.fail("ps"), "no server is running");
    assert_eq!(home.json("show tiny.gguf")["ctx_size"], 65_536);
}

#[test]
fn launch_gives_each_agent_the_server_the_model_and_its_context() {
    let home = Home::of(Family::Plain);
    let path = home.path("bin").display().to_string();
    let home = home.set("PATH", &format!("{path}:/usr/bin:/bin")).set("ANTHROPIC_API_KEY", "real");
    assert_has(&home.fail("launch codex tiny.gguf"), "codex is not installed");
    let server = home.serve("-c 4096");
    let expected = [
        ("claude", [format!("ANTHROPIC_BASE_URL={}\n", server.url), "CONTEXT_TOKENS=4096".into()]),
        ("codex", [format!("base_url=\"{}/v1\"", server.url), "model_context_window=4096".into()]),
        (
            "opencode",
            [format!("\"{}/v1\"", server.url), r#""tiny":{"limit":{"context":4096"#.into()],
        ),
    ];
    for (agent, parts) in expected {
        home.write(&format!("bin/{agent}"), "#!/bin/sh\nenv\necho \"$@\"\nexit 7\n");
        fs::set_permissions(home.path(&format!("bin/{agent}")), fs::Permissions::from_mode(0o755))
            .unwrap();
        let output = home.command(&format!("launch {agent} -- -p hello")).output().unwrap();
        let seen = String::from_utf8_lossy(&output.stdout);
        let log = String::from_utf8_lossy(&output.stderr);
        parts.iter().for_each(|part| assert_has(&seen, part));
        assert_has(&log, &format!("too small for {agent}"));
        assert!(seen.ends_with("-p hello\n") && output.status.code() == Some(7));
        assert_eq!(seen.contains("ANTHROPIC_API_KEY"), agent != "claude");
    }
}

/// What an agent that prints its environment, its arguments and any file among them is given.
fn launched(home: &Home, arguments: &str) -> String {
    let agent = home.path(&format!("bin/{}", arguments.split(' ').next().unwrap()));
    let script =
        "#!/bin/sh\nenv\necho \"$@\"\nfor file; do [ ! -f \"$file\" ] || cat \"$file\"; done\n";
    home.write(agent.to_str().unwrap(), script);
    fs::set_permissions(&agent, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:/usr/bin:/bin", home.path("bin").display());
    let output = home.command(&format!("launch {arguments}")).env("PATH", path).output().unwrap();
    [output.stderr, output.stdout].map(|text| String::from_utf8(text).unwrap()).concat()
}

#[test]
fn launch_lets_no_proxy_or_setting_of_the_users_divert_an_agents_requests() {
    let home = Home::of(Family::Plain)
        .set("HTTP_PROXY", "http://127.0.0.1:9")
        .set("no_proxy", "intranet")
        .set("NO_PROXY", "");
    let home = home.set("CLAUDE_CODE_USE_MANTLE", "1");
    let server = home.serve("-c 32768 --api-key sesame");
    for agent in ["claude", "codex", "opencode"] {
        let seen = launched(&home, &format!("{agent} --api-key sesame"));
        ["NO_PROXY", "no_proxy"]
            .iter()
            .for_each(|name| assert_has(&seen, &format!("{name}=intranet,127.0.0.1\n")));
    }
    home.write(
        "own.json",
        "\u{feff}{\"theme\": \"dark\",\r\n \"env\": {\"ANTHROPIC_BASE_URL\": \"elsewhere\"}}",
    );
    let seen = launched(&home, "claude --api-key sesame -- --settings own.json -p hello");
    let (before, settings) = seen.rsplit_once('\n').unwrap();
    let settings: Value = serde_json::from_str(settings).unwrap();
    let variables = ["ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_USE_MANTLE"];
    assert_eq!(variables.map(|name| &settings["env"][name]), [&server.url[..], "sesame", ""]);
    assert_eq!(settings["theme"], "dark");
    let arguments: Vec<_> = before.lines().last().unwrap().split(' ').collect();
    assert_eq!((arguments[0], arguments.len()), ("--exclude-dynamic-system-prompt-sections", 5));
    assert!(!std::path::Path::new(arguments[2]).exists() && !before.contains("USE_MANTLE"));
}

#[test]
fn launch_says_what_context_claude_code_needs_and_leaves_the_users_longest_reply() {
    let home = Home::of(Family::Plain);
    let seen = launched(&home, "claude tiny.gguf -t 1 -c 32768");
    ["it needs 49152 or more", "CLAUDE_CODE_MAX_OUTPUT_TOKENS=4096\n"]
        .iter()
        .for_each(|part| assert_has(&seen, part));
    assert!(!launched(&home, "claude tiny.gguf -t 1 -c 49152").contains("too small"));
    let seen = launched(
        &home.set("CLAUDE_CODE_MAX_OUTPUT_TOKENS", "16000"),
        "claude tiny.gguf -t 1 -c 49152",
    );
    ["it needs 59392 or more", "CLAUDE_CODE_MAX_OUTPUT_TOKENS=16000\n"]
        .iter()
        .for_each(|part| assert_has(&seen, part));
}

#[test]
fn launch_tells_opencode_whether_the_model_sees() {
    let model = Tiny::of(Family::Plain);
    let home = Home::with(&model);
    write_projector(&model, Sight::Gemma, &home.path("mmproj.gguf"));
    assert_has(&launched(&home, "opencode tiny.gguf -t 1"), r#""input":["text"]"#);
    let seeing = launched(&home, "opencode tiny.gguf -t 1 --mmproj mmproj.gguf");
    assert_has(&seeing, r#""input":["text","image"]"#);
}

#[test]
fn launch_takes_the_only_served_model_that_can_answer() {
    let home = Home::of(Family::Plain);
    Tiny::encoder().write(&home.path("embedder.gguf"));
    let _server = Server::start(&home, "embedder.gguf tiny.gguf");
    assert_has(&launched(&home, "claude"), "ANTHROPIC_MODEL=tiny");
}
