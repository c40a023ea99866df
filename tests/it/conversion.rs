//! Safetensors folders: what converts, and what is refused rather than converted roughly.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::support::*;

const WIDTH: usize = 32;

/// Writes a Llama checkpoint of one layer into the folder `source`.
pub fn checkpoint(home: &Home, config: Value, tokenizer: Value, extra_tensor: Option<&str>) {
    let sizes = json!({"model_type": "llama", "vocab_size": vocab::SIZE, "hidden_size": WIDTH,
        "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1,
        "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "tie_word_embeddings": true});
    home.write("source/config.json", with(sizes, config).to_string());

    let names: Value = vocab::names(&[]).into_iter().zip(0..).collect();
    let control = |(id, text)| json!({"id": id, "content": text, "special": true});
    let bpe = json!({"model": {"vocab": names, "merges": [vocab::MERGE]},
        "added_tokens": vocab::CONTROLS.iter().enumerate().map(control).collect::<Value>(),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}});
    home.write("source/tokenizer.json", with(bpe, tokenizer).to_string());
    let settings = json!({"eos_token": "<|im_end|>", "chat_template": vocab::TEMPLATE});
    home.write(
        "source/tokenizer_config.json",
        format!("\u{feff}{settings:#}").replace('\n', "\r\n"),
    );

    let layer = |name| format!("model.layers.0.{name}");
    let matrices = [
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ];
    let norms = [layer("input_layernorm"), layer("post_attention_layernorm"), "model.norm".into()];
    let shapes = (matrices.map(|name| (layer(name) + "_proj", vec![WIDTH, WIDTH])).into_iter())
        .chain(
            norms.into_iter().chain(extra_tensor.map(String::from)).map(|name| (name, vec![WIDTH])),
        )
        .chain([("model.embed_tokens".into(), vec![vocab::SIZE, WIDTH])]);
    let values: Vec<u8> =
        (0..vocab::SIZE * WIDTH).flat_map(|at| (at as f32).sin().to_le_bytes()).collect();
    let tensors = shapes.map(|(name, shape)| {
        let bytes = &values[..4 * shape.iter().product::<usize>()];
        (name + ".weight", TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    home.write("source/model.safetensors", safetensors::serialize(tensors, None).unwrap());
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
