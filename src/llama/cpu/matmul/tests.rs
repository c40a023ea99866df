//! Every kernel that this CPU can run, against the product in `f64`.

use super::super::testing::{Random, on_threads, value_of};
use super::{BLOCK, BLOCK_BYTES, Kernels, LINE, Matmul};

struct Case {
    rows: usize,
    width: usize,
    weights: Vec<u8>,
    activations: Vec<f32>,
}

impl Case {
    /// Each block of activations is whole numbers up to 127 and a scale, so rounding loses nothing.
    fn new(random: &mut Random) -> Self {
        let (rows, blocks) = (LINE * (1 + random.below(12)), random.pick(&[1, 2, 7, 18, 49, 170]));
        let most_tokens = random.pick(&[3, 20, 150]);
        let (mut weights, mut activations) = (Vec::new(), Vec::new());
        for _ in 0..rows * blocks {
            weights.extend(random.half(-7).to_ne_bytes());
            weights.extend((0..BLOCK).map(|_| random.below(256) as u8));
        }
        for _ in 0..(1 + random.below(most_tokens)) * blocks {
            let (scale, largest) = (random.pick(&[0.0, 0.001, -0.004]), random.below(BLOCK));
            let item = |at| if at == largest { 127.0 } else { random.below(255) as f32 - 127.0 };
            activations.extend((0..BLOCK).map(item).map(|item| item * scale));
        }
        Self { rows, width: blocks * BLOCK, weights, activations }
    }

    fn defined(&self) -> Vec<f64> {
        let meant = |block: &[u8]| {
            let scale = value_of(u16::from_ne_bytes([block[0], block[1]]));
            block[2..].iter().map(|&item| f64::from(item as i8) * scale).collect::<Vec<_>>()
        };
        let weights: Vec<_> = self.weights.chunks(BLOCK_BYTES).flat_map(meant).collect();
        let dot = |row: &[f64], token: &[f32]| {
            row.iter().zip(token).map(|(a, &b)| a * f64::from(b)).sum()
        };
        let tokens = self.activations.chunks(self.width);
        tokens
            .flat_map(|token| weights.chunks(self.width).map(move |row| dot(row, token)))
            .collect()
    }

    /// For the tokens from `first` on.
    fn computed(&self, first: usize, kernels: &Kernels, threads: usize) -> Vec<f32> {
        let activations = &self.activations[first * self.width..];
        let (rows, blocks, tokens) =
            (self.rows, self.width / BLOCK, activations.len() / self.width);
        let matmul = |output| {
            let (weights, activations) =
                (self.weights.as_ptr(), (activations.as_ptr(), self.width));
            Matmul { rows, blocks, tokens, weights, activations, output }
        };
        let shared_bytes = matmul(std::ptr::null_mut()).shared_bytes();
        // SAFETY: the case and the buffers have the sizes of the shape.
        on_threads(threads, tokens * rows, shared_bytes, |team, output, shared| unsafe {
            matmul(output).compute(kernels, team, shared)
        })
    }
}

#[test]
fn every_kernel_is_within_a_ten_thousandth_and_gives_the_same_bits_in_any_batch() {
    for seed in 0..100 {
        let random = &mut Random(seed);
        let case = Case::new(random);
        let (defined, first) = (case.defined(), random.below(case.activations.len() / case.width));
        for kernels in Kernels::available() {
            let computed = case.computed(0, &kernels, 1 + random.below(4));
            for (&computed, defined) in computed.iter().zip(&defined) {
                let error = (f64::from(computed) - defined).abs();
                assert!(error < 1e-4, "{}, seed {seed}: {computed}, not {defined}", kernels.name);
            }
            assert!(
                computed.ends_with(&case.computed(first, &kernels, 2)),
                "{}, seed {seed}",
                kernels.name
            );
        }
    }
}

#[test]
fn an_activation_that_is_not_a_number_shows_in_the_output() {
    let mut case = Case::new(&mut Random(0));
    case.activations[5] = f32::NAN;
    for kernels in Kernels::available() {
        assert!(case.computed(0, &kernels, 1)[..case.rows].iter().all(|item| item.is_nan()));
    }
}
