//! Valid requests and files, damaged at random. None may crash anything.
//! `LONGWICK_FUZZ_CASES` runs more cases, and `LONGWICK_FUZZ_SEED` other ones.

use std::fs;
use std::path::Path;

use image::ImageFormat::{Gif, Jpeg, Png, WebP};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::images::{about, saved, shades, url};
use crate::support::checkpoints::whisper_cpp_file;
use crate::support::sound::*;
use crate::support::tools::*;
use crate::support::*;

fn cases(usual: u64) -> impl Iterator<Item = ChaCha8Rng> {
    let first = scale("LONGWICK_FUZZ_SEED", 0) << 32;
    (first..first + scale("LONGWICK_FUZZ_CASES", usual)).map(ChaCha8Rng::seed_from_u64)
}

/// Replaces one value anywhere in `value`.
fn mutate(value: &mut Value, random: &mut ChaCha8Rng) {
    let mut children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() && random.random_ratio(5, 6) {
        let at = random.random_range(..children.len());
        return mutate(children[at], random);
    }
    let odd = json!([null, true, 0, -1, 3, 1e30, 4_294_967_296u64, "", " ", "\0", "é\n\n", "<|im_end|>", "{", "assistant", "tool",
        "system", "text", "object", "array", [], [[]], [null], {}, {"type": "array"}, {"$ref": "#"}, [value, value]]);
    *value = items(&odd).choose(random).unwrap().clone();
}

fn damage(mut bytes: Vec<u8>, within: usize, random: &mut ChaCha8Rng) -> Vec<u8> {
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(..within.min(bytes.len()));
        bytes[at] =
            *[0, 1, 0x7f, 0xff, b'"', b'9', bytes[at] ^ 1, bytes[at] ^ 16].choose(random).unwrap();
    }
    bytes
}

fn damage_file(path: &Path, random: &mut ChaCha8Rng) {
    let bytes = fs::read(path).unwrap();
    let damaged = match serde_json::from_slice(&bytes) {
        Ok(mut value) => {
            mutate(&mut value, random);
            value.to_string().into()
        }
        Err(_) => damage(bytes, 1200, random),
    };
    fs::write(path, damaged).unwrap();
}

#[track_caller]
fn assert_no_crash(home: &Home, arguments: &str) {
    let output = home.command(arguments).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    // A worker's crash also ends the command with status 1. llama.cpp's own abort on a damaged
    // model is a refusal with a reason, which is what the worker process is for.
    let crashes = ["panicked", "process died", "it ended with", "it was killed"];
    assert!(
        matches!(output.status.code(), Some(0 | 1))
            && !crashes.iter().any(|sign| log.contains(sign)),
        "{arguments}: {}: {log}",
        output.status
    );
}

