//! Tiny models of each memory family, as GGUF files.
//!
//! The stored cache in tests/data belongs to these exact files, so existing ones must not change.

use std::path::Path;

use super::companions;
use super::gguf::{self, Tensor, Value};
use super::scripts::scripted_row;
use super::templates::ChatFamily;
use super::vocab;

pub const HEAD: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Family {
    Plain,
    /// Five layers in six see only the last `window` tokens.
    Window,
    /// Two layers in three have a window, and the last three read the KV of earlier ones.
    Gemma4,
    /// A head for `Gemma4`, which has no KV but reads that model's.
    Assistant,
    /// Convolutions, with attention in every third layer.
    Hybrid,
    /// Gated delta nets, with attention in every third layer, and an MTP head.
    Delta,
    Recurrent,
    Experts,
    /// Sees the whole text at once, and only embeds.
    Encoder,
}

impl Family {
    pub const MEMORIES: [Self; 5] =
        [Self::Plain, Self::Window, Self::Hybrid, Self::Delta, Self::Recurrent];

    fn architecture(self) -> &'static str {
        match self {
            Self::Plain | Self::Experts => "llama",
            Self::Window => "gemma3",
            Self::Gemma4 => "gemma4",
            Self::Assistant => "gemma4-assistant",
            Self::Hybrid => "lfm2",
            Self::Delta => "qwen35",
            Self::Recurrent => "mamba",
            Self::Encoder => "bert",
        }
    }
}

