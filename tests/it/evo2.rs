//! Evo2: its conversion, its network on each kind of device, and the scoring of variants.

use crate::support::evo2::{Evo2, bases};
use crate::support::hub::Hub;
use crate::support::pytorch::Pickle;
use crate::support::*;

/// From double precision, for weights and KV in half.
const ROUNDING: f64 = 0.02;

fn home(machine: Machine, model: &Evo2) -> Home {
    let home = machine.of(Family::Plain);
    home.write("tiny.pt", model.pickle().bytes());
    home
}

fn serve(home: &Home, flags: &str) -> Server {
    Server::start(home, &format!("tiny.pt:f16 --ctx-size 24000 {flags}"))
}

fn scoring(sequence: &str) -> Value {
    json!({"prompt": sequence, "max_tokens": 0, "echo": true, "logprobs": 0})
}

/// Of each token but the first.
fn logprobs(reply: &Value) -> Vec<f64> {
    let all = items(&reply["choices"][0]["logprobs"]["token_logprobs"]);
    all[1..].iter().map(|logprob| logprob.as_f64().unwrap()).collect()
}

fn tokens(sequence: &str) -> Vec<usize> {
    sequence.bytes().map(usize::from).collect()
}

#[track_caller]
fn assert_near(actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    let gap = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    assert!(gap < tolerance, "a logprob is off by {gap}");
}

/// Only what tells its size.
fn of_size(width: usize, inner: usize, layers: usize) -> Vec<u8> {
    let mut pickle = Pickle::default();
    pickle.tensor("blocks.0.mlp.l1.weight", &[inner, width], &[0.0]);
    pickle.tensor(&format!("blocks.{}.inner_mha_cls.Wqkv.weight", layers - 1), &[1], &[0.0]);
    pickle.bytes()
}

#[test]
fn it_scores_as_its_definition_does_at_once_in_chunks_and_token_by_token() {
    let model = Evo2::new();
    let sequence = bases(0, 300);
    let expected = model.logprobs(&tokens(&sequence), 1.0);
    let homes = [
        home(Machine::Cpu, &model),
        home(Machine::Cpu, &model).set("LONGWICK_CPU_KERNELS", "ggml"),
        home(Machine::OneCard, &model),
        home(Machine::TwoCards, &model),
    ];
    for home in &homes {
        for pass in [512, 45, 1] {
            let server = serve(
                home,
                &format!("--ubatch-size {pass} --batch-size {pass} --parallel 1 --cache-size 0"),
            );
            let reply = server.post(COMPLETIONS, &scoring(&sequence));
            assert_near(&logprobs(&reply), &expected, ROUNDING);
            assert_eq!(figures(&reply)["max_prefill_chunk_tokens"], pass.min(299));
        }
    }
    let split = serve(&homes[2], "--gpu-layers 3 --rope-scale 8");
    let scaled = model.logprobs(&tokens(&sequence), 8.0);
    assert_near(&logprobs(&split.post(COMPLETIONS, &scoring(&sequence))), &scaled, ROUNDING);
}

#[test]
fn replies_that_share_their_steps_are_each_what_the_definition_gives() {
    let model = Evo2::new();
    for machine in [Machine::Cpu, Machine::OneCard] {
        let home = home(machine, &model);
        let server = serve(&home, "--parallel 6");
        // They begin and end at different steps, so their states have to be gathered.
        let replies = at_once(0..9, |seed| {
            let prompt = bases(seed % 7, 20 + 17 * seed as usize);
            let more =
                json!({"logprobs": 0, "return_token_ids": true, "ignore_eos": true, "seed": seed});
            let request = json!({"prompt": prompt, "max_tokens": 150 - 13 * seed});
            (prompt, server.post(COMPLETIONS, &with(request, more)))
        });
        for (prompt, reply) in &replies {
            let written =
                items(&reply["choices"][0]["token_ids"]).iter().map(|id| number(id) as usize);
            let expected = model.logprobs(&[tokens(prompt), written.collect()].concat(), 1.0);
            assert_near(&logprobs(reply), &expected[prompt.len()..], ROUNDING);
        }
        let widths =
            replies.iter().map(|(_, reply)| number(&figures(reply)["physical_execution_width"]));
        assert!(widths.max() > Some(1));
        let log = server.stop();
        assert!(!log.contains("WARN"), "{log}");
    }
}

