//! Heads in files of their own, for a tiny model. They are random, unless that recites a script.

use std::path::Path;

use super::gguf::{self, Tensor, Value};
use super::models::{HEAD, random_row};
use super::{Family, Tiny, vocab};

/// A matrix's name, its rows and its columns, and its value at each of them if there is a script.
type Matrix<'a> = (&'static str, usize, usize, &'a dyn Fn(usize, usize) -> f32);

const ZERO: &dyn Fn(usize, usize) -> f32 = &|_, _| 0.0;
const SAME: &dyn Fn(usize, usize) -> f32 = &|row, column| 8.0 * f32::from(row == column);
/// A hidden state is how many pieces have been said, and this adds one.
const NEXT: &dyn Fn(usize, usize) -> f32 = &|row, column| 8.0 * f32::from(row == column + 1);

impl Tiny {
    /// The head for this model of the family `Gemma4`.
    pub fn assistant(&self) -> Self {
        let script = self.script.clone();
        Self { layers: 3, width: self.width + HEAD, script, ..Self::of(Family::Assistant) }
    }
}

/// It is always right about a script, by counting on from the target's hidden state.
pub fn write_eagle(target: &Tiny, path: &Path) {
    let width = target.width;
    let matrices: [Matrix; 8] = [
        ("fc", width, 3 * width, &|row, column| f32::from(column == 2 * width + row)),
        ("blk.0.attn_q", width, 2 * width, ZERO),
        ("blk.0.attn_k", width, 2 * width, ZERO),
        ("blk.0.attn_v", width, 2 * width, ZERO),
        ("blk.0.attn_output", width, width, ZERO),
        ("blk.0.ffn_gate", width, width, SAME),
        ("blk.0.ffn_up", width, width, SAME),
        ("blk.0.ffn_down", width, width, NEXT),
    ];
    let settings = [
        ("target_hidden_size", Value::U32(width as u32)),
        ("norm_before_residual", Value::Bool(true)),
    ];
    write(target, "eagle3", settings.into(), &["blk.0.attn_norm_2"], &matrices, path);
}

/// It is right about the first token of each draft of a script. It attends evenly to the hidden
/// states in its KV, and counts on from the furthest.
pub fn write_dflash(target: &Tiny, path: &Path) {
    let width = target.width;
    let script = vocab::script_tokens(&target.script, None);
    let tokens = vocab::names(&target.script).len();
    let further = |row, column| if row == column && row > 0 { row as f32 } else { 0.0 };
    let matrices: [Matrix; 10] = [
        ("token_embd", tokens, width, ZERO),
        ("output", tokens, width, &|token, said| f32::from(script.get(said) == Some(&token))),
        ("fc", width, 3 * width, SAME),
        ("blk.0.attn_q", width, width, ZERO),
        ("blk.0.attn_k", width, width, ZERO),
        ("blk.0.attn_v", width, width, &further),
        ("blk.0.attn_output", width, width, NEXT),
        ("blk.0.ffn_gate", width, width, ZERO),
        ("blk.0.ffn_up", width, width, ZERO),
        ("blk.0.ffn_down", width, width, ZERO),
    ];
    let norms = ["enc.output_norm", "blk.0.attn_q_norm", "blk.0.attn_k_norm"];
    write(target, "dflash", vec![("block_size", Value::U32(16))], &norms, &matrices, path);
}

fn write(
    target: &Tiny,
    architecture: &str,
    mut settings: Vec<(&str, Value)>,
    norms: &[&str],
    matrices: &[Matrix],
    path: &Path,
) {
    let count = |count: usize| Value::U32(count as u32);
    settings.extend([
        ("block_count", count(1)),
        ("context_length", count(target.context)),
        ("embedding_length", count(target.width)),
        ("feed_forward_length", count(target.width)),
        ("attention.head_count", count(1)),
        ("attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
        ("target_layers", Value::List([1, 3, 5].map(Value::I32).into())),
    ]);
    let mut metadata = vec![
        ("general.architecture".into(), Value::Text(architecture.into())),
        ("tokenizer.ggml.mask_token_id".into(), count(0)),
    ];
    metadata
        .extend(settings.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value)));
    metadata.extend(vocab::metadata(&target.script, None, target.splitter));

    let norms = norms.iter().chain(&["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]);
    let norms = norms.map(|name| Tensor {
        name: format!("{name}.weight"),
        shape: vec![target.width],
        is_exact: false,
        row: Box::new(|_| Ok(vec![1.0; target.width])),
    });
    let matrices = matrices.iter().map(|&(name, rows, columns, value)| Tensor {
        name: format!("{name}.weight"),
        shape: vec![rows, columns],
        is_exact: false,
        row: Box::new(move |row| match target.script.is_empty() {
            true => Ok(random_row(target.seed, name, row, columns)),
            false => Ok((0..columns).map(|column| value(row, column)).collect()),
        }),
    });
    gguf::write(path, &metadata, &norms.chain(matrices).collect::<Vec<_>>()).unwrap();
}
