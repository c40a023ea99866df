//! The two graphs: one reads a source, and one continues replies.

use std::ops::Range;

use super::positions::{self, Side};
use super::sizes::Family;
use super::weights::Weights;
use crate::shared::llama::{Graph, Reading, Tensor, Tensors};

/// For each layer of the decoder, a slot has these in turn.
#[derive(Clone, Copy)]
pub enum Kv {
    SourceKeys,
    SourceValues,
    ReplyKeys,
    ReplyValues,
}

/// One sequence's share of a step.
pub struct Span<'a> {
    pub kv: &'a Tensors,
    pub source_length: usize,
    /// Of the tokens that it computes now.
    pub positions: Range<usize>,
    /// After how many of the last of those it needs logits.
    pub outputs: usize,
}

struct Layers<'a> {
    graph: &'a Graph,
    weights: &'a Weights,
}

impl Kv {
    pub const PER_LAYER: usize = 4;

    fn of(self, slot: &Tensors, layer: usize) -> Tensor<'_> {
        slot.get(Self::PER_LAYER * layer + self as usize)
    }
}

/// Fills a slot with the keys and values of a source that has `length` positions. `input` is a
/// spectrogram with two frames for each, or else the embeddings of a text.
pub fn encoder(
    weights: &Weights,
    slot: &Tensors,
    length: usize,
    input: Vec<f32>,
    reading: Reading,
) -> Graph {
    let sizes = weights.sizes;
    let tensors = 64 * (1 + sizes.encoder_layers + sizes.decoder_layers);
    let graph = Graph::new(weights.device, tensors, reading);
    let layers = Layers { graph: &graph, weights };
    let (mut x, bias) = match sizes.mels() {
        Some(mels) => (layers.listen(graph.input(&[2 * length, mels], || input)), None),
        None => {
            (graph.input(&[sizes.width, length], || input), layers.bias(Side::Encoder, 0..length))
        }
    };
    for layer in 0..sizes.encoder_layers {
        let name = format!("enc.blk.{layer}.attn");
        let [queries, keys, values] = layers.project(&name, x);
        let mixed = layers.attend([queries, graph.halved(keys), graph.halved(values)], bias);
        x = graph.add(x, layers.linear(&format!("{name}_o"), mixed));
        x = layers.feed_forward(&format!("enc.blk.{layer}.ffn"), x);
    }
    let read = layers.norm("enc.output_norm", x);
    for layer in 0..sizes.decoder_layers {
        for (part, kv) in [("k", Kv::SourceKeys), ("v", Kv::SourceValues)] {
            let rows = layers.linear(&format!("dec.blk.{layer}.cross_attn_{part}"), read);
            graph.store(rows, kv.of(slot, layer), 0);
        }
    }
    graph
}

/// `input` has the embeddings of all spans' tokens, and the output has the logits that they ask for.
/// The spans share each product with the weights, and attend apart.
pub fn decoder(weights: &Weights, spans: &[Span], input: Vec<f32>, reading: Reading) -> Graph {
    let sizes = weights.sizes;
    let tensors = 64 * (1 + sizes.decoder_layers) * (1 + spans.len());
    let graph = Graph::new(weights.device, tensors, reading);
    let layers = Layers { graph: &graph, weights };
    let mut rows = Vec::<Range<usize>>::new();
    let mut outputs = Vec::new();
    for span in spans {
        let start = rows.last().map_or(0, |last| last.end);
        let end = start + span.positions.len();
        rows.push(start..end);
        outputs.extend(end - span.outputs..end);
    }
    let bias = |span: &Span| layers.bias(Side::Decoder, span.positions.clone());
    let biases: Vec<_> = spans.iter().map(bias).collect();

    let mut x = graph.input(&[sizes.width, rows[rows.len() - 1].end], || input);
    for layer in 0..sizes.decoder_layers {
        let name = format!("dec.blk.{layer}.attn");
        let projected = layers.project(&name, x);
        let over_reply = spans.iter().zip(&rows).zip(&biases).map(|((span, rows), &bias)| {
            let [queries, keys, values] = projected.map(|all| graph.rows(all, rows.clone()));
            let [keys, values] =
                [(keys, Kv::ReplyKeys), (values, Kv::ReplyValues)].map(|(new, kv)| {
                    graph.store(new, kv.of(span.kv, layer), span.positions.start);
                    graph.rows(kv.of(span.kv, layer), 0..span.positions.end)
                });
            layers.attend([queries, keys, values], bias)
        });
        x = graph.add(x, layers.linear(&format!("{name}_o"), layers.stack(over_reply)));

        let name = format!("dec.blk.{layer}.cross_attn");
        let queries = layers.linear(&format!("{name}_q"), layers.norm(&format!("{name}_norm"), x));
        let over_source = spans.iter().zip(&rows).map(|(span, rows)| {
            let [keys, values] = [Kv::SourceKeys, Kv::SourceValues]
                .map(|kv| graph.rows(kv.of(span.kv, layer), 0..span.source_length));
            layers.attend([graph.rows(queries, rows.clone()), keys, values], None)
        });
        x = graph.add(x, layers.linear(&format!("{name}_o"), layers.stack(over_source)));
        x = layers.feed_forward(&format!("dec.blk.{layer}.ffn"), x);
    }
    let mut last = layers.norm("dec.output_norm", graph.picked_rows(x, &outputs));
    if let Family::T5 { ties_output: true, .. } = sizes.family {
        last = graph.scale(last, (sizes.width as f32).sqrt().recip());
    }
    graph.set_output(graph.product(layers.tensor(sizes.output_name()), last));
    graph
}