#[test]
fn activations_beyond_half_precision_do_no_harm() {
    let mut model = Evo2::new();
    for name in ["blocks.2.projections.weight", "blocks.3.mlp.l1.weight", "blocks.3.mlp.l2.weight"]
    {
        model.scale(name, 1e3);
    }
    let sequence = bases(1, 100);
    let home = home(Machine::Cpu, &model);
    let reply = serve(&home, "").post(COMPLETIONS, &scoring(&sequence));
    assert_near(&logprobs(&reply), &model.logprobs(&tokens(&sequence), 1.0), ROUNDING);
}

#[test]
fn it_passes_the_oracle_in_both_tiers_and_its_state_does_not_grow() {
    let model = Evo2::new();
    for (machine, tier) in
        [(Machine::Cpu, "fast"), (Machine::OneCard, "fast"), (Machine::Cpu, "base")]
    {
        let home = home(machine, &model);
        let rows = home.json(&format!("oracle tiny.pt:f16 --ctx-size 2048 --kv-tier {tier}"));
        for row in items(&rows) {
            assert!(row["tier"] == tier && row["difference"].as_f64().unwrap() < 0.02, "{rows:#}");
        }
    }
    let home = home(Machine::Cpu, &model);
    let server = serve(&home, "");
    let bytes = [1000, 3000].map(|length| {
        number(&figures(&server.post(COMPLETIONS, &scoring(&bases(length, length as usize))))["kv_bytes"])
    });
    // The one attention layer has a key and a value of 256 halves.
    assert_within(0.03, bytes[1] - bytes[0], 2000 * 1024);
}

#[test]
fn after_a_restart_a_variant_is_computed_only_from_the_checkpoint_before_it() {
    let home = home(Machine::Cpu, &Evo2::new());
    let genome = bases(3, 20_000);
    let variant =
        |at: usize, base: &str| scoring(&[&genome[..at], base, &genome[at + 1..]].concat());
    let after_a_restart = |request: &Value| {
        let server = serve(&home, "");
        let reply = server.post(COMPLETIONS, request);
        let computed = number(&server.ledger()["prefilled_tokens"]);
        server.stop();
        (logprobs(&reply), computed)
    };
    let (reference, computed) = after_a_restart(&scoring(&genome));
    assert_eq!(computed, 20_000);
    let (scores, computed) = after_a_restart(&variant(19_900, "N"));
    assert_eq!(computed, 20_000 - 19 * 1024);
    assert_eq!(scores[..19 * 1024], reference[..19 * 1024]);
    let afresh = serve(&home, "--cache-size 0").post(COMPLETIONS, &variant(19_900, "N"));
    assert_near(&scores, &logprobs(&afresh), 0.003);
    // The first variant has left a checkpoint where it parts from the genome.
    assert_eq!(after_a_restart(&variant(19_900, "R")).1, 101);
    assert_eq!(after_a_restart(&scoring(&genome)), (reference, 1));
}

#[test]
fn every_quant_takes_what_its_plan_said_and_is_served_once_the_file_is_gone() {
    let model = Evo2::new();
    let sequence = bases(4, 200);
    let mean = |all: &[f64]| all.iter().sum::<f64>() / all.len() as f64;
    let expected = mean(&model.logprobs(&tokens(&sequence), 1.0));
    let home = home(Machine::Cpu, &model);
    for quant in ["", ":q4_0", ":Q4_K_M"] {
        let plan = || {
            home.json(&format!("plan tiny.pt{quant} --ctx-size 1024"))["devices"][0]["weights_bytes"].clone()
        };
        let foreseen = plan();
        let server = Server::start(&home, &format!("tiny.pt{quant} --ctx-size 1024"));
        let scores = logprobs(&server.post(COMPLETIONS, &scoring(&sequence)));
        assert!((mean(&scores) - expected).abs() < 0.2, "{quant}");
        assert_eq!(number(&plan()), number(&foreseen));
    }
    std::fs::remove_file(home.path("tiny.pt")).unwrap();
    let server = Server::start(&home, "tiny.pt:q4_0 --ctx-size 1024");
    assert_has(
        &server.refusal(CHAT, &ask("ACGT"), 400).to_string(),
        "send it bases at /v1/completions",
    );
    assert_has(&home.fail("serve tiny.pt:f16"), "tiny.pt to convert");
}

