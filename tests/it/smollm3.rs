//! A real model that thinks and calls tools, SmolLM3-3B. It is a download of 6 GB, so these tests run
//! only through scripts/test-smollm3.

use std::time::Duration;

use crate::smollm2::pulled;
use crate::support::tools::{calls, message};
use crate::support::*;

fn home(machine: Machine, quant: &str) -> Home {
    let home = Home::new().with_cards(&vec![12 << 10; machine.cards()]);
    let weights = pulled(&format!("HuggingFaceTB/SmolLM3-3B:{quant}"));
    std::os::unix::fs::symlink(weights, home.path("smollm3.gguf")).unwrap();
    home
}

fn serve(home: &Home) -> Server {
    Server::start_within(Duration::from_secs(1800), home.command("serve smollm3.gguf --port 0"))
}

fn tool(name: &str, description: &str, argument: &str) -> Value {
    let parameters = json!({"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]});
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

#[test]
#[ignore = "it needs a model of 6 GB; see scripts/test-smollm3"]
fn in_f16_it_gives_the_logprobs_of_transformers() {
    let home = home(Machine::Cpu, "f16");
    assert_scores_as(&serve(&home), include_str!("../data/smollm3-3b.json"), 0.1);
}

#[test]
#[ignore = "it needs a model of 6 GB; see scripts/test-smollm3"]
fn it_thinks_by_default() {
    let home = home(Machine::Cpu, "q4_0");
    let messages = [say("system", "Be brief."), say("user", "What is 17 + 25?")];
    let request = json!({"messages": messages, "temperature": 0, "max_tokens": 400});
    let reply = serve(&home).post(CHAT, &request);
    println!("{}", message(&reply));
    assert_has(message(&reply)["reasoning_content"].as_str().unwrap(), "17");
    assert!(content(&reply).contains("42") && !content(&reply).contains("think>"), "{reply}");
    assert_eq!(content(&reply), content(&reply).trim_start());
}

#[test]
#[ignore = "it needs a model of 6 GB; see scripts/test-smollm3"]
fn it_calls_the_right_tool_and_its_next_turn_computes_only_the_result() {
    let tools = [
        tool("get_weather", "Get the current weather in a city.", "city"),
        tool("get_stock_price", "Get the latest price of a stock.", "ticker"),
    ];
    let request = |messages: Value| json!({"messages": messages, "tools": tools, "reasoning_effort": "none", "temperature": 0, "max_tokens": 80});
    let cases = [
        ("What is the weather in Oslo?", "get_weather", json!({"city": "Oslo"}), "-7", "7"),
        (
            "What does AAPL stock cost now?",
            "get_stock_price",
            json!({"ticker": "AAPL"}),
            "231.4",
            "231.4",
        ),
        ("How warm is it in Rome today?", "get_weather", json!({"city": "Rome"}), "24", "24"),
    ];
    for (machine, count) in [(Machine::Cpu, cases.len()), (Machine::OneCard, 1)] {
        let home = home(machine, "q4_0");
        let server = serve(&home);
        for (question, name, arguments, value, answer) in cases.iter().take(count) {
            let first = server.post(CHAT, &request(json!([say("user", question)])));
            assert_eq!(calls(&first), [(name.to_string(), arguments.clone())], "{first}");

            let key = if *name == "get_weather" { "temperature_celsius" } else { "price_usd" };
            let result = json!({"role": "tool", "content": format!("{{\"{key}\": {value}}}"),
                "tool_call_id": message(&first)["tool_calls"][0]["id"]});
            let second = server
                .post(CHAT, &request(json!([say("user", question), message(&first), result])));
            let computed = prompt_tokens(&second) - cached(&second);
            println!("{machine:?}, {computed} tokens computed: {}", message(&second));
            assert_has(content(&second), answer);
            assert_eq!(cached(&second), all_of(&first));
        }
    }
}
