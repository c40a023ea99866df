//! A tiny random Evo2 with one layer of each kind, and what it should predict, in double precision.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::pytorch::Pickle;

const WIDTH: usize = 256;
const HEAD: usize = 128;
const INNER: usize = 64;
const GROUPS: usize = 16;
const POLES: usize = 16;
const LAYERS: usize = 4;

/// A row for each token.
type Rows = Vec<Vec<f64>>;

/// Each tensor's shape and values, by the name that it is published under.
pub struct Evo2(BTreeMap<String, (Vec<usize>, Vec<f32>)>);

pub fn bases(seed: u64, length: usize) -> String {
    let mut random = StdRng::seed_from_u64(seed);
    (0..length).map(|_| ['A', 'C', 'G', 'T'][random.random_range(0..4)]).collect()
}

impl Evo2 {
    pub fn new() -> Self {
        let mut random = StdRng::seed_from_u64(2);
        let mut tensors = BTreeMap::new();
        let mut add = |name: &str, shape: &[usize], middle: f32, reach: f32| {
            let values = (0..shape.iter().product())
                .map(|_: usize| middle + reach * random.random_range(-1.0..1.0));
            tensors.insert(name.to_owned(), (shape.to_vec(), values.collect()));
        };
        add("embedding_layer.weight", &[512, WIDTH], 0.0, 0.2);
        add("norm.scale", &[WIDTH], 1.0, 0.3);
        for layer in 0..LAYERS {
            let mut add = |name: &str, shape: &[usize], middle, reach| {
                add(&format!("blocks.{layer}.{name}"), shape, middle, reach)
            };
            let [input, output] = projections(layer);
            add("pre_norm.scale", &[WIDTH], 1.0, 0.3);
            add("post_norm.scale", &[WIDTH], 1.0, 0.3);
            add(&format!("{input}.weight"), &[3 * WIDTH, WIDTH], 0.0, 0.12);
            add(&format!("{output}.weight"), &[WIDTH, WIDTH], 0.0, 0.06);
            add(&format!("{output}.bias"), &[WIDTH], 0.0, 0.1);
            add("mlp.l1.weight", &[INNER, WIDTH], 0.0, 0.1);
            add("mlp.l2.weight", &[INNER, WIDTH], 0.0, 0.1);
            add("mlp.l3.weight", &[WIDTH, INNER], 0.0, 0.1);
            if layer < 3 {
                add("filter.short_filter_weight", &[3 * WIDTH, 1, 3], 0.0, 0.8);
            }
            match layer {
                0 => add("filter.h", &[GROUPS, 1, 7], 0.0, 0.6),
                1 => add("filter.h", &[GROUPS, 1, 128], 0.0, 0.15),
                2 => {
                    add("filter.log_poles", &[WIDTH, POLES, 1], -0.101, 0.1);
                    add("filter.residues", &[WIDTH, POLES], 0.0, 0.15);
                }
                _ => add("inner_mha_cls.rotary_emb.inv_freq", &[HEAD / 2], 0.5, 0.5),
            }
            if (1..3).contains(&layer) {
                add("filter.D", &[WIDTH], 0.0, 1.0);
            }
        }
        Self(tensors)
    }

    pub fn scale(&mut self, name: &str, factor: f32) {
        self.0.get_mut(name).unwrap().1.iter_mut().for_each(|value| *value *= factor);
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name).unwrap();
    }

    pub fn pickle(&self) -> Pickle {
        let mut pickle = Pickle::default();
        self.0.iter().for_each(|(name, (shape, values))| pickle.tensor(name, shape, values));
        pickle.result("blocks.0.projections._extra_state", "_io", "BytesIO", "");
        pickle
    }

    /// Of each token but the first. The positions are divided by `rope_scale`.
    pub fn logprobs(&self, tokens: &[usize], rope_scale: f64) -> Vec<f64> {
        let embeddings = self.values("embedding_layer.weight");
        let mut stream: Rows =
            tokens.iter().map(|token| embeddings[token * WIDTH..][..WIDTH].into()).collect();
        for layer in 0..LAYERS {
            let own = |name: &str| self.values(&format!("blocks.{layer}.{name}"));
            let [input, output] = projections(layer);
            let projected =
                times(&normed(&stream, &own("pre_norm.scale")), &own(&format!("{input}.weight")));
            let mixed = if layer == 3 {
                attended(&projected, rope_scale)
            } else {
                hyena(&projected, layer, own)
            };
            let bias = own(&format!("{output}.bias"));
            let added = times(&mixed, &own(&format!("{output}.weight")));
            stream =
                table(&stream, WIDTH, |token, at| stream[token][at] + added[token][at] + bias[at]);

            let inputs = normed(&stream, &own("post_norm.scale"));
            let [gate, up] =
                ["mlp.l1.weight", "mlp.l2.weight"].map(|name| times(&inputs, &own(name)));
            let activated = |value| if layer == 0 { gelu(value) } else { value };
            let inner =
                table(&stream, INNER, |token, at| activated(gate[token][at]) * up[token][at]);
            let added = times(&inner, &own("mlp.l3.weight"));
            stream = table(&stream, WIDTH, |token, at| stream[token][at] + added[token][at]);
        }
        let logits = times(&normed(&stream, &self.values("norm.scale")), &embeddings);
        let logprob = |(row, &next): (&Vec<f64>, &usize)| {
            row[next] - row.iter().map(|logit| logit.exp()).sum::<f64>().ln()
        };
        logits.iter().zip(&tokens[1..]).map(logprob).collect()
    }

    fn values(&self, name: &str) -> Vec<f64> {
        self.0[name].1.iter().copied().map(f64::from).collect()
    }
}

