//! From nothing to a model: `plan` without one, and a server that starts empty.

use crate::modelled::hollow;
use crate::support::hub::Hub;
use crate::support::*;

#[test]
fn the_first_choice_fits_calls_tools_and_has_an_agents_context_if_any_has() {
    let home = Home::new();
    for machine in
        ["8GB", "12GB", "24GB"].into_iter().flat_map(|card| [(card, "16GB"), (card, "32GB")])
    {
        let ranking = home.json(&format!("plan --vram {} --ram {}", machine.0, machine.1));
        let is_able = |model: &&Value| model["fits"] == true && model["tools"] == true;
        let is_ample = |model: &Value| number(&model["ctx_size"]) >= 65_536;
        let first = &ranking[0];
        assert!(
            is_able(&first) && number(&first["estimated_tokens_per_second"]) >= 30,
            "{machine:?}: {first}"
        );
        assert_eq!(is_ample(first), items(&ranking).iter().filter(is_able).any(is_ample));
        assert_eq!(items(&ranking).last().unwrap()["fits"], false);
    }
    assert_has(&home.run("plan --vram 12GB --ram 32GB"), "`longwick serve qwen3.6-35b` fetches");
    assert_eq!(home.json("plan --vram 80GB --ctx-size 500000")[0]["fits"], false);
    assert_has(&home.run("plan --vram 1GB --ram 100MB"), "None of these fits");
}

#[test]
fn an_entrys_sizes_give_the_plan_of_a_file_in_its_shape() {
    let homes = [("qwen3-coder-30b", "qwen3-coder-30b"), ("qwen3.5-9b", "qwen3.5-9b --head")];
    for (name, home) in homes.map(|(name, shape)| (name, hollow(shape))) {
        for flags in ["--vram 12GB --ram 32GB", "--vram 10GB --ram 32GB --kv-type q8_0"] {
            let ranking = home.json(&format!("plan {flags}"));
            let ranked = items(&ranking).iter().find(|model| model["name"] == name).unwrap();
            let plan = home.json(&format!("plan tiny.gguf {flags}"));
            assert_within(0.05, number(&ranked["ctx_size"]), number(&plan["ctx_size"]));
            let at_depth = items(&plan["trade"])
                .iter()
                .find(|row| row["ctx_size"] == ranked["depth"])
                .unwrap();
            for rate in ["estimated_prefill_per_second", "estimated_tokens_per_second"] {
                assert_within(0.05, number(&ranked[rate]), number(&at_depth[rate]));
            }
        }
    }
}

#[test]
fn the_sizes_of_a_file_are_measured() {
    let sizes: toml::Table =
        hollow("qwen3.5-9b --head --layers 8").run("sizes tiny.gguf").parse().unwrap();
    let sizes = json!(sizes["model"]["sizes"]);
    assert_eq!([&sizes["attention_interval"], &sizes["kv_bytes_per_token"]], [4, 8192]);
    assert_eq!(items(&sizes["layer_megabytes"]).len(), 9);
    assert!(number(&sizes["head_bytes"]) > 0 && sizes["expert_bytes"] == 0);
}

#[test]
fn with_nothing_installed_the_best_is_named_and_a_server_waits_for_a_pull() {
    let hub = Hub::with([("m-Q4_0.gguf", Tiny::reciting("Hello.").bytes())]);
    let home = hub.home().with_cards(&[12 << 10]);
    let best = home.json("plan --ram-budget 4GB")[0]["name"].clone();
    let advice = format!("`longwick pull {}` fetches it", best.as_str().unwrap());
    for command in ["run", "serve --bench-ctx"] {
        assert_has(&home.fail(&format!("{command} --ram-budget 4GB")), &advice);
    }

    let server = Server::start(&home, "--ram-budget 4GB");
    assert_has(&server.log(), &advice);
    assert_eq!(server.get("/catalogue")["models"][0]["name"], best);
    assert_has(&server.refusal(CHAT, &ask("a"), 404).to_string(), "no model yet");
    assert!(hub.state().requests.is_empty());
    server.post("/api/pull", &json!({"model": "owner/repo", "stream": false}));
    assert_eq!(content(&server.post(CHAT, &ask("a"))), "Hello.");
}
