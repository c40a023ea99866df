//! The two tiers of KV, and `longwick oracle` on a tiny model of each architecture.

use crate::support::*;

/// One for each class of memory in the fast tier.
const OF_EACH_CLASS: [&str; 6] = ["qwen3moe", "gemma3", "mamba2", "qwen35", "lfm2", "qwen4exp"];
/// These models are in single precision, so a few wrong rows among hundreds show.
const TOLERANCE: f64 = 0.02;

fn home(machine: Machine, architecture: &str) -> Home {
    let home = machine.of(Family::Plain);
    architectures::write(architecture, toml::Table::new(), &home.path("tiny.gguf"));
    home
}

/// Returns the tier, and after what the model was asked.
#[track_caller]
fn consult(home: &Home, flags: &str) -> (String, String) {
    let rows = home.json(&format!("oracle tiny.gguf --threads 1 --ctx-size 2048 {flags}"));
    for row in items(&rows) {
        assert!(row["difference"].as_f64().unwrap() < TOLERANCE, "{flags}: {rows:#}");
    }
    let after: Vec<_> = items(&rows).iter().map(|row| row["after"].as_str().unwrap()).collect();
    (rows[0]["tier"].as_str().unwrap().into(), after.join("; "))
}

/// The names under this heading of the manual's page.
fn listed(tier: &str) -> Vec<&'static str> {
    let page = include_str!("../../docs/architectures.md");
    let section = page.split(&format!("### In the {tier} tier")).nth(1).unwrap();
    section.split('#').next().unwrap().split('`').skip(1).step_by(2).collect()
}

#[test]
fn every_architecture_passes_in_the_tier_that_the_manual_gives() {
    let chosen = match std::env::var("LONGWICK_ARCHITECTURES") {
        Ok(names) => names.split_whitespace().map(String::from).collect(),
        Err(_) => architectures::all(),
    };
    for architecture in chosen {
        println!("{architecture}");
        let home = home(Machine::Cpu, &architecture);
        if let Ok(folder) = std::env::var("LONGWICK_KEEP_MODELS") {
            std::fs::copy(home.path("tiny.gguf"), format!("{folder}/{architecture}.gguf")).unwrap();
        }
        let (tier, after) = consult(&home, "");
        println!("  {tier}: {after}");
        assert!(
            listed(&tier).contains(&&architecture[..]),
            "the manual lacks it in the {tier} tier"
        );
    }
}

#[test]
fn the_manual_lists_every_architecture_once() {
    let mut all = architectures::all();
    all.push("evo2".into());
    all.sort();
    let mut listed_ones = [listed("fast"), listed("base")].concat();
    listed_ones.sort_unstable();
    assert_eq!(listed_ones, all);
    let fast = include_str!("../../src/shared/llama/fast_tier.txt");
    assert_eq!(listed("fast"), fast.lines().collect::<Vec<_>>());
}

#[test]
fn the_fast_classes_pass_on_a_card_without_flash_attention_and_in_the_base_tier() {
    for architecture in OF_EACH_CLASS {
        println!("{architecture}");
        let home = home(Machine::OneCard, architecture);
        for flags in ["", "--flash-attn off"] {
            let (tier, after) = consult(&home, flags);
            assert_eq!(tier, "fast");
            assert_eq!(after.contains("packing"), !["mamba2", "qwen4exp"].contains(&architecture));
            assert_has(&after, "a rollback of a draft");
        }
        assert_eq!(consult(&home, "--kv-tier base").0, "base");
    }
}

#[test]
fn either_tier_batches_grows_and_resumes_from_disk_with_the_same_replies() {
    for (machine, architecture, flags, tier) in [
        (Machine::OneCard, "qwen3", "--kv-tier base", "base"),
        (Machine::Cpu, "deepseek32", "", "base"),
        (Machine::OneCard, "qwen4exp", "--draft-length 3", "fast"),
    ] {
        let home = machine.of(Family::Plain);
        // Rounding differs with a batch's shape, and would decide which cells an indexer picks.
        let picks_all = toml::toml! { "attention.indexer.top_k" = 1024 };
        architectures::write(architecture, picks_all, &home.path("tiny.gguf"));
        let request = |seed| chat(&["", &letters(seed, 300)], 20);
        let plain = home.serve("--cache-size 0 --parallel 1 --speculate off --kv-reserve 1024");
        let expected = [0, 1, 2].map(|seed| plain.post(CHAT, &request(seed)));
        for is_restart in [false, true] {
            let server = home.serve(&format!("{flags} --kv-reserve 256"));
            let replies = at_once(0..3, |seed| server.post(CHAT, &request(seed)));
            for (reply, expected) in replies.iter().zip(&expected) {
                plain.assert_equivalent(reply, expected);
                assert_eq!(cached(reply) > 300, is_restart, "{architecture}");
            }
            let log = server.stop();
            assert_has(&log, &format!("the KV is in the {tier} tier"));
            assert!(!log.contains("WARN"), "{log}");
        }
    }
}

#[test]
fn the_tiers_keep_their_stored_prompts_apart() {
    let home = Home::of(Family::Plain);
    let reused = |flags| {
        let server = home.serve(flags);
        let reply = server.post(CHAT, &chat(&["", &letters(0, 300)], 2));
        assert!(!server.stop().contains("WARN"));
        cached(&reply) > 300
    };
    assert_eq!(
        ["", "--kv-tier base", "--kv-tier base", ""].map(reused),
        [false, false, true, true]
    );
}

#[test]
fn doctor_and_the_log_say_what_an_architecture_cannot_have() {
    assert_has(&Home::of(Family::Plain).run("doctor tiny.gguf"), "KV tier        fast");
    let unknown_memory = home(Machine::Cpu, "deepseek32");
    assert_has(&unknown_memory.run("doctor tiny.gguf"), "base, since deepseek32 has not passed");
    assert_eq!(home(Machine::Cpu, "minimax-m3").json("plan tiny.gguf")["parallel"], 1);
    assert_has(&home(Machine::Cpu, "rwkv7").serve("").stop(), "cannot be rolled back");
}
