//! The filters against their definitions, in double precision.

use super::super::testing::Random;
use super::*;

struct Case {
    channels: usize,
    tokens: usize,
    /// By sequence.
    inputs: Vec<Vec<f32>>,
    /// The taps, or the poles.
    weights: Vec<f32>,
    residues: Option<Vec<f32>>,
}

impl Case {
    fn draw(random: &mut Random) -> Self {
        let channels = LINE * (1 + random.below(5));
        let tokens = 1 + random.below(200);
        let sequences = 1 + random.below(3);
        let order = random.pick(&[3, 7, 128, POLES]);
        let mut rows = |count| Vec::from_iter((0..count * channels).map(|_| random.float()));
        Self {
            inputs: (0..sequences).map(|_| rows(tokens)).collect(),
            weights: rows(order),
            residues: (order == POLES).then(|| rows(POLES)),
            channels,
            tokens,
        }
    }

    fn order(&self) -> usize {
        self.weights.len() / self.channels
    }

    fn expected(&self, sequence: usize, token: usize, channel: usize) -> f64 {
        let at = |rows: &[f32], row: usize| f64::from(rows[row * self.channels + channel]);
        let response = |age: usize| match &self.residues {
            Some(residues) => (0..POLES)
                .map(|pole| at(residues, pole) * at(&self.weights, pole).powi(age as i32))
                .sum(),
            None => self.order().checked_sub(age + 1).map_or(0.0, |tap| at(&self.weights, tap)),
        };
        (0..=token).map(|age| response(age) * at(&self.inputs[sequence], token - age)).sum()
    }

    /// In steps of random lengths, on a random number of threads. By sequence.
    fn computed(&self, kernels: &Kernels, random: &mut Random) -> Vec<Vec<f32>> {
        let sequences = self.inputs.len();
        let state_stride = (self.order() + 1) * self.channels;
        let mut state = vec![0.0; sequences * state_stride];
        let filter = match &self.residues {
            Some(residues) => {
                Filter::Recurrence { poles: self.weights.as_ptr(), residues: residues.as_ptr() }
            }
            None => Filter::Convolution { taps: self.weights.as_ptr(), count: self.order() },
        };
        let mut all = vec![Vec::new(); sequences];
        let mut done = 0;
        while done < self.tokens {
            let tokens = random.pick(&[1, 1, 2, 8, 13, 150]).min(self.tokens - done);
            let floats = done * self.channels..(done + tokens) * self.channels;
            let inputs =
                Vec::from_iter(self.inputs.iter().map(|own| &own[floats.clone()])).concat();
            let mut outputs = vec![f32::NAN; inputs.len()];
            let signal = Signal {
                channels: self.channels,
                tokens,
                sequences,
                inputs: inputs.as_ptr(),
                outputs: outputs.as_mut_ptr(),
                state: state.as_mut_ptr(),
                state_stride,
            };
            let threads = 1 + random.below(4);
            for rank in 0..threads {
                // SAFETY: every buffer was made for this shape.
                unsafe { kernels.compute(&signal, &filter, rank, threads) };
            }
            for (own, new) in all.iter_mut().zip(outputs.chunks(floats.len())) {
                own.extend_from_slice(new);
            }
            done += tokens;
        }
        all
    }
}

#[test]
fn every_kernel_gives_the_definition_in_the_same_bits_whatever_the_steps() {
    let all = Kernels::available();
    for seed in 0..60 {
        let random = &mut Random(seed);
        let case = Case::draw(random);
        let first = case.computed(&all[0], random);
        for _ in 0..100 {
            let [sequence, token, channel] =
                [case.inputs.len(), case.tokens, case.channels].map(|count| random.below(count));
            let computed = f64::from(first[sequence][token * case.channels + channel]);
            let expected = case.expected(sequence, token, channel);
            assert!((computed - expected).abs() < 1e-4, "seed {seed}: {computed}, not {expected}");
        }
        for kernels in &all {
            let name = kernels.instructions.name();
            assert!(case.computed(kernels, random) == first, "seed {seed}, with {name}");
        }
    }
}