#[derive(Clone)]
pub struct Tiny {
    pub family: Family,
    /// For one that has the same tensors as the family's usual one.
    pub architecture: &'static str,
    pub seed: u64,
    pub layers: usize,
    pub width: usize,
    pub feed_forward: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of one.
    pub head: usize,
    pub context: usize,
    /// If not empty, the model says these pieces and stops, whatever it is asked.
    pub script: Vec<Vec<u8>>,
    pub markup: Option<ChatFamily>,
    /// llama.cpp's name for how text is split before it is tokenised.
    pub splitter: &'static str,
    /// Leaves the weights as a hole in the file, for a large model that is only planned.
    pub is_hollow: bool,
    pub window: usize,
    pub rope_base: f32,
    pub has_long_rope: bool,
    /// The seed of an adapter that is merged into its weights.
    pub merged: Option<u64>,
    /// It scores a text by how much likelier `y` is to follow than `n`.
    pub is_reranker: bool,
    /// More metadata.
    pub extra: Vec<(&'static str, usize)>,
    pub fractions: Vec<(&'static str, f32)>,
    /// How many there are, and how many a token uses.
    pub experts: (usize, usize),
    /// Each replaces any tensor of that name in every layer. One that has no shape is left out.
    pub changed_parts: Vec<(&'static str, Vec<usize>)>,
}

struct Part {
    name: String,
    shape: Vec<usize>,
    /// `None` is random.
    constant: Option<f32>,
}

impl Tiny {
    pub fn of(family: Family) -> Self {
        Self {
            family,
            architecture: family.architecture(),
            seed: 7,
            layers: 6,
            width: 128,
            feed_forward: 256,
            heads: 4,
            kv_heads: 2,
            head: HEAD,
            context: 65_536,
            script: Vec::new(),
            markup: None,
            splitter: "smollm",
            is_hollow: false,
            window: 128,
            rope_base: 1e4,
            has_long_rope: false,
            merged: None,
            is_reranker: false,
            extra: Vec::new(),
            fractions: Vec::new(),
            experts: if family == Family::Experts { (8, 2) } else { (0, 0) },
            changed_parts: Vec::new(),
        }
    }

    /// As cheap as a model can be, for tests that need length.
    pub fn thin() -> Self {
        let plain = Self::of(Family::Plain);
        Self { layers: 1, width: 32, feed_forward: 32, heads: 1, kv_heads: 1, ..plain }
    }

    pub fn encoder() -> Self {
        Self {
            context: 512,
            kv_heads: 4,
            extra: vec![("tokenizer.ggml.token_type_count", 2)],
            ..Self::of(Family::Encoder)
        }
    }

    pub fn write(&self, path: &Path) {
        let parts = self.parts();
        let tensors: Vec<_> = parts.iter().map(|part| self.tensor(part)).collect();
        if self.is_hollow {
            let (header, data_bytes) =
                gguf::header(&self.metadata(), &tensors, |tensor| tensor.storage());
            std::fs::write(path, &header).unwrap();
            let file = std::fs::File::options().write(true).open(path).unwrap();
            return file.set_len(header.len() as u64 + data_bytes).unwrap();
        }
        gguf::write(path, &self.metadata(), &tensors).unwrap();
    }

    pub fn bytes(&self) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        self.write(file.path());
        std::fs::read(file).unwrap()
    }

    /// Writes `NAME-00001-of-00002.gguf` and its second half.
    pub fn write_split(&self, folder: &Path, name: &str) {
        let parts = self.parts();
        for (index, half) in parts.chunks(parts.len().div_ceil(2)).enumerate() {
            let mut metadata = if index == 0 { self.metadata() } else { Vec::new() };
            metadata.extend([
                ("split.no".into(), Value::U16(index as u16)),
                ("split.count".into(), Value::U16(2)),
                ("split.tensors.count".into(), Value::I32(parts.len() as i32)),
            ]);
            let tensors: Vec<_> = half.iter().map(|part| self.tensor(part)).collect();
            let path = folder.join(format!("{name}-{:05}-of-00002.gguf", index + 1));
            gguf::write(&path, &metadata, &tensors).unwrap();
        }
    }

    fn head(&self) -> usize {
        if self.is_hollow { self.width / self.heads } else { self.head }
    }

    fn attends(&self, layer: usize) -> bool {
        match self.family {
            Family::Hybrid | Family::Delta => layer % 3 == 2 || layer == self.layers,
            family => family != Family::Recurrent,
        }
    }

    /// Of an assistant. llama.cpp insists that its own differs.
    fn targets_width(&self) -> usize {
        self.width - HEAD
    }

    fn blocks(&self) -> usize {
        self.layers + usize::from(self.family == Family::Delta)
    }

    fn metadata(&self) -> Vec<(String, Value)> {
        let count = |count: usize| Value::U32(count as u32);
        let kv_heads = |layer| count(if self.attends(layer) { self.kv_heads } else { 0 });
        let mut fields = vec![
            ("block_count", count(self.blocks())),
            ("context_length", count(self.context)),
            ("embedding_length", count(self.width)),
            ("feed_forward_length", count(self.feed_forward)),
            ("attention.head_count", count(self.heads)),
            ("attention.key_length", count(self.head())),
            ("attention.value_length", count(self.head())),
            ("attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
            ("rope.freq_base", Value::F32(self.rope_base)),
            match self.family {
                Family::Hybrid => (
                    "attention.head_count_kv",
                    Value::List((0..self.layers).map(kv_heads).collect()),
                ),
                _ => ("attention.head_count_kv", count(self.kv_heads)),
            },
        ];
        let state = |inner, size, rank| {
            let keys =
                ["ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"];
            keys.into_iter().zip([4, inner, size, rank].map(count))
        };
        match self.family {
            Family::Plain | Family::Experts => {}
            Family::Window => fields.push(("attention.sliding_window", count(self.window))),
            Family::Gemma4 | Family::Assistant => {
                let has_window = (0..self.layers).map(|layer| Value::Bool(layer % 3 != 2));
                fields.extend([
                    ("attention.sliding_window", count(self.window)),
                    ("attention.sliding_window_pattern", Value::List(has_window.collect())),
                    ("attention.key_length_swa", count(self.head())),
                    ("attention.value_length_swa", count(self.head())),
                    ("attention.shared_kv_layers", count(3)),
                    ("embedding_length_per_layer_input", count(0)),
                ]);
            }
            Family::Hybrid => fields.push(("shortconv.l_cache", count(3))),
            Family::Delta => fields.extend(state(2 * HEAD, HEAD, 2).chain([
                ("ssm.group_count", count(2)),
                ("full_attention_interval", count(3)),
                ("nextn_predict_layers", count(1)),
                ("rope.dimension_sections", Value::List([6, 5, 5, 0].map(Value::I32).into())),
            ])),
            Family::Recurrent => fields.extend(state(2 * self.width, 16, 8)),
            Family::Encoder => fields.extend([
                ("attention.causal", Value::Bool(false)),
                ("attention.layer_norm_epsilon", Value::F32(1e-5)),
                ("pooling_type", count(1)),
            ]),
        }
        if self.family == Family::Assistant {
            fields.extend([
                ("embedding_length_out", count(self.targets_width())),
                ("nextn_predict_layers", count(self.layers)),
            ]);
        }
        if let (all @ 1.., used) = self.experts {
            fields.extend([("expert_count", count(all)), ("expert_used_count", count(used))]);
        }
        fields.extend(
            self.has_long_rope.then(|| ("rope.scaling.type", Value::Text("longrope".into()))),
        );
        if self.architecture == "qwen2vl" {
            fields.push((
                "rope.dimension_sections",
                Value::List([6, 5, 5, 0].map(Value::I32).into()),
            ));
        }
        if self.is_reranker {
            let labels = ["yes", "no"].map(|label| Value::Text(label.into()));
            fields.retain(|(key, _)| *key != "pooling_type");
            fields.extend([
                ("pooling_type", count(4)),
                ("classifier.output_labels", Value::List(labels.into())),
            ]);
        }
        let template = Value::Text("<|im_start|>{query}: {document}<|im_end|>".into());
        let template =
            self.is_reranker.then(|| ("tokenizer.chat_template.rerank".into(), template));
        let architecture = self.architecture;
        let fields =
            fields.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value));
        let general = ("general.architecture".into(), Value::Text(architecture.into()));
        let extra = self.extra.iter().map(|&(key, value)| (key.into(), count(value)));
        [general]
            .into_iter()
            .chain(fields)
            .chain(extra)
            .chain(self.fractions.iter().map(|&(key, value)| (key.into(), Value::F32(value))))
            .chain(template)
            .chain(vocab::metadata(&self.script, self.markup.as_ref(), self.splitter))
            .collect()
    }

    fn parts(&self) -> Vec<Part> {
        let tokens = vocab::names_with(&self.script, self.markup.as_ref()).len();
        let width = self.width;
        let last_norm =
            if self.family == Family::Hybrid { "token_embd_norm" } else { "output_norm" };
        let mut parts =
            vec![matrix("token_embd", &[tokens, width]), matrix("output", &[tokens, width])];
        parts.push(norm(last_norm, width));
        if self.family == Family::Encoder {
            parts.truncate(1);
            parts.push(matrix("position_embd", &[self.context, width]));
            parts.extend(biased_norm("token_embd_norm", width));
        }
        parts.extend(self.is_reranker.then(|| matrix("cls.output", &[2, width])));
        if self.architecture == "gemma2" || self.family == Family::Assistant {
            parts.remove(1);
        }
        if matches!(self.family, Family::Gemma4 | Family::Assistant) {
            parts.push(norm("rope_freqs", self.head() / 2));
        }
        if self.family == Family::Assistant {
            parts.extend([
                matrix("nextn.pre_projection", &[width, 2 * self.targets_width()]),
                matrix("nextn.post_projection", &[self.targets_width(), width]),
            ]);
        }
        if self.has_long_rope {
            parts.extend([
                filled("rope_factors_long.weight", &[HEAD / 2], 8.0),
                norm("rope_factors_short", HEAD / 2),
            ]);
        }
        for layer in 0..self.blocks() {
            let named = |part: Part| Part { name: format!("blk.{layer}.{}", part.name), ..part };
            let mut own: Vec<_> = self.mixer(layer).into_iter().chain(self.rest(layer)).collect();
            for (name, shape) in &self.changed_parts {
                own.retain(|part| part.name != *name);
                let constant = name.contains("norm").then_some(1.0);
                own.extend((!shape.is_empty()).then(|| Part {
                    name: (*name).into(),
                    shape: shape.clone(),
                    constant,
                }));
            }
            parts.extend(own.into_iter().map(named));
        }
        parts
    }

    /// What carries information between tokens.
    fn mixer(&self, layer: usize) -> Vec<Part> {
        let width = self.width;
        let head = self.head();
        let inner = 2 * self.width;
        match self.family {
            Family::Assistant => vec![
                matrix("attn_q", &[self.heads * head, width]),
                matrix("attn_output", &[width, self.heads * head]),
                norm("attn_q_norm", head),
                norm("layer_output_scale", 1),
            ],
            family if self.attends(layer) => {
                let gates = if family == Family::Delta { 2 } else { 1 };
                let mut parts = vec![
                    matrix("attn_q", &[gates * self.heads * head, width]),
                    matrix("attn_k", &[self.kv_heads * head, width]),
                    matrix("attn_v", &[self.kv_heads * head, width]),
                    matrix("attn_output", &[width, self.heads * head]),
                ];
                if !["llama", "bert", "gemma2", "qwen2vl"].contains(&self.architecture)
                    && (self.architecture == "qwen3" || family.architecture() != "llama")
                {
                    // Gemma 4 has the scale of its attention in this norm.
                    let scale =
                        if family == Family::Gemma4 { (head as f32).sqrt().recip() } else { 1.0 };
                    parts.extend([
                        filled("attn_q_norm.weight", &[head], scale),
                        norm("attn_k_norm", head),
                    ]);
                }
                parts
            }
            Family::Hybrid => vec![
                matrix("shortconv.conv", &[width, 3]),
                matrix("shortconv.in_proj", &[3 * width, width]),
                matrix("shortconv.out_proj", &[width, width]),
            ],
            Family::Delta => vec![
                matrix("attn_qkv", &[6 * head, width]),
                matrix("attn_gate", &[2 * head, width]),
                matrix("ssm_conv1d", &[6 * head, 4]),
                matrix("ssm_beta", &[2, width]),
                matrix("ssm_alpha", &[2, width]),
                matrix("ssm_out", &[width, 2 * head]),
                norm("ssm_norm", head),
                filled("ssm_dt.bias", &[2], 0.0),
                filled("ssm_a", &[2], -0.01),
            ],
            _ => vec![
                matrix("ssm_in", &[2 * inner, width]),
                matrix("ssm_conv1d", &[inner, 4]),
                matrix("ssm_x", &[8 + 2 * 16, inner]),
                matrix("ssm_dt", &[inner, 8]),
                matrix("ssm_out", &[width, inner]),
                filled("ssm_conv1d.bias", &[inner], 0.0),
                filled("ssm_dt.bias", &[inner], -2.0),
                filled("ssm_a", &[inner, 16], -0.05),
                filled("ssm_d", &[inner], 1.0),
            ],
        }
    }

    fn rest(&self, layer: usize) -> Vec<Part> {
        let width = self.width;
        let wide = self.feed_forward;
        let norms: &[&str] = match self.family {
            Family::Recurrent => return vec![norm("attn_norm", width)],
            Family::Encoder => {
                let norms = ["attn_output_norm", "layer_output_norm"]
                    .into_iter()
                    .flat_map(|name| biased_norm(name, width));
                return norms
                    .chain([matrix("ffn_up", &[wide, width]), matrix("ffn_down", &[width, wide])])
                    .collect();
            }
            Family::Window | Family::Gemma4 | Family::Assistant => {
                &["attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"]
            }
            Family::Delta => &["attn_norm", "post_attention_norm"],
            _ => &["attn_norm", "ffn_norm"],
        };
        let mut parts: Vec<_> = norms.iter().map(|name| norm(name, width)).collect();
        for (name, rows, columns) in
            [("ffn_gate", wide, width), ("ffn_up", wide, width), ("ffn_down", width, wide)]
        {
            parts.push(match self.family {
                Family::Experts => matrix(&format!("{name}_exps"), &[8, rows, columns]),
                _ => matrix(name, &[rows, columns]),
            });
        }
        parts.extend((self.family == Family::Experts).then(|| matrix("ffn_gate_inp", &[8, width])));
        if layer == self.layers {
            parts.push(matrix("nextn.eh_proj", &[width, 2 * width]));
            parts.extend([norm("nextn.enorm", width), norm("nextn.hnorm", width)]);
        }
        parts
    }

    fn tensor<'a>(&'a self, part: &'a Part) -> Tensor<'a> {
        let width = *part.shape.last().unwrap();
        let script = vocab::script_tokens(&self.script, self.markup.as_ref());
        let row = move |row: usize| match part.constant {
            Some(value) => vec![value; width],
            None if !self.script.is_empty() => {
                let is_output =
                    self.family == Family::Assistant && part.name == "token_embd.weight";
                scripted_row(
                    &script,
                    if is_output { "output.weight" } else { &part.name },
                    row,
                    width,
                )
            }
            None if part.name == "cls.output.weight" => {
                random_row(self.seed, "output.weight", vocab::token(b"yn"[row]), width)
            }
            None => {
                let change =
                    self.merged.map(|seed| companions::change(seed, &part.name, row, width));
                let own = random_row(self.seed, &part.name, row, width).into_iter().enumerate();
                own.map(|(at, value)| value + change.as_ref().map_or(0.0, |change| change[at]))
                    .collect()
            }
        };
        Tensor {
            is_exact: part.name.ends_with("_exps.bias"),
            name: part.name.clone(),
            shape: part.shape.clone(),
            row: Box::new(move |at| Ok(row(at))),
        }
    }
}

/// Uniform, with a variance of one over the width.
pub fn random_row(seed: u64, name: &str, row: usize, width: usize) -> Vec<f32> {
    let mut bytes = vec![0; width];
    blake3::Hasher::new()
        .update(format!("{seed} {name} {row}").as_bytes())
        .finalize_xof()
        .fill(&mut bytes);
    let scale = (3.0 / width as f32).sqrt() / 127.5;
    bytes.into_iter().map(|byte| (f32::from(byte) - 127.5) * scale).collect()
}

fn matrix(name: &str, shape: &[usize]) -> Part {
    Part { name: format!("{name}.weight"), shape: shape.into(), constant: None }
}

fn norm(name: &str, width: usize) -> Part {
    filled(&format!("{name}.weight"), &[width], 1.0)
}

fn biased_norm(name: &str, width: usize) -> [Part; 2] {
    [norm(name, width), filled(&format!("{name}.bias"), &[width], 0.0)]
}

fn filled(name: &str, shape: &[usize], value: f32) -> Part {
    Part { name: name.into(), shape: shape.into(), constant: Some(value) }
}
