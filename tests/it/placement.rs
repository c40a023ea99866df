//! Placement on imagined cards, on simulated ones, and on devices lent by nodes on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use crate::modelled;
use crate::support::card::Panel;
use crate::support::*;

/// The shape of a real model, in a sparse file.
fn hollow(family: Family, layers: usize, feed_forward: usize) -> Home {
    let shape = Tiny { width: 4096, heads: 32, kv_heads: 8, is_hollow: true, ..Tiny::of(family) };
    Home::with(&Tiny { layers, feed_forward, ..shape })
}

/// The plan for some cards, none of which it overfills.
fn plan(home: &Home, vram: &str) -> Value {
    let plan = home.json(&format!("plan tiny.gguf --vram {vram}"));
    for device in items(&plan["devices"]) {
        assert!(number(&device["total_bytes"]) <= number(&device["budget_bytes"]), "{plan}");
    }
    assert!(number(&plan["ctx_size"]) >= 6144 && plan["kv_type"] == "f16", "{plan}");
    plan
}

#[test]
fn layers_leave_a_card_only_when_they_must_and_the_plan_says_so() {
    // 10.5 GB of weights.
    let home = hollow(Family::Plain, 24, 14_336);
    let [small, medium, large, two] =
        ["8GB", "12GB", "24GB", "16GB,16GB"].map(|vram| plan(&home, vram));
    let layers = [&small, &medium, &large, &two].map(|plan| number(&plan["gpu_layers"]));
    assert!(layers[0] >= 14 && layers[0] < layers[1] && layers[1] < 25, "{layers:?}");
    assert_eq!(layers[2..], [25, 25]);
    assert_has(small["warning"].as_str().unwrap(), "run on the CPU");
    assert!(large["warning"].is_null() && large["ctx_size"] == 65_536);
    let weights = |card: usize| number(&two["devices"][card]["weights_bytes"]);
    assert_within(0.2, weights(1), weights(2));
}

#[test]
fn experts_leave_a_card_before_any_layer_does() {
    // 11.7 GB of weights, 10.9 of them experts.
    let home = hollow(Family::Experts, 9, 6144);
    let plans = ["8GB", "12GB", "24GB", "16GB,16GB"]
        .map(|vram| plan(&home, &format!("{vram} --expert-cache off")));
    assert_eq!(plans.each_ref().map(|plan| number(&plan["gpu_layers"])), [10; 4]);
    let in_ram = plans.map(|plan| number(&plan["n_cpu_moe"]));
    assert!(in_ram[0] > in_ram[1] && in_ram[1] > 0 && in_ram[2..] == [0, 0], "{in_ram:?}");

    let error = home.fail("plan tiny.gguf --vram 8GB --gpu-layers all --n-cpu-moe 0");
    assert_has(&error, "does not fit");
    assert_eq!(error.lines().count(), 1);
}

#[test]
fn without_a_cache_experts_leave_a_card_to_make_room_for_an_agent_and_then_take_long_passes() {
    // It would fit whole on the smaller card, with a context of 20,000 tokens.
    let home = hollow(Family::Experts, 9, 6144);
    let plan = |home: &Home, vram: &str| plan(home, &format!("{vram} --expert-cache off"));
    let [small, large] = ["14.1GB", "24GB"].map(|vram| plan(&home, vram));
    let sizes = |plan: &Value| ["n_cpu_moe", "ubatch_size"].map(|key| number(&plan[key]));
    assert!(number(&small["ctx_size"]) >= 32_768, "{small}");
    assert_eq!([sizes(&small), sizes(&large)], [[1, 2048], [0, 512]]);
    assert_eq!(sizes(&plan(&home, "14.1GB --ubatch-size 256")), [1, 256]);
    assert_eq!(sizes(&plan(&home, "14.1GB --batch-size 1024")), [1, 1024]);

    let trade = items(&small["trade"]);
    let column = |name: &str| trade.iter().map(|row| number(&row[name])).collect::<Vec<_>>();
    assert_eq!(column("n_cpu_moe")[..3], [0, 0, 1]);
    assert!(column("estimated_tokens_per_second").is_sorted_by(|a, b| a >= b), "{trade:?}");

    let short_of_ram = plan(&home, "14.1GB --ram-budget 500MB");
    assert!(short_of_ram["n_cpu_moe"] == 0 && number(&short_of_ram["ctx_size"]) < 32_768);
}

fn context_layers_in_ram_and_cache(plan: &Value) -> [u64; 3] {
    ["ctx_size", "n_cpu_moe", "expert_cache_bytes"].map(|key| number(&plan[key]))
}