#[test]
fn requests_of_every_dialect() {
    let call = json!({"id": "1", "function": {"name": "weather", "arguments": "{\"days\": 1}"}});
    let messages = json!([{"role": "system", "content": "s"}, {"role": "user", "content": [{"type": "text", "text": "u"}]},
        {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "t"}]);
    let blocks = json!([{"role": "user", "content": "u"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}, {"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}]}, {"role": "assistant", "content": "a"}]);
    let input = json!([{"role": "user", "content": "u"}, {"type": "reasoning", "summary": [{"text": "r"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"}, {"type": "function_call_output", "output": "t"}]);
    let valid = [
        (
            CHAT,
            json!({"messages": messages, "tools": [tool("weather")], "tool_choice": "required", "budget_tokens": 1, "chat_template_kwargs": {"a": 1}}),
        ),
        (
            CHAT,
            json!({"messages": messages, "response_format": {"type": "json_schema", "schema": parameters()}, "continue_final_message": false, "stop": ["a"]}),
        ),
        (
            COMPLETIONS,
            json!({"prompt": [[5, 6], "p"], "echo": true, "logprobs": 1, "prompt_logprobs": 1, "n": 2, "grammar": "root ::= [a-z]+", "top_k": 3, "logit_bias": {"5": 1}}),
        ),
        (
            "/v1/messages",
            json!({"system": [{"type": "text", "text": "s"}], "messages": blocks, "tools": [{"name": "weather", "input_schema": parameters()}], "thinking": {"type": "enabled", "budget_tokens": 1}}),
        ),
        (
            "/v1/responses",
            json!({"input": input, "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}], "text": {"format": {"type": "text"}}}),
        ),
        (
            "/api/chat",
            json!({"messages": messages, "format": parameters(), "think": true, "keep_alive": 1}),
        ),
        ("/v1/embeddings", json!({"input": ["a", [5]], "dimensions": 3})),
        ("/v1/rerank", json!({"query": "q", "documents": ["a", {"text": "b"}], "top_n": 1})),
        (
            "/completion",
            json!({"prompt": ["a", 5], "n_predict": 4, "n_probs": 2, "samplers": ["top_k"], "response_fields": ["content"]}),
        ),
        (
            "/infill",
            json!({"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "f", "text": "t"}], "n_indent": 1}),
        ),
        ("/apply-template", json!({"messages": messages})),
    ];
    let homes = [vocab::TEMPLATE, QWEN, GPT_OSS].map(|template| home(&Tiny::thin(), template));
    let servers = homes.each_ref().map(serve);
    let mut answered = 0;
    for mut random in cases(600) {
        let (path, mut body) = valid.choose(&mut random).unwrap().clone();
        for _ in 0..random.random_range(1..3) {
            mutate(&mut body, &mut random);
        }
        if body.is_object() {
            body = with(
                body,
                json!({"max_tokens": 4, "max_output_tokens": 4, "num_predict": 4, "stream": false}),
            );
        }
        let (status, answer) = servers.choose(&mut random).unwrap().try_post(path, &body);
        assert!([200, 400].contains(&status), "{path} {body}: {answer}");
        answered += u32::from(status == 200);
    }
    assert!(answered > 0);
    // A worker may die after it has answered, and be back before the next request.
    for log in servers.map(Server::stop) {
        assert!(!log.contains("died"), "{log}");
    }
}

#[test]
fn images_recordings_and_sweeps() {
    let home = Home::with_every_kind();
    let server = home.serve_capped("eyes whisper t5");
    let pictures = [Png, Jpeg, Gif, WebP].map(|format| saved(&shades(48, 32, 0), format));
    let mut answered = [0; 5];
    for mut random in cases(300) {
        let kind = random.random_range(..answered.len());
        let mut post = |path, mut body: Value| {
            mutate(&mut body, &mut random);
            server.try_post(path, &body)
        };
        let (status, answer) = match kind {
            0 => post("/sweep", json!({"model": "eyes", "depth": 16, "gen_tokens": 1})),
            1 => post(
                COMPLETIONS,
                json!({"model": "t5", "prompt": ["a b", [5]], "n": 2, "logprobs": 1, "stop": ["b"], "max_tokens": 4}),
            ),
            2 => {
                let picture =
                    damage(pictures.choose(&mut random).unwrap().clone(), 400, &mut random);
                server.try_post(
                    CHAT,
                    &with(about(&[url(&picture)], "a"), json!({"model": "eyes", "max_tokens": 1})),
                )
            }
            _ => {
                let fields =
                    "model=whisper&response_format=srt&language=en&prompt=a&temperature=0.2";
                let mut file = recording(FILES.choose(&mut random).unwrap());
                // An M4A may have its index at the end.
                let from_the_end = random.random_ratio(1, 3);
                let within = *[60, 1200, 99_999].choose(&mut random).unwrap();
                let tail = file.split_off(if from_the_end { file.len() - 1200 } else { 0 });
                let sent = match kind {
                    3 => form(&[file, damage(tail, within, &mut random)].concat(), fields),
                    _ => damage(form(&[file, tail].concat(), fields), 400, &mut random),
                };
                let (status, answer) = server.send_form(TRANSCRIPTIONS, &sent);
                (status, answer.into())
            }
        };
        assert!([200, 400, 404, 409].contains(&status), "{kind}: {answer}");
        answered[kind] += u32::from(status == 200);
        assert_ne!(server.get("/sweep")["state"], "failed");
    }
    assert!(!answered.contains(&0), "{answered:?}");
    let log = server.stop();
    assert!(!log.contains("died"), "{log}");
}

#[test]
fn the_files_of_other_families() {
    for mut random in cases(40) {
        let home = Home::new();
        let family = *["gpt2", "codegen", "opt", "carbon", "generator", "t5", "whisper", "ggml"]
            .choose(&mut random)
            .unwrap();
        if family == "ggml" {
            home.write("ggml.bin", damage(whisper_cpp_file(), 56, &mut random));
            home.write("speech.wav", recording("speech.wav"));
            assert_no_crash(&home, "transcribe ggml.bin speech.wav --threads 1");
            continue;
        }
        home.write_checkpoint(family);
        let mut files = Vec::from_iter(
            fs::read_dir(home.path(family)).unwrap().map(|file| file.unwrap().path()),
        );
        files.sort();
        damage_file(files.choose(&mut random).unwrap(), &mut random);
        assert_no_crash(&home, &format!("pull {family}:f16"));
    }
}

#[test]
fn the_files_of_a_safetensors_folder() {
    for mut random in cases(40) {
        let home = Home::new();
        crate::conversion::checkpoint(&home, json!({}), json!({}), None);
        let name = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
            .choose(&mut random)
            .unwrap();
        damage_file(&home.path("source").join(name), &mut random);
        assert_no_crash(&home, "pull source:f16");
    }
}

#[test]
fn a_gguf_a_catalogue_a_csv_and_the_cache() {
    let original = Home::with(&Tiny::thin());
    original.write(
        "models.toml",
        "[[model]]\nname = \"a\"\nrepo = \"b/c\"\nsampling = { top_p = 0.9 }\n",
    );
    original.write("old.csv", "ctx_tokens,prefill_tps,gen_tps,kvcache_bytes\n8,1.5,2.5,1024\n");
    original.run("run tiny.gguf hello --max-tokens 2 --threads 1");
    let entry = format!("cache/v1/{}", original.entries()[0].file_name().unwrap().display());
    let readers = [
        ("tiny.gguf", 600, "plan tiny.gguf --ctx-size 256 --format csv"),
        ("models.toml", 99, "list"),
        (
            "old.csv",
            99,
            "serve tiny.gguf --threads 1 --bench-ctx 8 --gen-tokens 1 --compare old.csv --plot a.svg",
        ),
        (&entry, 400, "run tiny.gguf hello --max-tokens 2 --threads 1"),
    ];
    for mut random in cases(60) {
        let home = Home::with(&Tiny::thin());
        let (name, within, command) = readers.choose(&mut random).unwrap();
        home.write(name, damage(fs::read(original.path(name)).unwrap(), *within, &mut random));
        assert_no_crash(&home, command);
    }
}