impl<'a> Layers<'a> {
    fn tensor(&self, name: &str) -> Tensor<'a> {
        self.weights.get(name).expect("the sizes list every tensor")
    }

    fn is_whisper(&self) -> bool {
        self.weights.sizes.mels().is_some()
    }

    fn with_bias(&self, name: &str, x: Tensor<'a>) -> Tensor<'a> {
        self.weights.get(&format!("{name}.bias")).map_or(x, |bias| self.graph.add(x, bias))
    }

    fn linear(&self, name: &str, x: Tensor<'a>) -> Tensor<'a> {
        let weights = self.tensor(&format!("{name}.weight"));
        // T5's sums overflow half precision.
        let product = if self.is_whisper() { Graph::product } else { Graph::precise_product };
        self.with_bias(name, product(self.graph, weights, x))
    }

    /// For an `x` that no norm has bounded. T5's overflows when a device rounds it to half
    /// precision, so it passes through the product at a fraction of its size.
    fn linear_of_unbounded(&self, name: &str, x: Tensor<'a>) -> Tensor<'a> {
        const HEADROOM: f32 = 64.0;
        if self.is_whisper() {
            return self.linear(name, x);
        }
        self.graph.scale(self.linear(name, self.graph.scale(x, HEADROOM.recip())), HEADROOM)
    }

    fn norm(&self, name: &str, x: Tensor<'a>) -> Tensor<'a> {
        let graph = self.graph;
        let epsilon = self.weights.epsilon;
        let x = if self.is_whisper() {
            graph.layer_norm(x, epsilon)
        } else {
            graph.rms_norm(x, epsilon)
        };
        self.with_bias(name, graph.multiply(x, self.tensor(&format!("{name}.weight"))))
    }

    fn listen(&self, spectrogram: Tensor<'a>) -> Tensor<'a> {
        let convolve = |name: &str, signal, stride| {
            let kernel = self.tensor(&format!("{name}.weight"));
            self.graph.gelu(self.with_bias(name, self.graph.convolve(kernel, signal, stride)))
        };
        let first = self.graph.transposed(convolve("enc.conv_1", spectrogram, 1));
        self.graph.add(convolve("enc.conv_2", first, 2), self.tensor("enc.position_embd.weight"))
    }

    /// `None` if it would be all zeros.
    fn bias(&self, side: Side, queries: Range<usize>) -> Option<Tensor<'a>> {
        let table = self.weights.distance_biases.as_ref().map(|tables| &tables[side as usize][..]);
        let shape = [queries.end, queries.len(), table.map_or(1, |_| self.weights.sizes.heads)];
        (table.is_some() || queries.len() > 1)
            .then(|| self.graph.input(&shape, || positions::bias(side, queries, table)))
    }

    /// Queries, keys and values.
    fn project(&self, name: &str, x: Tensor<'a>) -> [Tensor<'a>; 3] {
        let x = self.norm(&format!("{name}_norm"), x);
        ["q", "k", "v"].map(|part| self.linear(&format!("{name}_{part}"), x))
    }

    fn attend(&self, inputs: [Tensor<'a>; 3], bias: Option<Tensor<'a>>) -> Tensor<'a> {
        let sizes = self.weights.sizes;
        let head = (sizes.attention_width / sizes.heads) as f32;
        let scale = if self.is_whisper() { head.sqrt().recip() } else { 1.0 };
        self.graph.attention(inputs, bias, sizes.heads, scale)
    }

    fn stack(&self, parts: impl Iterator<Item = Tensor<'a>>) -> Tensor<'a> {
        parts.reduce(|above, below| self.graph.stacked(above, below)).expect("a step has a span")
    }

    fn feed_forward(&self, name: &str, x: Tensor<'a>) -> Tensor<'a> {
        let graph = self.graph;
        let normed = self.norm(&format!("{name}_norm"), x);
        let wide = self.linear(&format!("{name}_up"), normed);
        let active = match self.weights.sizes.family {
            Family::Whisper { .. } => graph.gelu(wide),
            Family::T5 { is_gated: false, .. } => graph.relu(wide),
            Family::T5 { is_gated: true, .. } => {
                graph.multiply(graph.gelu(self.linear(&format!("{name}_gate"), normed)), wide)
            }
        };
        graph.add(x, self.linear_of_unbounded(&format!("{name}_down"), active))
    }
}
