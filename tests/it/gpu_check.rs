//! scripts/gpu-check and scripts/random-model, which test a card on a machine without a network.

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
