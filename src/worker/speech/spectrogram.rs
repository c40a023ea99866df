//! What Whisper's encoder hears: the loudness of each band of pitch, a hundred times a second.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use super::{RATE, TICK};

const FRAME: usize = 400;
const HOP: usize = TICK / 2;
/// What is quieter than the loudest by this many powers of ten counts as that quiet.
const RANGE: f32 = 8.0;

pub struct Spectrograph {
    transform: Arc<dyn RealToComplex<f32>>,
    taper: Vec<f32>,
    /// Each band's frequencies, with their weights.
    bands: Vec<Vec<(usize, f32)>>,
}

impl Spectrograph {
    /// The bands are triangles of equal area, evenly spaced on Slaney's mel scale.
    pub fn new(bands: usize) -> Self {
        const LINEAR_MELS: f64 = 15.0;
        let growth = 6.4f64.ln() / 27.0;
        let highest = LINEAR_MELS + (RATE as f64 / 2e3).ln() / growth;
        let edge = |at: usize| match highest * at as f64 / (bands + 1) as f64 {
            mel @ ..LINEAR_MELS => 1e3 * mel / LINEAR_MELS,
            mel => 1e3 * (growth * (mel - LINEAR_MELS)).exp(),
        };
        let band = |at: usize| {
            let [low, middle, high] = [at, at + 1, at + 2].map(edge);
            let weight = |frequency: usize| {
                let hertz = (frequency * RATE) as f64 / FRAME as f64;
                let height = ((hertz - low) / (middle - low)).min((high - hertz) / (high - middle));
                (height > 0.0).then_some((frequency, (2.0 * height / (high - low)) as f32))
            };
            (0..=FRAME / 2).filter_map(weight).collect()
        };
        let hann = |at| (0.5 - 0.5 * (TAU * at as f64 / FRAME as f64).cos()) as f32;
        Self {
            transform: RealFftPlanner::new().plan_fft_forward(FRAME),
            taper: (0..FRAME).map(hann).collect(),
            bands: (0..bands).map(band).collect(),
        }
    }

    /// By band and frame, for a window of `length` samples in which silence follows `sound`.
    pub fn of(&self, sound: &[f32], length: usize) -> Vec<f32> {
        let frames = length / HOP;
        let mut levels = vec![f32::NEG_INFINITY; self.bands.len() * frames];
        let mut input = self.transform.make_input_vec();
        let mut spectrum = self.transform.make_output_vec();
        for frame in (0..frames).take_while(|frame| frame * HOP < sound.len() + FRAME / 2) {
            for (at, (value, taper)) in input.iter_mut().zip(&self.taper).enumerate() {
                // A frame that reaches past either end sees the window mirrored.
                let place = (frame * HOP + at).abs_diff(FRAME / 2);
                *value = taper * sound.get(place.min(2 * (length - 1) - place)).unwrap_or(&0.0);
            }
            self.transform.process(&mut input, &mut spectrum).expect("the transform made both");
            for (band, weights) in self.bands.iter().enumerate() {
                let power: f32 =
                    weights.iter().map(|&(at, weight)| weight * spectrum[at].norm_sqr()).sum();
                levels[band * frames + frame] = power.log10();
            }
        }
        let floor = (levels.iter().copied().fold(f32::NEG_INFINITY, f32::max) - RANGE).max(-10.0);
        levels.into_iter().map(|level| (level.max(floor) + 4.0) / 4.0).collect()
    }
}
