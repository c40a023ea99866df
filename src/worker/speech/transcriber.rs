//! One recording, a window at a time. It holds little more sound than that, however long the file is.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;
use std::time::Instant;

use anyhow::{Result, bail};

use super::audio::{self, Chunks};
use super::spectrogram::Spectrograph;
use super::vocabulary::Vocabulary;
use super::window::Attempt;
use super::{RATE, TICK, languages, seconds, segments};
use crate::shared::llama::WeightsFile;
use crate::shared::protocol::{
    Cancellation, Error, ErrorKind, PromptCell, RequestId, Segment, Token, Transcribe, Transcribed,
    Usage,
};
use crate::worker::engine::Job;
use crate::worker::networks::{Family, Sizes, Source};
use crate::worker::sampling::{likeliest, log_sum_exp};
use crate::worker::speculate::DraftRequest;

const MAX_PROMPT_BYTES: usize = 4096;
/// Whisper makes words up for silence, so sound that stays below this is not shown to it: -66 dB.
const AUDIBLE: f32 = 5e-4;
/// A longer silence at a window's start is skipped, but for its last moment.
const LONGEST_LEAD: usize = 2 * RATE;
const KEPT_LEAD: usize = RATE / 5;
/// No word is shorter.
const SHORTEST_SOUND: usize = RATE / 10;
/// A window is taken for noise if the model thinks so, and is unsure of its text or the sound is steady.
const NO_SPEECH: f32 = 0.6;
const UNSURE_LOGPROB: f32 = -1.0;
/// A reply that never ends and compresses better than this is in a loop, and is tried again hotter.
const LOOP_COMPRESSION: f32 = 2.4;
const TEMPERATURE_STEP: f32 = 0.2;
/// Of brisk speech. It tells a drafter whether reading the window will repay it.
const TOKENS_A_SECOND: usize = 4;

/// What all of a model's recordings share.
pub struct Whisper {
    vocabulary: Vocabulary,
    spectrograph: Spectrograph,
    window_samples: usize,
    max_tokens: usize,
}

pub struct Transcriber {
    whisper: Arc<Whisper>,
    id: RequestId,
    cancellation: Cancellation,
    received: Instant,
    request: Transcribe,
    /// Up to the token that starts a transcript.
    prompt: Vec<Token>,
    language: Option<usize>,
    input: Input,
    /// What is still to do of what has been read, and how many samples came before it.
    sound: Vec<f32>,
    offset: usize,
    window: Option<Window>,
    segments: usize,
    usage: Usage,
    events: Vec<Transcribed>,
}

enum Input {
    /// Nothing is read while the request waits for a slot.
    Unread(File),
    Reading(Chunks),
    Ended,
    Finished,
}

struct Window {
    source: Arc<Source>,
    /// `None` before the first step, which tells the language and whether there is speech.
    attempt: Option<Attempt>,
    language: usize,
    no_speech: f32,
}

impl Whisper {
    pub fn new(file: &WeightsFile, sizes: Sizes) -> Result<Self> {
        let Family::Whisper {
            mels,
            source_positions: positions @ 100..=1500,
            reply_positions: max_tokens @ 16..,
        } = sizes.family
        else {
            bail!("its positions are not Whisper's");
        };
        Ok(Self {
            vocabulary: Vocabulary::new(file.tokens.clone(), sizes.vocab, file.suppressed.clone())?,
            spectrograph: Spectrograph::new(mels),
            window_samples: positions * TICK,
            max_tokens,
        })
    }

    fn language(&self, request: &Transcribe) -> Result<Option<usize>, Error> {
        let known = self.vocabulary.languages.len();
        if known == 0 && request.translates {
            return Err(Error::invalid("model", "it knows only English, and cannot translate"));
        }
        let Some(given) = &request.language else {
            return Ok((known == 0).then_some(languages::ENGLISH));
        };
        let found = languages::find(given).filter(|&language| language < known.max(1));
        let hint =
            if known == 0 { "it knows only English" } else { "give a code such as en or de" };
        found.map(Some).ok_or_else(|| {
            Error::invalid("language", format!("this model does not know `{given:.40}`; {hint}"))
        })
    }

    fn prompt(&self, text: &str) -> Result<Vec<Token>, Error> {
        let vocabulary = &self.vocabulary;
        let text = text.trim();
        let limit = self.max_tokens / 2;
        if text.is_empty() {
            return Ok(vec![vocabulary.start]);
        }
        let tokens =
            (text.len() <= MAX_PROMPT_BYTES).then(|| vocabulary.encode(&format!(" {text}")));
        let tokens = tokens.filter(|tokens| tokens.len() <= limit);
        let too_long = || {
            Error::invalid(
                "prompt",
                format!(
                    "may have {limit} tokens, which is about {} words; send only its end",
                    limit * 2 / 3
                ),
            )
        };
        Ok([vec![vocabulary.previous], tokens.ok_or_else(too_long)?, vec![vocabulary.start]]
            .concat())
    }
}

