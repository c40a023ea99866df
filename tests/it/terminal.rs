//! `run`, `launch`, `ps`, `stop` and `show`, with a server and without.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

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
        let (seen, log) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        parts.iter().for_each(|part| assert_has(&seen, part));
        assert_has(&log, &format!("too small for {agent}"));
        assert!(seen.ends_with("-p hello\n") && output.status.code() == Some(7));
        assert_eq!(seen.contains("ANTHROPIC_API_KEY"), agent != "claude");
    }
}
