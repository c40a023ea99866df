//! Sends a generation as a dialect's stream, or as its whole reply. Both come from the same calls
//! to the dialect's `Writer`, so the two cannot differ.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::app::App;
use super::generation::Generation;
use crate::shared::protocol::{Error, Event};

/// Each method returns the chunks that a stream sends for it.
pub trait Writer: Send + 'static {
    const FRAMING: Framing;
    type Chunk: Serialize + Send;

    fn open(&mut self) -> Vec<Self::Chunk> {
        Vec::new()
    }
    fn event(&mut self, event: Event) -> Vec<Self::Chunk>;
    /// After the last event, and before the client learns that it was the last.
    fn settle(&mut self) -> impl Future<Output = Vec<Self::Chunk>> + Send {
        async { Vec::new() }
    }
    /// After a silence. It is a real chunk, since some clients choke on SSE comments.
    fn heartbeat(&mut self) -> Self::Chunk;
    fn fail(&mut self, error: &Error) -> impl Serialize;
    /// The reply in one piece, after its last event.
    fn whole(self) -> impl Serialize;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    /// Server-sent events.
    Events,
    /// The same, and then `[DONE]`.
    EventsThenDone,
    /// The same, each named after its chunk's `type`.
    NamedEvents,
    Lines,
}

impl Framing {
    pub fn response(self, frames: Body) -> Response {
        let kind = if self == Self::Lines { "application/x-ndjson" } else { "text/event-stream" };
        let headers = [(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")];
        (headers, [("x-accel-buffering", "no")], frames).into_response()
    }

    pub fn frame(self, chunk: &impl Serialize) -> String {
        let text = serde_json::to_string(chunk).expect("a chunk is plain data");
        match self {
            Self::Events | Self::EventsThenDone => format!("data: {text}\n\n"),
            Self::NamedEvents => {
                format!(
                    "event: {}\ndata: {text}\n\n",
                    json!(chunk)["type"].as_str().unwrap_or_default()
                )
            }
            Self::Lines => format!("{text}\n"),
        }
    }
}

pub async fn respond<W: Writer>(
    app: &App,
    mut generation: Generation,
    mut writer: W,
    streams: bool,
) -> Result<Response, Error> {
    let opening = writer.open();
    if !streams {
        while let Some(event) = generation.next().await? {
            writer.event(event);
        }
        writer.settle().await;
        return Ok(Json(writer.whole()).into_response());
    }
    let frames = |chunks: Vec<W::Chunk>| {
        chunks.iter().map(|chunk| W::FRAMING.frame(chunk)).collect::<String>()
    };
    let heartbeat_interval = app.options.heartbeat_interval;
    let rest = stream::unfold(Some((generation, writer)), move |state| async move {
        let (mut generation, mut writer) = state?;
        Some(match next_chunks(&mut generation, &mut writer, heartbeat_interval).await {
            Ok(chunks) if !generation.is_complete() => (frames(chunks), Some((generation, writer))),
            Ok(last) if W::FRAMING == Framing::EventsThenDone => {
                (frames(last) + "data: [DONE]\n\n", None)
            }
            Ok(last) => (frames(last), None),
            Err(error) => (W::FRAMING.frame(&writer.fail(&error)), None),
        })
    });
    let body =
        Body::from_stream(stream::iter([frames(opening)]).chain(rest).map(Ok::<_, Infallible>));
    Ok(W::FRAMING.response(body))
}

async fn next_chunks<W: Writer>(
    generation: &mut Generation,
    writer: &mut W,
    heartbeat_interval: Duration,
) -> Result<Vec<W::Chunk>, Error> {
    let deadline = tokio::time::Instant::now() + heartbeat_interval;
    loop {
        let Ok(event) = tokio::time::timeout_at(deadline, generation.next()).await else {
            return Ok(vec![writer.heartbeat()]);
        };
        let mut chunks = writer.event(event?.expect("a stream ends with its last choice"));
        if generation.is_complete() {
            chunks.extend(writer.settle().await);
        }
        if !chunks.is_empty() || generation.is_complete() {
            return Ok(chunks);
        }
    }
}

/// It begins with the request's id. The rest is not in the log, so the log does not open a stored response.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:016x}", super::request_id::current(), rand::random::<u64>())
}

/// A call's arguments as an object, with every digit that the model wrote. They are empty if the
/// call was cut short.
pub fn as_written(arguments: &str) -> Box<RawValue> {
    // A chunk of a stream must be one line.
    let object = RawValue::from_string(arguments.replace(['\n', '\r'], " "));
    object.unwrap_or_else(|_| as_written("{}"))
}
