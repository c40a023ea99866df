//! Safetensors folders: what converts, and what is refused rather than converted roughly.

use std::process::Stdio;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::support::*;

const WIDTH: usize = 32;

/// Writes a Llama checkpoint of one layer into the folder `source`, or whatever `config` makes of it.
pub fn checkpoint(home: &Home, config: Value, tokenizer: Value, extra_tensor: Option<&str>) {
    let sizes = json!({"model_type": "llama", "vocab_size": vocab::SIZE, "hidden_size": WIDTH,
        "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1,
        "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "tie_word_embeddings": true});
    let config = with(sizes, config);
    home.write("source/config.json", config.to_string());

    let names: Value = vocab::names(&[]).into_iter().zip(0..).collect();
    let control = |(id, text)| {
        json!({"id": id, "content": text, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let bpe = json!({"model": {"type": "BPE", "vocab": names, "merges": [vocab::MERGE]},
        "added_tokens": vocab::CONTROLS.iter().enumerate().map(control).collect::<Value>(),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true}});
    home.write("source/tokenizer.json", with(bpe, tokenizer).to_string());
    let settings = json!({"eos_token": "<|im_end|>", "chat_template": vocab::TEMPLATE});
    home.write(
        "source/tokenizer_config.json",
        format!("\u{feff}{settings:#}").replace('\n', "\r\n"),
    );

    let [width, layers, heads] = ["hidden_size", "num_hidden_layers", "num_attention_heads"]
        .map(|key| number(&config[key]) as usize);
    let keys = width / heads * config["num_key_value_heads"].as_u64().map_or(heads, |n| n as usize);
    let layer = [
        ("self_attn.q_proj", vec![width, width]),
        ("self_attn.k_proj", vec![keys, width]),
        ("self_attn.v_proj", vec![keys, width]),
        ("self_attn.o_proj", vec![width, width]),
        ("mlp.gate_proj", vec![width, width]),
        ("mlp.up_proj", vec![width, width]),
        ("mlp.down_proj", vec![width, width]),
        ("input_layernorm", vec![width]),
        ("post_attention_layernorm", vec![width]),
    ];
    let named =
        |at| layer.clone().map(|(name, shape)| (format!("model.layers.{at}.{name}"), shape));
    let shapes = (0..layers)
        .flat_map(named)
        .chain(
            ["model.norm"].into_iter().chain(extra_tensor).map(|name| (name.into(), vec![width])),
        )
        .chain([("model.embed_tokens".into(), vec![vocab::SIZE, width])]);
    // Each tensor starts one value further on in the same random values.
    let values: Vec<u8> = letters(0, width * width.max(vocab::SIZE) + 1024)
        .bytes()
        .flat_map(|letter| ((f32::from(letter) - 109.5) / 25.0).to_le_bytes())
        .collect();
    let tensors = shapes.enumerate().map(|(at, (name, shape))| {
        let bytes = &values[4 * at..][..4 * shape.iter().product::<usize>()];
        (name + ".weight", TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    home.write("source/model.safetensors", safetensors::serialize(tensors, None).unwrap());
}

/// Five layers, so that one without RoPE lies between others that have it.
fn tiny_smollm3(more: Value) -> Value {
    let sizes = json!({"model_type": "smollm3", "num_hidden_layers": 5, "hidden_size": 64,
        "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": vocab::END});
    with(sizes, more)
}

#[test]
fn a_tiny_smollm3_gives_the_logprobs_of_transformers() {
    let reference = include_str!("../data/smollm3-tiny.json");
    for machine in [Machine::Cpu, Machine::OneCard] {
        let home = Home::new().with_cards(&vec![CARD_MIB; machine.cards()]);
        checkpoint(
            &home,
            tiny_smollm3(json!({"no_rope_layers": [1, 1, 1, 0, 1]})),
            json!({}),
            None,
        );
        assert_scores_as(&Server::start(&home, "source:f16"), reference, 0.02);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn converting_takes_far_less_memory_than_the_model() {
    let home = Home::new();
    let sizes = json!({"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 40});
    checkpoint(&home, sizes, json!({}), None);
    let mut pull = home.command("pull source:q4_0");
    let mut pull = pull.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut peak_kib = 0;
    wait_until("it has converted", || {
        peak_kib = peak_kib.max(status_kib(pull.id(), "VmHWM:").unwrap_or(0));
        pull.try_wait().unwrap().inspect(|status| assert!(status.success())).is_some()
    });
    let model_kib = home.path("source/model.safetensors").metadata().unwrap().len() >> 10;
    assert!((1..model_kib / 4).contains(&peak_kib), "{peak_kib} KiB for a model of {model_kib}");
}

#[test]
fn a_folder_converts_once_for_each_quant_and_serves() {
    let home = Home::new();
    checkpoint(&home, json!({}), json!({}), None);
    let file = |quant| std::fs::metadata(home.run(&format!("pull source{quant}")).trim()).unwrap();
    let [halves, default, smallest] = [":f16", "", ":Q4_0"].map(file);
    assert!(halves.len() > default.len() && default.len() > smallest.len());
    assert_eq!(file(":q8_0").modified().unwrap(), default.modified().unwrap());
    assert_eq!(content(&Server::start(&home, "source").post(CHAT, &chat(&["a", "b"], 3))).len(), 3);
}

#[test]
fn what_cannot_convert_exactly_is_refused_with_a_pointer_to_a_gguf() {
    let none = || json!({});
    let cases = [
        (json!({"model_type": "qwen2"}), none(), None, "model_type"),
        (json!({"attention_bias": true}), none(), None, "attention_bias"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4}}), none(), None, "RoPE scaling"),
        (json!({"intermediate_size": 64}), none(), None, "has the shape"),
        (tiny_smollm3(json!({"no_rope_layers": [1, 0, 1, 0, 1]})), none(), None, "no_rope_layers"),
        (tiny_smollm3(json!({"no_rope_layer_interval": 2})), none(), None, "interval"),
        (tiny_smollm3(json!({"sliding_window": 64})), none(), None, "sliding_window"),
        (
            tiny_smollm3(json!({"rope_scaling": {"rope_type": "llama3"}})),
            none(),
            None,
            "RoPE scaling",
        ),
        (none(), json!({"normalizer": {"type": "NFC"}}), None, "normalises"),
        (none(), none(), Some("model.layers.0.self_attn.q_norm"), "q_norm"),
    ];
    for (config, tokenizer, extra_tensor, cause) in cases {
        let home = Home::new();
        checkpoint(&home, config, tokenizer, extra_tensor);
        let error = home.fail("pull source");
        assert_has(&error, cause);
        assert_has(&error, "Use a GGUF");
    }
}

#[test]
fn a_plan_before_the_conversion_is_the_plan_after_it() {
    let home = Home::new();
    let sizes = json!({"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 9, "num_attention_heads": 4});
    checkpoint(&home, sizes, json!({}), None);
    for quant in ["f16", "q8_0", "q4_0", "q4_k_m"] {
        let plan = format!("plan source:{quant} --vram 8GB --ram-budget 1GB");
        let early = home.json(&plan);
        assert!(
            items(&home.json("list"))
                .iter()
                .all(|model| !model["name"].as_str().unwrap().ends_with(quant))
        );
        home.run(&format!("pull source:{quant}"));
        assert_eq!(early, home.json(&plan), "{quant}");
    }
}

#[test]
fn the_tokenizers_settings_and_the_index_are_read_as_transformers_reads_them() {
    let home = Home::new();
    checkpoint(&home, json!({}), json!({}), None);
    let shard = "weights.safetensors";
    std::fs::rename(home.path("source/model.safetensors"), home.path(&format!("source/{shard}")))
        .unwrap();
    home.write("source/model-00001-of-00002.safetensors", "stale");
    home.write("source/model-00002-of-00002.safetensors", "stale");
    home.write(
        "source/model.safetensors.index.json",
        json!({"weight_map": {"any": shard}}).to_string(),
    );
    let for_tools = format!("TOOLS {{{{ tools | tojson }}}}{}", vocab::TEMPLATE);
    let templates = [("default", vocab::TEMPLATE), ("tool_use", &for_tools)];
    let templates = templates.map(|(name, template)| json!({"name": name, "template": template}));
    for (class, start) in
        [("LlamaTokenizerFast", json!([0, 100])), ("PreTrainedTokenizerFast", json!([100]))]
    {
        let settings = json!({"eos_token": "<|im_end|>", "bos_token": "<|endoftext|>", "add_bos_token": true,
            "tokenizer_class": class, "chat_template": templates});
        home.write("source/tokenizer_config.json", settings.to_string());
        let server = Server::start(&home, "source");
        assert_eq!(server.post("/tokenize", &json!({"prompt": "a"}))["tokens"], start);
        let prompt = |tools| {
            server.post("/apply-template", &with(ask("a"), json!({"tools": tools}))).to_string()
        };
        assert!(!prompt(json!([])).contains("TOOLS"));
        assert_has(&prompt(json!([{"type": "function", "function": {"name": "f"}}])), "TOOLS [");
    }
}

#[test]
fn an_edit_to_any_file_that_is_read_converts_anew_and_an_older_record_stays_good() {
    let home = Home::new();
    home.write_checkpoint("gpt2");
    let template = "gpt2/additional_chat_templates/tool_use.jinja";
    home.write(template, "one");
    let pull = || home.run("pull gpt2:f16").trim().to_owned();
    let written = || std::fs::metadata(pull()).unwrap().modified().unwrap();
    let first = written();

    // Version 1 stamped a record with config.json, tokenizer.json and the weights alone.
    let path = std::path::Path::new(&pull()).with_extension("json");
    let mut record: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let stamp = |name| {
        home.path("gpt2")
            .join(name)
            .metadata()
            .map(|file| (file.len(), file.modified().unwrap()))
            .unwrap()
    };
    record["stamp"] =
        format!("{:?}", ["config.json", "tokenizer.json", "model.safetensors"].map(stamp)).into();
    std::fs::write(&path, record.to_string()).unwrap();
    assert_eq!(written(), first);

    home.write(template, "two");
    let second = written();
    std::fs::write(&path, record.to_string()).unwrap();
    home.write(template, "three");
    assert!(first < second && second < written());
}