fn projections(layer: usize) -> [&'static str; 2] {
    match layer {
        3 => ["inner_mha_cls.Wqkv", "inner_mha_cls.out_proj"],
        _ => ["projections", "out_filter_dense"],
    }
}

/// With as many rows as `like`.
fn table(like: &Rows, width: usize, value: impl Fn(usize, usize) -> f64) -> Rows {
    (0..like.len()).map(|token| (0..width).map(|at| value(token, at)).collect()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn times(rows: &Rows, matrix: &[f64]) -> Rows {
    rows.iter()
        .map(|row| matrix.chunks(row.len()).map(|weights| dot(row, weights)).collect())
        .collect()
}

fn normed(rows: &Rows, scale: &[f64]) -> Rows {
    let sizes = Vec::from_iter(rows.iter().map(|row| (dot(row, row) / WIDTH as f64).sqrt() + 1e-6));
    table(rows, WIDTH, |token, at| scale[at] * rows[token][at] / sizes[token])
}

/// By integrating the normal distribution.
fn gelu(value: f64) -> f64 {
    let step = value / 100.0;
    let density = |at: i32| (-((f64::from(at) + 0.5) * step).powi(2) / 2.0).exp();
    value * (0.5 + (0..100).map(density).sum::<f64>() * step / std::f64::consts::TAU.sqrt())
}

/// `response` is how much a channel's input counts so many tokens later.
fn convolved(rows: &Rows, response: impl Fn(usize, usize) -> f64) -> Rows {
    let responses = table(rows, rows[0].len(), |age, channel| response(channel, age));
    table(rows, rows[0].len(), |token, at| {
        (0..=token).map(|age| responses[age][at] * rows[token - age][at]).sum()
    })
}

fn hyena(projected: &Rows, layer: usize, own: impl Fn(&str) -> Vec<f64>) -> Rows {
    let first = own("filter.short_filter_weight");
    let smoothed =
        convolved(projected, |at, age| if age < 3 { first[3 * at + 2 - age] } else { 0.0 });
    let product = table(projected, WIDTH, |token, at| {
        smoothed[token][3 * at + 1] * smoothed[token][3 * at + 2]
    });
    let group = |channel: usize| channel / (WIDTH / GROUPS);
    let filtered = if layer == 2 {
        let [logs, residues] = ["filter.log_poles", "filter.residues"].map(&own);
        let term = |pole: usize, age: usize| residues[pole] * (logs[pole] * age as f64).exp();
        convolved(&product, |at, age| (at * POLES..).take(POLES).map(|pole| term(pole, age)).sum())
    } else {
        let taps = own("filter.h");
        convolved(&product, |at, age| match (layer, age) {
            (0, ..7) => taps[7 * group(at) + 6 - age],
            (1, ..128) => taps[128 * group(at) + age],
            _ => 0.0,
        })
    };
    let skip = if layer == 0 { vec![0.0; WIDTH] } else { own("filter.D") };
    table(projected, WIDTH, |token, at| {
        smoothed[token][3 * at] * (filtered[token][at] + skip[at] * product[token][at])
    })
}

fn attended(projected: &Rows, rope_scale: f64) -> Rows {
    let mut outputs = vec![Vec::new(); projected.len()];
    for start in (0..3 * WIDTH).step_by(3 * HEAD) {
        let [queries, keys] = [start, start + HEAD].map(|start| {
            table(projected, HEAD, |token, at| {
                let pair = at % (HEAD / 2);
                let angle =
                    token as f64 / rope_scale * 1e4_f64.powf(-2.0 * pair as f64 / HEAD as f64);
                let [a, b] = [pair, pair + HEAD / 2].map(|at| projected[token][start + at]);
                if at == pair {
                    a * angle.cos() - b * angle.sin()
                } else {
                    b * angle.cos() + a * angle.sin()
                }
            })
        });
        for (token, output) in outputs.iter_mut().enumerate() {
            let weight = |key: &Vec<f64>| (dot(&queries[token], key) / (HEAD as f64).sqrt()).exp();
            let weights = Vec::from_iter(keys[..=token].iter().map(weight));
            let total: f64 = weights.iter().sum();
            let mean = |at: usize| {
                weights.iter().zip(projected).map(|(weight, row)| weight * row[at]).sum::<f64>()
                    / total
            };
            output.extend((start + 2 * HEAD..start + 3 * HEAD).map(mean));
        }
    }
    outputs
}
