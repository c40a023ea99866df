//! scripts/gpu-check and scripts/random-model, which test a card on a machine without a network.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::card::{MODULE, Panel};
use crate::support::*;

/// A script, in the home's folder and with its variables.
fn script(home: &Home, name: &str, arguments: &str) -> (bool, String) {
    let like = home.command("list");
    let mut script = Command::new(format!("{}/scripts/{name}", env!("CARGO_MANIFEST_DIR")));
    script.args(arguments.split_whitespace()).current_dir(home.path(""));
    script.envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = script.output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn it_passes_and_measures_a_sound_card_and_reports_a_faulty_one() {
    let home = Home::new().with_cards(&[256]);
    assert!(script(&home, "random-model", "tiny.gguf --shape tiny").0);
    let check = |more: &str| {
        let binary = env!("CARGO_BIN_EXE_longwick");
        script(&home, "gpu-check", &format!("tiny.gguf --binary {binary} --depth 256 {more}"))
    };
    let on_card = format!("--backend-module {} --threads 1", *MODULE);

    let (has_passed, report) = check(&on_card);
    assert!(
        has_passed && report.starts_with("```") && report.matches("ok: ").count() == 4,
        "{report}"
    );
    for part in
        ["SIM0 (simulated card)", "% of the bandwidth", "over 224 tokens", "a pause of", "GB/s: "]
    {
        assert_has(&report, part);
    }
    assert!(!report.contains(home.path("").to_str().unwrap()), "{report}");

    home.card(0).set(Panel::ReturnsNan, 1);
    let (has_passed, report) = check(&on_card);
    assert!(!has_passed && report.contains("FAILED") && report.contains("not numbers"), "{report}");
}

/// Whether `gpu-check --full` passes in a rehearsal, and its report.
fn rehearse(home: &Home, more: &str) -> (bool, String) {
    let binary = env!("CARGO_BIN_EXE_longwick");
    let module = &*MODULE;
    // The other tests take much of the machine's time.
    let flags = "--full --rehearse --folder results --time-factor 10 --threads 1";
    script(
        home,
        "gpu-check",
        &format!("{flags} --binary {binary} --backend-module {module} {more}"),
    )
}

#[test]
fn a_rehearsal_of_the_full_run_passes() {
    let home = Home::new().with_cards(&[256]);
    // longwick takes llama-server's flags, so it can be its own peer.
    let binary = env!("CARGO_BIN_EXE_longwick");
    home.write("peer", format!("#!/bin/sh\nexec {binary} serve --threads 1 \"$@\"\n"));
    std::fs::set_permissions(home.path("peer"), Permissions::from_mode(0o755)).unwrap();

    let (has_passed, report) = rehearse(&home, "--peer ./peer");
    assert!(has_passed && !report.contains("skipped") && !report.contains("not run"), "{report}");
    for part in [
        "SIM0 (simulated card)",
        "wrong tokens",
        "whisper",
        "by the driver",
        "experts are in RAM",
        "without the cache",
        "hits",
        "right 70%",
        "bases a second",
        "outside_us",
        "times as fast",
    ] {
        assert_has(&report, part);
    }
    assert!(!report.contains(home.path("").to_str().unwrap()), "{report}");
}

#[test]
fn the_full_run_carries_on_with_the_same_card_and_fails_a_faulty_one() {
    let home = Home::new().with_cards(&[256]);
    let (has_passed, report) = rehearse(&home, "--only plain,race");
    assert!(has_passed, "{report}");
    for line in ["plain          ok", "kinds          not run", "race           skipped"] {
        assert_has(&report, line);
    }

    // The part that has a result is not run again, or it would fail too.
    home.card(0).set(Panel::ReturnsNan, 1);
    let (has_passed, report) = rehearse(&home, "--only plain,window");
    assert!(!has_passed && !report.contains(home.path("").to_str().unwrap()), "{report}");
    for line in ["plain          ok", "window         FAILED", "not numbers"] {
        assert_has(&report, line);
    }
    assert_has(&rehearse(&home, "--only plain --anew").1, "plain          FAILED");

    let with_another_card = home.with_cards(&[512]);
    assert_has(&rehearse(&with_another_card, "--only race").1, "plain          not run");
}
