//! Folders of the tiny models in data/families.json, which scripts/reference-families made with
//! transformers. Their weights come from the same formula as there.

use std::sync::LazyLock;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::companions::{Sight, write_projector};
use super::{Family, Home, Tiny, Value, items, json, number, vocab};

pub static FAMILIES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../data/families.json")).unwrap());

impl Home {
    /// Writes it into a folder of the family's name, with the files that its publisher has.
    pub fn write_checkpoint(&self, family: &str) {
        let model = &FAMILIES["tiny"][family];
        let file = |name: &str| format!("{family}/{name}");
        self.write(&file("config.json"), model["config"].to_string());
        self.write(&file("model.safetensors"), weights(&model["shapes"], |_| 1.0));
        let ids: Value = vocab::names(&[]).into_iter().zip(0..).collect();
        let bytes = json!({"model": {"vocab": ids, "merges": [vocab::MERGE]},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}});
        let letters = ('a'..='z').flat_map(|letter| [format!("{letter}"), format!("▁{letter}")]);
        let pieces = ["<pad>", "<unk>", "</s>", "▁"].map(String::from).into_iter().chain(letters);
        let unigram = json!({"model": {"unk_id": 1, "vocab": pieces.map(|piece| json!([piece, -1])).collect::<Value>()},
            "added_tokens": [{"id": 2, "content": "</s>", "special": true}], "normalizer": null,
            "post_processor": {"single": [{}, {"SpecialToken": {"id": "</s>"}}]}});
        let files = match family {
            "opt" => {
                self.write(&file("merges.txt"), format!("#version: 0.2\r\n{}\r\n", vocab::MERGE));
                json!({"vocab.json": ids, "tokenizer_config.json": {"add_bos_token": true, "bos_token": {"content": "<|im_end|>"}}})
            }
            "carbon" => {
                json!({"tokenizer.json": bytes, "dna_config.json": {"k": 6, "dna_start_id": vocab::SIZE},
                "tokenizer_config.json": {"tokenizer_class": "HybridDNATokenizer"}})
            }
            "generator" => {
                json!({"tokenizer_config.json": {"k": 6, "auto_map": {"AutoTokenizer": ["tokenizer.DNAKmerTokenizer", null]}}})
            }
            "t5" => json!({"tokenizer.json": unigram}),
            _ => json!({"tokenizer.json": bytes}),
        };
        for (name, content) in files.as_object().unwrap() {
            self.write(&file(name), content.to_string());
        }
    }

    /// Writes a checkpoint's matrices anew, each with the factor for its name.
    pub fn scale_weights(&self, family: &str, factor: impl Fn(&str) -> f32) {
        let shapes = &FAMILIES["tiny"][family]["shapes"];
        self.write(&format!("{family}/model.safetensors"), weights(shapes, factor));
    }

    /// A home whose models are `eyes`, which sees, `whisper` and `t5`.
    pub fn with_every_kind() -> Self {
        let model = Tiny::of(Family::Plain);
        let home = Self::with(&model);
        write_projector(&model, Sight::Gemma, &home.path("mmproj.gguf"));
        let entry =
            |name: &str, path: &str| format!("[[model]]\nname = {name:?}\npath = {path:?}\n");
        let [whisper, t5] = ["whisper", "t5"].map(|family| entry(family, &home.converted(family)));
        home.write(
            "models.toml",
            format!(
                "{whisper}{t5}{}mmproj = \"mmproj.gguf\"\nctx_size = 2048\n",
                entry("eyes", "tiny.gguf")
            ),
        );
        home
    }

    /// Returns the path of its GGUF.
    pub fn converted(&self, family: &str) -> String {
        self.write_checkpoint(family);
        self.run(&format!("pull {family}:f16")).trim().to_owned()
    }
}

fn weights(shapes: &Value, factor: impl Fn(&str) -> f32) -> Vec<u8> {
    let make = |((name, shape), seed): ((&String, &Value), u32)| {
        let shape: Vec<_> = items(shape).iter().map(|size| number(size) as usize).collect();
        let is_norm = shape.len() == 1 && name.ends_with("weight");
        let value = |at: u32| {
            let mixed = (at + 7919 * seed).wrapping_mul(0x45d_9f3b);
            let value =
                ((mixed ^ (mixed >> 16)).wrapping_mul(0x45d_9f3b) >> 16) as f32 / 65536.0 - 0.5;
            if is_norm { value + 1.0 } else { value / 2.0 * factor(name) }
        };
        let values = (0..shape.iter().product::<usize>() as u32).map(value);
        (name.clone(), shape, Vec::from_iter(values.flat_map(f32::to_le_bytes)))
    };
    let tensors: Vec<_> = shapes.as_object().unwrap().iter().zip(0..).map(make).collect();
    let views = tensors.iter().map(|(name, shape, bytes)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// The tiny Whisper in whisper.cpp's format, with matrices in half precision.
pub fn whisper_cpp_file() -> Vec<u8> {
    let numbers = |all: &[usize]| {
        Vec::from_iter(all.iter().flat_map(|&number| (number as u32).to_le_bytes()))
    };
    let mut file = [
        b"lmgg".into(),
        numbers(&[1868, 100, 32, 1, 1, 24, 32, 1, 1, 80, 1, 80, 201]),
        vec![0; 4 * 80 * 201],
    ]
    .concat();
    let tokens = vocab::CONTROLS.map(Vec::from).into_iter().chain((0..=255).map(|byte| vec![byte]));
    file.extend(numbers(&[vocab::SIZE]));
    tokens
        .chain([b"QZ".into()])
        .for_each(|token| file.extend([numbers(&[token.len()]), token].concat()));
    let renamings = [
        ("model.", ""),
        ("layers", "blocks"),
        ("embed_tokens", "token_embedding"),
        ("embed_positions.weight", "positional_embedding"),
        ("encoder.layer_norm", "encoder.ln_post"),
        ("decoder.layer_norm", "decoder.ln"),
        ("final_layer_norm", "mlp_ln"),
        ("_layer_norm", "_ln"),
        ("self_attn", "attn"),
        ("encoder_attn", "cross_attn"),
        ("q_proj", "query"),
        ("k_proj", "key"),
        ("v_proj", "value"),
        ("out_proj", "out"),
        ("fc1", "mlp.0"),
        ("fc2", "mlp.2"),
    ];
    let checkpoint = weights(&FAMILIES["tiny"]["whisper"]["shapes"], |_| 1.0);
    for (name, tensor) in safetensors::SafeTensors::deserialize(&checkpoint).unwrap().iter() {
        let name =
            renamings.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to));
        let mut shape = Vec::from_iter(tensor.shape().iter().rev().copied());
        let is_half = shape.len() == 2 && name.ends_with("weight");
        if name.contains("conv") && shape.len() == 1 {
            shape.insert(0, 1);
        }
        let halved =
            |value: &[u8; 4]| half::f16::from_f32(f32::from_le_bytes(*value)).to_le_bytes();
        let values = if is_half {
            tensor.data().as_chunks().0.iter().flat_map(halved).collect()
        } else {
            tensor.data().to_vec()
        };
        file.extend(
            [
                numbers(&[shape.len(), name.len(), is_half.into()]),
                numbers(&shape),
                name.into(),
                values,
            ]
            .concat(),
        );
    }
    file
}