impl Transcriber {
    pub fn new(
        whisper: &Arc<Whisper>,
        id: RequestId,
        request: Transcribe,
        cancellation: Cancellation,
    ) -> Result<Self, Error> {
        Ok(Self {
            whisper: Arc::clone(whisper),
            id,
            cancellation,
            received: Instant::now(),
            prompt: whisper.prompt(&request.prompt)?,
            language: whisper.language(&request)?,
            input: Input::Unread(File::open(&request.file).map_err(unreadable)?),
            request,
            sound: Vec::new(),
            offset: 0,
            window: None,
            segments: 0,
            usage: Usage::default(),
            events: Vec::new(),
        })
    }

    /// Returns whether there is more than a window of sound now, or else all that there will be.
    fn fill(&mut self) -> Result<bool, Error> {
        if let Input::Unread(file) = &self.input {
            self.input =
                Input::Reading(file.try_clone().and_then(audio::read).map_err(unreadable)?);
        }
        while let Input::Reading(chunks) = &self.input
            && self.sound.len() <= self.whisper.window_samples
        {
            match chunks.try_recv() {
                Ok(Ok(chunk)) => self.sound.extend(chunk),
                Ok(Err(error)) => return Err(Error::invalid("file", format!("{error:#}"))),
                Err(TryRecvError::Empty) => return Ok(false),
                Err(TryRecvError::Disconnected) => self.input = Input::Ended,
            }
        }
        Ok(true)
    }

    fn window_sound(&self) -> &[f32] {
        &self.sound[..self.sound.len().min(self.whisper.window_samples)]
    }

    /// Only timestamps tell where the next window should begin.
    fn uses_timestamps(&self) -> bool {
        self.request.wants_timestamps
            || self.offset > 0
            || self.sound.len() > self.whisper.window_samples
    }

    fn advance(&mut self, samples: usize) {
        self.sound.drain(..samples);
        self.offset += samples;
    }

    /// Opens the next window, or skips some silence, or finishes.
    fn move_on(&mut self) {
        let sound = self.window_sound();
        match sound.iter().position(|sample| sample.abs() > AUDIBLE) {
            None if sound.is_empty() => self.finish(),
            None => self.advance(sound.len()),
            Some(_) if sound.len() < SHORTEST_SOUND => self.advance(sound.len()),
            Some(lead @ LONGEST_LEAD..) if self.uses_timestamps() => self.advance(lead - KEPT_LEAD),
            Some(_) => {
                let spectrogram = self.whisper.spectrograph.of(sound, self.whisper.window_samples);
                let source = Arc::new(Source::Spectrogram(spectrogram));
                self.window = Some(Window { source, attempt: None, language: 0, no_speech: 0.0 });
            }
        }
    }

    /// `logits` follow the token that starts a transcript.
    fn begin(&self, window: &mut Window, logits: &[f32]) {
        let vocabulary = &self.whisper.vocabulary;
        let of_languages =
            &logits[vocabulary.languages.start as usize..vocabulary.languages.end as usize];
        window.language = self.language.unwrap_or_else(|| likeliest(of_languages) as usize);
        window.no_speech = (logits[vocabulary.no_speech as usize] - log_sum_exp(logits)).exp();
        let mut opening = self.prompt.clone();
        if !vocabulary.languages.is_empty() {
            let task =
                if self.request.translates { vocabulary.translate } else { vocabulary.transcribe };
            opening.extend([vocabulary.languages.start + window.language as Token, task]);
        }
        opening.extend((!self.uses_timestamps()).then_some(vocabulary.no_timestamps));
        window.attempt =
            Some(Attempt::new(opening, self.uses_timestamps(), self.request.temperature));
    }

    /// Reports the window's text and moves past it, or else returns another attempt at it.
    fn conclude(&mut self, window: &Window, attempt: &Attempt) -> Option<Attempt> {
        let vocabulary = &self.whisper.vocabulary;
        let length = self.window_sound().len();
        let avg_logprob = attempt.mean_logprob();
        let compression_ratio = attempt.compression_ratio(vocabulary);
        let loops = !attempt.has_ended && compression_ratio > LOOP_COMPRESSION;
        if window.no_speech > NO_SPEECH
            && (avg_logprob < UNSURE_LOGPROB || loops || is_steady(self.window_sound()))
        {
            self.advance(length);
            return None;
        }
        if loops && attempt.temperature < 1.0 {
            let opening = &attempt.tokens[..attempt.opening];
            let hotter = attempt.temperature + TEMPERATURE_STEP;
            return Some(Attempt::new(opening.into(), self.uses_timestamps(), hotter.min(1.0)));
        }
        let (segments, done) = segments::cut(attempt.reply(), vocabulary.timestamps, length);
        for (samples, tokens) in segments {
            self.events.push(Transcribed::Segment(Segment {
                id: self.segments,
                seek: self.offset * 100 / RATE,
                start: seconds(self.offset + samples.start),
                end: seconds(self.offset + samples.end),
                text: vocabulary.decode(tokens),
                tokens: tokens.into(),
                temperature: attempt.temperature,
                avg_logprob,
                compression_ratio,
                no_speech_prob: window.no_speech,
            }));
            self.segments += 1;
        }
        self.language = Some(window.language);
        self.advance(done);
        None
    }

