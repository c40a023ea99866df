//! A transcript in each of its forms.

use std::convert::Infallible;

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;

use crate::server::http::body::Body;
use crate::server::http::dialect::Framing;
use crate::server::http::error;
use crate::server::http::generation::Transcription;
use crate::shared::protocol::{Error, Segment, Transcribed};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Text,
    VerboseJson,
    Srt,
    Vtt,
    Stream,
}

#[derive(Serialize)]
struct Transcript {
    text: String,
    #[serde(flatten)]
    details: Option<Details>,
    usage: Usage,
}

#[derive(Serialize)]
struct Details {
    task: &'static str,
    language: String,
    duration: f64,
    segments: Vec<Segment>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "duration")]
struct Usage {
    seconds: u64,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Chunk<'a> {
    #[serde(rename = "transcript.text.delta")]
    Delta { delta: &'a str },
    #[serde(rename = "transcript.text.done")]
    Done { text: &'a str },
}

impl Format {
    pub fn read(fields: &mut Body) -> Result<Self, Error> {
        let mut field =
            |name| Ok(fields.take::<String>(name)?.map(|text| text.trim().to_lowercase()));
        let name = field("response_format")?;
        let streams = field("stream")?;
        if field("timestamp_granularities")?
            .is_some_and(|all| all.split(',').any(|one| one != "segment"))
        {
            return Err(Error::invalid("timestamp_granularities", "only `segment` is supported"));
        }
        let format = match name.as_deref() {
            None | Some("json") => Self::Json,
            Some("text") => Self::Text,
            Some("verbose_json") => Self::VerboseJson,
            Some("srt") => Self::Srt,
            Some("vtt") => Self::Vtt,
            Some(_) => {
                return Err(Error::invalid(
                    "response_format",
                    "must be json, text, verbose_json, srt or vtt",
                ));
            }
        };
        match streams.as_deref() {
            None | Some("false" | "0") => Ok(format),
            Some("true" | "1") if !format.has_timestamps() => Ok(Self::Stream),
            Some(_) => Err(Error::invalid(
                "stream",
                "must be true or false, and goes only with json or text",
            )),
        }
    }

    pub fn has_timestamps(self) -> bool {
        matches!(self, Self::VerboseJson | Self::Srt | Self::Vtt)
    }
}

pub async fn send(
    mut transcription: Transcription,
    format: Format,
    translates: bool,
) -> Result<Response, Error> {
    // A file that is no sound fails here, before any stream.
    let mut event = transcription.next().await?;
    let mut segments = Vec::new();
    if format == Format::Stream {
        return Ok(stream(event, transcription));
    }
    let (language, duration) = loop {
        match event {
            Transcribed::Segment(segment) => segments.push(segment),
            Transcribed::Finished { language, seconds, .. } => break (language, seconds),
        }
        event = transcription.next().await?;
    };
    let text = String::from_iter(segments.iter().map(|segment| &*segment.text)).trim().to_owned();
    Ok(match format {
        Format::Text => (text + "\n").into_response(),
        Format::Srt => subtitles(&segments, format).into_response(),
        Format::Vtt => {
            let kind = [(header::CONTENT_TYPE, "text/vtt; charset=utf-8")];
            (kind, format!("WEBVTT\n\n{}", subtitles(&segments, format))).into_response()
        }
        Format::Json | Format::VerboseJson | Format::Stream => {
            let task = if translates { "translate" } else { "transcribe" };
            let details =
                format.has_timestamps().then_some(Details { task, language, duration, segments });
            Json(Transcript { text, details, usage: Usage { seconds: duration.ceil() as u64 } })
                .into_response()
        }
    })
}

fn stream(first: Transcribed, transcription: Transcription) -> Response {
    let frames = stream::unfold(Some((Some(first), transcription, String::new())), |state| async {
        let (first, mut transcription, mut text) = state?;
        let event = match first {
            Some(first) => Ok(first),
            None => transcription.next().await,
        };
        let (frame, goes_on) = match event {
            Ok(Transcribed::Segment(segment)) => {
                let delta = if text.is_empty() { segment.text.trim_start() } else { &segment.text };
                text += delta;
                (Framing::Events.frame(&Chunk::Delta { delta }), true)
            }
            Ok(Transcribed::Finished { .. }) => {
                (Framing::Events.frame(&Chunk::Done { text: &text }), false)
            }
            Err(error) => (Framing::Events.frame(&error::body(&error)), false),
        };
        Some((Ok::<_, Infallible>(frame), goes_on.then_some((None, transcription, text))))
    });
    Framing::Events.response(axum::body::Body::from_stream(frames))
}

/// What was said stays text: it can neither end its cue, nor be taken for times or markup.
fn subtitles(segments: &[Segment], format: Format) -> String {
    let clock = |seconds: f64| {
        let millis = (seconds * 1e3).round() as u64;
        let mark = if format == Format::Srt { ',' } else { '.' };
        let [hours, minutes, seconds] =
            [millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60];
        format!("{hours:02}:{minutes:02}:{seconds:02}{mark}{:03}", millis % 1000)
    };
    let cue = |(number, segment): (usize, &Segment)| {
        let text = Vec::from_iter(segment.text.split_whitespace()).join(" ");
        let times = format!("{} --> {}", clock(segment.start), clock(segment.end));
        match format {
            Format::Srt => format!("{number}\n{times}\n{}\n\n", text.replace("-->", "–>")),
            _ => format!(
                "{times}\n{}\n\n",
                text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
            ),
        }
    };
    (1..).zip(segments.iter().filter(|segment| !segment.text.trim().is_empty())).map(cue).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_said_cannot_break_a_cue() {
        let segment = serde_json::json!({"id": 0, "seek": 0, "start": 59.9996, "end": 3723.04,
            "text": " a\n\n--> <b>&", "tokens": [], "temperature": 0, "avg_logprob": 0,
            "compression_ratio": 0, "no_speech_prob": 0});
        let segments = [serde_json::from_value(segment).unwrap()];
        assert_eq!(
            subtitles(&segments, Format::Srt),
            "1\n00:01:00,000 --> 01:02:03,040\na –> <b>&\n\n"
        );
        assert_eq!(
            subtitles(&segments, Format::Vtt),
            "00:01:00.000 --> 01:02:03.040\na --&gt; &lt;b&gt;&amp;\n\n"
        );
    }
}
