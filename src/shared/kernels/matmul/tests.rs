//! Every kernel that this CPU can run, against the product in `f64` of weights that are read here
//! one at a time.

use super::super::testing::{Random, on_threads, value_of};
use super::{FEWEST_ROWS, Inputs, Kernels, Matmul, Quant, Routing};

/// With the places of a block's `f16` scales.
const QUANTS: [(Quant, &[usize]); 9] = [
    (Quant::Q4_0, &[0]),
    (Quant::Q5_0, &[0]),
    (Quant::Q8_0, &[0]),
    (Quant::Q4K, &[0, 2]),
    (Quant::Q5K, &[0, 2]),
    (Quant::Q6K, &[208]),
    (Quant::Iq4Nl, &[0]),
    (Quant::Iq4Xs, &[0]),
    (Quant::Mxfp4, &[]),
];

fn weight(quant: Quant, block: &[u8], at: usize) -> f64 {
    const IQ4: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let half = |place: usize| value_of(u16::from_le_bytes([block[place], block[place + 1]]));
    // Of numbers of so many bits, which lie in layers of `layer` bytes from `start` on.
    let layered = |start: usize, layer: usize, bits: usize, at: usize| {
        let per_part = layer * 8 / bits;
        let byte = block[start + at / per_part * layer + at % layer];
        usize::from(byte) >> (at % per_part / layer * bits) & ((1 << bits) - 1)
    };
    let with_minimum = |number: usize| {
        let group = at / 32;
        let [scale, minimum] = [0, 1].map(|which| match group {
            0..4 => block[4 + 4 * which + group] & 63,
            _ => block[8 + group] >> (4 * which) & 15 | block[4 * which + group] >> 6 << 4,
        });
        half(0) * f64::from(scale) * number as f64 - half(2) * f64::from(minimum)
    };
    match quant {
        Quant::Q4_0 => half(0) * (layered(2, 16, 4, at) as f64 - 8.0),
        Quant::Q5_0 => {
            half(0) * ((layered(6, 16, 4, at) + 16 * layered(2, 1, 1, at)) as f64 - 16.0)
        }
        Quant::Q8_0 => half(0) * f64::from(block[2 + at] as i8),
        Quant::Q4K => with_minimum(layered(16, 32, 4, at)),
        Quant::Q5K => with_minimum(layered(48, 32, 4, at) + 16 * layered(16, 32, 1, at)),
        Quant::Q6K => {
            let number = layered(0, 64, 4, at) + 16 * layered(128, 32, 2, at);
            half(208) * f64::from(block[192 + at / 16] as i8) * (number as f64 - 32.0)
        }
        Quant::Iq4Nl => half(0) * f64::from(IQ4[layered(2, 16, 4, at)]),
        Quant::Iq4Xs => {
            let scale = layered(4, 1, 4, at / 32) + 16 * layered(2, 1, 2, at / 32);
            half(0) * (scale as f64 - 32.0) * f64::from(IQ4[layered(8, 16, 4, at)])
        }
        Quant::Mxfp4 => {
            let number = layered(1, 16, 4, at);
            let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][number % 8];
            2f64.powi(i32::from(block[0]) - 127) * if number < 8 { size } else { -size }
        }
    }
}

struct Case {
    quant: Quant,
    rows: usize,
    width: usize,
    weights: Vec<u8>,
    /// By token, and then by vector.
    inputs: Vec<f32>,
    per_token: usize,
    /// For each token, the experts that it has chosen and one that it has not.
    routing: Option<Vec<Vec<i32>>>,
}

impl Case {
    /// Each block of activations is whole numbers up to 127 and a scale, so rounding loses nothing.
    /// Some blocks have only the largest numbers, which is when a sum would overflow.
    fn new(seed: u64) -> Self {
        let random = &mut Random(seed);
        let (quant, scales) = QUANTS[seed as usize % QUANTS.len()];
        let block = quant.block_weights();
        let rows = FEWEST_ROWS + random.pick(&[0, 1, 16, 45, 96]);
        let width = random.pick(&[32, 224, 576, 1280, 2080usize]).next_multiple_of(block);
        let experts = random.pick(&[1, 5]);
        let most_tokens = random.pick(&[1, 3, 20, 20, 300 / experts]);
        let tokens = 1 + random.below(most_tokens);
        let used = 1 + random.below(3);
        let per_token = random.pick(&[1, used]);
        let mut weights = Vec::new();
        for _ in 0..experts * rows * width / block {
            let extreme =
                random.pick(&[None, None, None, Some(0), Some(0x77), Some(0x80), Some(0xff)]);
            let mut byte = |_| extreme.unwrap_or(random.below(256) as u8);
            let mut bytes: Vec<_> = (0..quant.row_bytes(block)).map(&mut byte).collect();
            for &place in scales {
                bytes[place..place + 2].copy_from_slice(&random.half(-7).to_le_bytes());
            }
            if quant == Quant::Mxfp4 {
                bytes[0] = 118 + random.below(4) as u8;
            }
            weights.extend(bytes);
        }
        let mut inputs = Vec::new();
        for _ in 0..tokens * per_token * width / block {
            let scale = random.pick(&[0.0, 0.001, -0.004]);
            let largest = random.below(block);
            let is_extreme = random.below(4) == 0;
            let item = |at| {
                if is_extreme || at == largest { 127.0 } else { random.below(255) as f32 - 127.0 }
            };
            inputs.extend((0..block).map(item).map(|item| item * scale));
        }
        let mut choose = |_| (0..=used).map(|_| random.below(experts) as i32).collect();
        let routing = (experts > 1).then(|| (0..tokens).map(&mut choose).collect());
        Self { quant, rows, width, weights, inputs, per_token, routing }
    }