#[test]
fn a_mixture_gets_the_longest_context_and_lends_it_to_experts_meanwhile() {
    let plan = plan(&modelled::hollow("qwen3-coder-30b"), "11.3GiB --ram 32GB");
    let [context, in_ram, cached] = context_layers_in_ram_and_cache(&plan);
    assert!(context > 90_000 && in_ram == 48 && cached > 7 << 30, "{context} {in_ram} {cached}");
    for column in
        ["expert_cache_bytes", "estimated_prefill_per_second", "estimated_tokens_per_second"]
    {
        let by_depth = &items(&plan["trade"])[..5];
        let values: Vec<_> = by_depth.iter().map(|row| number(&row[column])).collect();
        assert!(values.is_sorted_by(|a, b| a > b), "{column}: {values:?}");
    }
}

#[test]
fn where_the_ram_cannot_hold_all_experts_whole_layers_stay_on_the_card() {
    // With one more layer's experts, the RAM would have no room for the context's buffers.
    let plan = plan(&modelled::hollow("qwen3-coder-30b"), "11.3GiB --ram 32GB --ram-budget 12GB");
    let [context, in_ram, cached] = context_layers_in_ram_and_cache(&plan);
    assert!(context > 30_000 && in_ram < 48 && cached > 0, "{context} {in_ram} {cached}");
}

#[test]
fn flags_place_a_mixtures_experts_and_cap_their_cache() {
    let home = hollow(Family::Experts, 9, 6144);
    let figures = |flags: &str| {
        context_layers_in_ram_and_cache(&plan(&home, &format!("8GB --ram 32GB {flags}")))
    };
    assert_eq!(figures("--n-cpu-moe 7 --expert-cache 1GiB")[1..], [7, 1 << 30]);
    assert_eq!(figures("--expert-cache OFF")[2], 0);
    assert_has(&home.fail("plan tiny.gguf --expert-cache some"), "or `off`");
    assert_has(&home.fail("plan tiny.gguf --ram 32"), "give a unit");
}

#[test]
fn a_dense_model_stays_whole_with_a_short_context_and_the_plan_says_what_would_give_more() {
    let home = hollow(Family::Plain, 24, 14_336);
    let [full, halved] = ["f16", "q8_0"]
        .map(|kind| home.json(&format!("plan tiny.gguf --vram 12.4GB --kv-type {kind}")));
    assert!(full["gpu_layers"] == 25 && number(&full["ctx_size"]) < 8192, "{full}");
    let advice = format!("--kv-type q8_0 would give {}", halved["max_ctx_tokens"]);
    assert_has(full["context_warning"].as_str().unwrap(), &advice);
}

#[test]
fn a_plan_allocates_nothing_not_even_recurrent_state() {
    for family in Family::MEMORIES {
        let home = Machine::OneCard.of(family);
        home.run("plan tiny.gguf");
        assert_eq!(home.card(0).get(Panel::Allocations), 0, "{family:?}");
    }
}

#[test]
fn two_cards_get_steps_of_several_passes_so_that_they_can_overlap() {
    for (machine, flags, longest) in [
        (Machine::OneCard, "", 512),
        (Machine::TwoCards, "", 2048),
        (Machine::TwoCards, "--batch-size 512", 512),
    ] {
        let home = machine.of(Family::Plain);
        let reply = home.serve(flags).post(CHAT, &chat(&["", &letters(0, 2100)], 1));
        assert_eq!(figures(&reply)["max_prefill_chunk_tokens"], longest, "{machine:?} {flags}");
    }
}

#[test]
fn unified_memory_counts_once_and_a_mixture_that_spills_in_it_runs() {
    let model = Tiny { feed_forward: 512, ..Tiny::of(Family::Experts) };
    let home = Home::with(&model).with_cards(&[20]).set("LONGWICK_SIMULATED_KIND", "unified");
    let flags = "--ctx-size 2048 --parallel 1 --ubatch-size 64";
    let plan = home.json(&format!("plan tiny.gguf {flags}"));
    assert!(number(&plan["n_cpu_moe"]) > 0);
    let total: u64 =
        items(&plan["devices"]).iter().map(|device| number(&device["total_bytes"])).sum();
    assert_has(&home.fail(&format!("plan tiny.gguf {flags} --ram-budget {}", total - 1)), "of RAM");

    let server = home.serve(&format!("{flags} --ram-budget {total}"));
    let request = chat(&["", &letters(0, 1900)], 4);
    server.assert_equivalent(
        &server.post(CHAT, &request),
        &cold(&Home::with(&model).serve(""), &request),
    );
    assert!(!server.stop().contains("moved to RAM"));
}