    fn finish(&mut self) {
        let mut usage = std::mem::take(&mut self.usage);
        let language = self.language.map_or("", languages::name);
        let stats = &mut usage.stats;
        stats.mean_inter_token_ms = stats.decode_ms / usage.completion_tokens.max(1) as f64;
        usage.prompt_tokens = stats.prefill_tokens;
        let language = language.into();
        let usage = Box::new(usage);
        self.events.push(Transcribed::Finished { language, seconds: seconds(self.offset), usage });
        self.input = Input::Finished;
    }
}

impl Job for Transcriber {
    type Event = Transcribed;

    fn id(&self) -> RequestId {
        self.id
    }

    fn cancellation(&self) -> &Cancellation {
        &self.cancellation
    }

    fn received(&self) -> Instant {
        self.received
    }

    fn usage(&mut self) -> &mut Usage {
        &mut self.usage
    }

    fn source(&mut self) -> Result<Option<Arc<Source>>, Error> {
        while self.window.is_none() && !self.is_finished() && self.fill()? {
            self.move_on();
        }
        Ok(self.window.as_ref().map(|window| Arc::clone(&window.source)))
    }

    fn tokens(&self) -> &[Token] {
        let attempt = self.window.as_ref().and_then(|window| window.attempt.as_ref());
        attempt.map_or(&self.prompt, |attempt| &attempt.tokens)
    }

    fn draft_request(&self, slot: usize) -> Option<DraftRequest<'_>> {
        let attempt = self.window.as_ref()?.attempt.as_ref()?;
        let reply = attempt.reply().len();
        let room = self.whisper.max_tokens - attempt.tokens.len();
        let expected = self.window_sound().len() * TOKENS_A_SECOND / RATE;
        (reply > 0).then(|| DraftRequest {
            slot,
            cells: PromptCell::of_text(&attempt.tokens),
            reply,
            opening: &attempt.tokens[..attempt.opening],
            max_length: room - 1,
            remaining: expected.saturating_sub(reply).clamp(1, room),
            expected: Vec::new(),
            guesser: Default::default(),
            partition: self.partition(),
            may_use_recent: false,
        })
    }

    fn take_logits(&mut self, logits: &[&[f32]], draft: &[Token]) -> Result<usize, Error> {
        let Some(mut window) = self.window.take() else { return Ok(0) };
        let Some(mut attempt) = window.attempt.take() else {
            self.begin(&mut window, logits[0]);
            self.window = Some(window);
            return Ok(0);
        };
        let mut accepted = 0;
        for row in logits {
            let token = attempt.take(row, &self.whisper.vocabulary);
            self.usage.completion_tokens += 1;
            if attempt.has_ended || draft.get(accepted) != Some(&token) {
                break;
            }
            accepted += 1;
        }
        self.usage.draft_tokens += draft.len();
        self.usage.draft_tokens_accepted += accepted;
        if self.usage.stats.ttft_ms == 0.0 {
            self.usage.stats.ttft_ms = crate::shared::protocol::millis(self.received.elapsed());
        }
        let is_over = attempt.has_ended || attempt.tokens.len() >= self.whisper.max_tokens;
        window.attempt = if is_over { self.conclude(&window, &attempt) } else { Some(attempt) };
        self.window = Some(window).filter(|window| window.attempt.is_some());
        Ok(accepted)
    }

    fn take_events(&mut self) -> Vec<Transcribed> {
        std::mem::take(&mut self.events)
    }

    fn is_finished(&self) -> bool {
        matches!(self.input, Input::Finished)
    }
}

/// Speech rises and falls with its syllables, and a hum or a hiss does not.
fn is_steady(sound: &[f32]) -> bool {
    let power = |moment: &[f32]| moment.iter().map(|sample| sample * sample).sum::<f32>();
    let mut powers: Vec<_> = sound.chunks_exact(SHORTEST_SOUND).map(power).collect();
    powers.sort_by(f32::total_cmp);
    powers.last().is_none_or(|&loudest| loudest < 6.0 * powers[powers.len() / 10])
}

fn unreadable(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Internal, format!("cannot read the recording: {error}"))
}