    fn tokens(&self) -> usize {
        self.inputs.len() / self.width / self.per_token
    }

    fn outputs_per_token(&self) -> usize {
        self.routing.as_ref().map_or(self.per_token, |routing| routing[0].len() - 1)
    }

    /// Each product, with the sum of the sizes of its terms.
    fn defined(&self) -> Vec<(f64, f64)> {
        let block = self.quant.block_weights();
        let meant = |bytes| (0..block).map(move |at| weight(self.quant, bytes, at));
        let weights: Vec<_> =
            self.weights.chunks(self.quant.row_bytes(block)).flat_map(meant).collect();
        let mut products = Vec::new();
        for token in 0..self.tokens() {
            for place in 0..self.outputs_per_token() {
                let expert =
                    self.routing.as_ref().map_or(0, |routing| routing[token][place] as usize);
                let input =
                    &self.inputs[(token * self.per_token + place % self.per_token) * self.width..];
                for row in weights.chunks(self.width).skip(expert * self.rows).take(self.rows) {
                    let terms =
                        row.iter().zip(input).map(|(weight, &item)| weight * f64::from(item));
                    products.push(
                        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs())),
                    );
                }
            }
        }
        products
    }

    /// For the tokens from `first` on.
    fn computed(&self, first: usize, kernels: &Kernels, threads: usize) -> Vec<f32> {
        let Self { quant, rows, width, per_token, .. } = *self;
        let lines = self.tokens() - first;
        let chosen = self.routing.as_ref().map(|routing| routing[first..].concat());
        let used = self.outputs_per_token();
        let matmul = |output| Matmul {
            quant,
            rows,
            width,
            weights: self.weights.as_ptr(),
            inputs: Inputs {
                data: self.inputs[first * per_token * width..].as_ptr(),
                per_line: per_token,
                lines,
                strides: [width, per_token * width],
            },
            routing: chosen.as_ref().map(|chosen| Routing {
                chosen: chosen.as_ptr(),
                per_token: used,
                stride: used + 1,
                experts: self.weights.len() / rows / quant.row_bytes(width),
            }),
            output,
        };
        let shared_bytes = matmul(std::ptr::null_mut()).shared_bytes();
        // SAFETY: the case and the buffers have the sizes of the shape.
        on_threads(threads, lines * used * rows, shared_bytes, |team, output, shared| unsafe {
            matmul(output).compute(kernels, team, shared)
        })
    }
}

#[test]
fn every_kernel_is_within_a_millionth_and_gives_the_same_bits_in_any_batch() {
    for seed in 0..450 {
        let case = Case::new(seed);
        let defined = case.defined();
        let mut of_others = None;
        for kernels in Kernels::available() {
            let about =
                format!("{:?} with {}, seed {seed}", case.quant, kernels.instructions.name());
            let computed = case.computed(0, &kernels, 1 + seed as usize % 4);
            assert_eq!(computed.len(), defined.len());
            for (&computed, &(sum, size)) in computed.iter().zip(&defined) {
                let error = (f64::from(computed) - sum).abs();
                assert!(error <= 1e-6 * size + 1e-5, "{about}: {computed}, not {sum}");
            }
            for first in [case.tokens() / 3, case.tokens() - 1] {
                assert!(computed.ends_with(&case.computed(first, &kernels, 2)), "{about}");
            }
            assert!(*of_others.get_or_insert(computed.clone()) == computed, "{about}");
        }
    }
}

#[test]
fn an_activation_that_is_not_a_number_shows_in_the_output() {
    for seed in 0..QUANTS.len() as u64 {
        let mut case = Case::new(seed);
        case.inputs[5] = f32::NAN;
        for kernels in Kernels::available() {
            assert!(case.computed(0, &kernels, 1)[..case.rows].iter().all(|item| item.is_nan()));
        }
    }
}