/// The cards are too small for the model and its context, so that parts of it stay in RAM.
#[test]
fn a_model_that_spills_off_its_cards_fills_them_as_planned_and_answers_as_on_the_cpu() {
    let flags = "--ctx-size 2048 --kv-reserve 2048 --parallel 1 --ubatch-size 64";
    for (family, spilled) in
        [(Family::Plain, "layers run on the CPU"), (Family::Experts, "the experts of")]
    {
        let model = Tiny {
            feed_forward: if family == Family::Plain { 4096 } else { 512 },
            ..Tiny::of(family)
        };
        let request = chat(&["", &letters(0, 300)], 20);
        let expected = cold(&Home::with(&model).serve(""), &request);
        for sizes in [&[20][..], &[14, 9]] {
            let home = Home::with(&model).with_cards(sizes);
            let plan = home.json(&format!("plan tiny.gguf {flags}"));
            assert_has(plan["warning"].as_str().unwrap(), spilled);
            for is_restart in [false, true] {
                let server = home.serve(flags);
                let reply = server.post(CHAT, &request);
                server.assert_equivalent(&reply, &expected);
                assert_eq!(cached(&reply) > 300, is_restart);
                home.assert_cards_hold(&plan, &server.ledger(), 64);
                server.stop();
            }
        }
    }
}

#[test]
fn flags_place_the_layers_on_two_cards() {
    let home = Machine::TwoCards.of(Family::Plain);
    let layers_with_kv = |flags: &str| {
        let ledger = home.serve(&format!("{flags} --kv-reserve 256")).ledger();
        // A layer has 256 bytes of KV for each token.
        let layers = |device: &Value| number(&device["kv_bytes"]) / (256 * 256);
        items(&ledger["devices"]).iter().map(layers).collect::<Vec<_>>()
    };
    assert_eq!(layers_with_kv(""), [0, 4, 2]);
    assert_eq!(layers_with_kv("--tensor-split 2,5"), [0, 2, 4]);
    assert_eq!(layers_with_kv("--gpu-layers 4"), [3, 2, 1]);
    assert_eq!(layers_with_kv("--gpu-layers 0"), [6]);
}

#[test]
fn a_token_reads_no_embedding_and_only_the_experts_that_it_uses() {
    let read = |family| {
        Machine::OneCard.of(family).json("plan tiny.gguf")["weights_read_per_token"].clone()
    };
    let dense = read(Family::Plain);
    let mixture = read(Family::Experts);
    let attention = 128 * 384 * 2;
    let feed_forward = 3 * 128 * 256 * 2;
    let norms = 2 * 128 * 4;
    let output = vocab::SIZE * 128 * 2 + 128 * 4;
    assert_eq!(dense, json!({"CPU": 0, "SIM0": 6 * (attention + feed_forward + norms) + output}));
    let router = 8 * 128 * 4;
    assert_eq!(mixture["SIM0"], 6 * (attention + router + 2 * feed_forward + norms) + output);
}

struct Node(Child, String);

impl Node {
    fn start(home: &Home) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = home.command(&format!("node --threads 1 --port {}", address.port()));
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let node = Self(child, address.to_string());
        wait_until("the node listens", || TcpStream::connect(address).is_ok());
        node
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_model_split_over_two_nodes_serves_grows_and_restores() {
    for family in [Family::Plain, Family::Hybrid] {
        let home = Home::of(family);
        let request = chat(&["", &letters(0, 220)], 60);
        let expected = cold(&home.serve(""), &request);
        let first = Node::start(&home);
        let second = Node::start(&home);
        let flags = format!("--rpc {},{} --kv-reserve 256 --ctx-size 4096", first.1, second.1);

        let server = home.serve(&flags);
        server.assert_equivalent(&server.post(CHAT, &request), &expected);
        let ledger = server.ledger();
        let has_kv = |device: &&Value| device["name"] != "CPU" && number(&device["kv_bytes"]) > 0;
        assert_eq!(items(&ledger["devices"]).iter().filter(has_kv).count(), 2);
        assert!(number(&ledger["kv_allocated_tokens"]) > 256);
        server.stop();

        let server = home.serve(&flags);
        let restored = server.post(CHAT, &request);
        server.assert_equivalent(&restored, &expected);
        assert!(cached(&restored) > 220);

        let lost = second.1.clone();
        drop(second);
        let error = server.refusal(CHAT, &chat(&["", "more"], 4), 500);
        assert_has(error["message"].as_str().unwrap(), "lost a node");
        let error = server.refusal(CHAT, &request, 503);
        assert_has(error["message"].as_str().unwrap(), &format!("cannot reach the node {lost}"));
    }
}

#[test]
fn rows_that_lie_interleaved_on_a_node_are_saved_and_restored_exactly() {
    let home = Home::of(Family::Plain);
    let node = Node::start(&home);
    for flash in ["on", "off"] {
        let flags =
            format!("--rpc {} --flash-attn {flash} --kv-reserve 256 --ctx-size 4096", node.1);
        let server = home.serve(&flags);
        let company = endless(&server, 1);
        let first = server.post(CHAT, &chat(&["", "hello"], 300));
        drop(company);
        server.stop();

        let server = home.serve(&flags);
        let next = chat(&["", "hello", content(&first), "more"], 4);
        let restored = server.post(CHAT, &next);
        assert!(cached(&restored) > 300);
        server.assert_equivalent(&restored, &cold(&server, &next));
    }
}
