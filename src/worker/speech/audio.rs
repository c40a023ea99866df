//! Decodes a file to one channel at Whisper's rate, on a thread that keeps only a little ahead.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver};
use std::{io, thread};

use anyhow::{Context as _, Result, anyhow, ensure};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::MediaSourceStream;
use tracing::warn;

use super::RATE;
use super::codecs::{Decoder, Layout};

const THREAD: &str = "audio";
const CHUNK: usize = 10 * RATE;
const CHUNKS_AHEAD: usize = 3;
const RATES: std::ops::RangeInclusive<usize> = 1000..=768_000;
const FORMATS: &str = "WAV, MP3, M4A, FLAC, Ogg or WebM";

/// It is closed after the last chunk.
pub type Chunks = Receiver<Result<Vec<f32>>>;

/// A panic there is a damaged file's doing, and costs only its request.
pub fn is_reading_thread() -> bool {
    thread::current().name() == Some(THREAD)
}

/// The calling thread is unparked whenever there is news.
pub fn read(file: File) -> io::Result<Chunks> {
    let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
    let reader = thread::current();
    let work = move || {
        let send = |chunk| sender.send(chunk).map(|()| reader.unpark());
        let decoded = catch_unwind(AssertUnwindSafe(|| {
            decode(file, |chunk| send(Ok(chunk)).map_err(|_| anyhow!("nobody listens")))
        }));
        if let Err(error) = decoded.unwrap_or_else(|_| Err(anyhow!("its sound is damaged"))) {
            _ = send(Err(error));
        }
        drop(sender);
        reader.unpark();
    };
    thread::Builder::new().name(THREAD.into()).spawn(work).map(|_| chunks)
}

fn decode(file: File, send: impl Fn(Vec<f32>) -> Result<()>) -> Result<()> {
    ensure!(file.metadata()?.len() > 0, "it is empty");
    let stream = MediaSourceStream::new(Box::new(file), Default::default());
    let probed = symphonia::default::get_probe().probe(
        &Hint::new(),
        stream,
        Default::default(),
        Default::default(),
    );
    let mut format = probed.with_context(|| format!("it cannot be read as {FORMATS}"))?;
    let (mut track, mut decoder) = open_track(&*format)?;
    let mut resampler = None::<Resampler>;
    let mut chunk = Vec::new();
    let mut frames = Vec::<f32>::new();
    let mut sound = 0;
    let mut damaged = 0;
    loop {
        let packet = match format.next_packet() {
            Ok(Some(packet)) if packet.track_id == track => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break,
            // A recording that was streamed has no true length in its header.
            Err(Fault::IoError(error)) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            Err(Fault::ResetRequired) => {
                (track, decoder) = open_track(&*format)?;
                continue;
            }
            Err(fault) => return Err(fault).context("it is damaged"),
        };
        let Ok(Layout { rate, channels }) = decoder.decode(&packet, &mut frames) else {
            damaged += 1;
            continue;
        };
        sound += 1;
        if let Some(earlier) = resampler.take_if(|resampler| resampler.rate != rate) {
            earlier.finish(&mut chunk)?;
        }
        let resampler = match &mut resampler {
            Some(resampler) => resampler,
            none => none.insert(Resampler::new(rate)?),
        };
        resampler.push(frames.chunks(channels).map(mixed), &mut chunk)?;
        if chunk.len() >= CHUNK {
            send(std::mem::take(&mut chunk))?;
        }
    }
    ensure!(damaged <= sound, "{damaged} of its {} packets cannot be decoded", damaged + sound);
    if damaged > 0 {
        warn!("{damaged} damaged packets of a recording were left out");
    }
    resampler.map_or(Ok(()), |resampler| resampler.finish(&mut chunk))?;
    send(chunk)
}

fn open_track(format: &dyn FormatReader) -> Result<(u32, Decoder)> {
    let track = format.default_track(TrackType::Audio).context("it has no sound")?;
    let codec = track.codec_params.as_ref().and_then(|codec| codec.audio());
    Ok((track.id, Decoder::new(codec.context("its sound is in an unknown codec")?.clone())?))
}

/// A file of floats can hold anything.
fn mixed(frame: &[f32]) -> f32 {
    let mean = frame.iter().sum::<f32>() / frame.len() as f32;
    if mean.is_nan() { 0.0 } else { mean.clamp(-1.0, 1.0) }
}

struct Resampler {
    rate: usize,
    /// `None` if the rate is right.
    filter: Option<Fft<f32>>,
    waiting: Vec<f32>,
    taken: usize,
    /// With the filter's delay, which is left out of the sound.
    made: usize,
}

impl Resampler {
    fn new(rate: usize) -> Result<Self> {
        ensure!(RATES.contains(&rate), "it has {rate} samples a second, and not {RATES:?}");
        let filter = (rate != RATE).then(|| Fft::new(rate, RATE, 1024, 1, FixedSync::Both));
        Ok(Self { rate, filter: filter.transpose()?, waiting: Vec::new(), taken: 0, made: 0 })
    }

    fn push(
        &mut self,
        samples: impl ExactSizeIterator<Item = f32>,
        out: &mut Vec<f32>,
    ) -> Result<()> {
        let Some(filter) = &mut self.filter else {
            out.extend(samples);
            return Ok(());
        };
        self.taken += samples.len();
        self.waiting.extend(samples);
        let blocks = self.waiting.chunks_exact(filter.input_frames_next());
        let used = self.waiting.len() - blocks.remainder().len();
        for block in blocks {
            let made =
                filter.process(&InterleavedSlice::new(block, 1, block.len())?, None)?.take_data();
            out.extend(made.iter().skip(filter.output_delay().saturating_sub(self.made)));
            self.made += made.len();
        }
        self.waiting.drain(..used);
        Ok(())
    }

    fn finish(mut self, out: &mut Vec<f32>) -> Result<()> {
        let Some(filter) = &self.filter else { return Ok(()) };
        let block = filter.input_frames_next();
        let delay = filter.output_delay();
        let owed = (self.taken * RATE / self.rate).saturating_sub(self.made.saturating_sub(delay));
        let length = out.len() + owed;
        while out.len() < length {
            self.push(std::iter::repeat_n(0.0, block), out)?;
        }
        out.truncate(length);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::f32::consts::TAU;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(24))]

        #[test]
        fn a_tone_keeps_its_length_its_pitch_and_its_place(
            rate in prop::sample::select(&[8000, 11_025, 16_000, 22_050, 44_100, 48_000, 96_000][..]),
            packet in 1..5000usize,
        ) {
            let tone = |rate: usize| (0..rate).map(move |at| (TAU * 220.0 * at as f32 / rate as f32).sin());
            let mut resampler = Resampler::new(rate).unwrap();
            let mut out = Vec::new();
            for packet in Vec::from_iter(tone(rate)).chunks(packet) {
                resampler.push(packet.iter().copied(), &mut out).unwrap();
            }
            resampler.finish(&mut out).unwrap();
            prop_assert_eq!(out.len(), RATE);
            let errors = out.iter().zip(tone(RATE)).map(|(made, true_one)| (made - true_one).abs());
            prop_assert!(errors.take(RATE - 800).skip(800).fold(0.0, f32::max) < 0.1);
        }
    }
}