#[test]
fn a_file_that_is_damaged_or_holds_code_is_refused_and_nothing_runs() {
    let home = Home::new();
    let sound = Evo2::new().pickle().bytes();
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    let mut with_code = Evo2::new().pickle();
    with_code.result("blocks.1.projections._extra_state", "posix", "system", "touch ran");
    let mut lacking = Evo2::new();
    lacking.remove("blocks.2.filter.D");
    let mut with_more = Evo2::new().pickle();
    with_more.tensor("blocks.0.projections.bias", &[768], &[1.0]);
    let mut other = Pickle::default();
    other.tensor("conv.weight", &[2], &[1.0, 2.0]);
    for (bytes, cause) in [
        (sound[..sound.len() / 2].to_vec(), "it is damaged"),
        (flipped, "it is damaged"),
        (b"<html>Not found</html>".into(), "is not a file of PyTorch's"),
        (Vec::new(), "is not a file of PyTorch's"),
        (with_code.bytes(), "it holds code: it would have Python call posix.system"),
        (lacking.pickle().bytes(), "it lacks blocks.2.filter.D"),
        (with_more.bytes(), "blocks.0.projections.bias"),
        (other.bytes(), "it is not an Evo2"),
        (of_size(256, 0, 4), "feed-forward networks are empty"),
    ] {
        home.write("Model.PT", bytes);
        let error = home.fail("pull Model.PT:f16");
        assert_has(&error, "Model.PT");
        assert_has(&error, cause);
    }
    assert!(!home.path("ran").exists() && !home.run("list").contains("Model.PT"));
    assert_has(&home.fail("serve models/absent.pt"), "there is no file");
}

#[test]
fn a_published_size_needs_its_name_or_a_scale_and_fp8_is_refused() {
    let home = Home::new();
    let context = |model: &str| {
        home.json(&format!("plan {model} --vram 24GB --ram 32GB --ctx-size 4096"))["trained_ctx_tokens"].clone()
    };
    for (name, inner, trained) in [
        ("evo2_7b", 11264, 1 << 20),
        ("Evo2-7B-262k", 11008, 1 << 18),
        ("evo2_7b_base", 11008, 8192),
    ] {
        home.write(&format!("{name}.pt"), of_size(4096, inner, 32));
        assert_eq!(context(&format!("{name}.pt")), trained);
    }
    assert_eq!(context("evo2_7b.pt --rope-scale 32"), 1 << 18);
    home.write("tuned.pt", of_size(4096, 11008, 32));
    assert_has(&home.fail("serve tuned.pt"), "give --rope-scale");
    assert_eq!(context("tuned.pt --rope-scale 32"), 1 << 18);
    home.write("models.toml", "[[model]]\nname = 'tuned'\npath = 'tuned.pt'\nrope_scale = 2");
    assert_eq!(context("tuned"), 16_384);

    for name in ["evo2_1b_base.pt", "small.pt"] {
        home.write(name, of_size(1920, 5120, 25));
        assert_has(&home.fail(&format!("serve {name}")), "is accurate only with the FP8");
    }
}

#[test]
fn a_published_repository_is_planned_without_its_weights_and_then_fetched() {
    let hub = Hub::with([("evo2_7b.pt", Evo2::new().pickle().bytes())]);
    let home = hub.home();
    let downloads = |hub: &Hub| {
        hub.state().requests.iter().filter(|it| format!("{it:?}").contains("evo2_")).count()
    };
    let plan = home.json("plan owner/repo --vram 24GB --ram 32GB");
    assert_eq!([&plan["kv_bytes_per_token"], &plan["trained_ctx_tokens"]], [80 << 10, 1 << 20]);
    assert_eq!(downloads(&hub), 0);
    let server = Server::start(&home, "owner/repo --ctx-size 1024");
    assert_eq!(server.post("/tokenize", &json!({"prompt": "ACgt|"}))["tokens"], json!(b"ACgt|"));

    let hub = Hub::with([("evo2_40b.pt.part0", vec![0; 8])]);
    assert_has(&hub.home().fail("pull owner/repo"), "evo2_40b is accurate only with the FP8");
    assert_eq!(downloads(&hub), 0);
}
