//! `/v1/audio/transcriptions` and `/v1/audio/translations`, as OpenAI has them.

mod form;
mod reply;

use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use self::form::Form;
pub use self::form::LIMIT;
use self::reply::Format;
use super::app::{App, Shared, Task};
use super::body::Body;
use super::generation::Transcription;
use crate::server::pool::Chosen;
use crate::shared::protocol::{Error, Transcribe};

/// Many clients cannot be told another name.
const OPENAI_MODEL: &str = "whisper-1";

pub async fn transcriptions(app: Shared, request: Request) -> Result<Response, Error> {
    answer(app, request, false).await
}

pub async fn translations(app: Shared, request: Request) -> Result<Response, Error> {
    answer(app, request, true).await
}

async fn answer(app: Shared, request: Request, translates: bool) -> Result<Response, Error> {
    let Form { mut fields, file } = match Form::read(request, &app).await {
        Ok(form) => form,
        // The rest of it stays unread, so the connection cannot take another request.
        Err(error) => return Ok(([(header::CONNECTION, "close")], error).into_response()),
    };
    let model = model(&app, &mut fields).await?;
    let format = Format::read(&mut fields)?;
    let temperature =
        fields.take::<String>("temperature")?.map_or(Ok(0.0), |given| given.trim().parse());
    let request = Transcribe {
        file: file.path().into(),
        language: fields.take::<String>("language")?.filter(|language| language != "auto"),
        prompt: fields.take("prompt")?.unwrap_or_default(),
        translates,
        wants_timestamps: format.has_timestamps(),
        temperature: temperature
            .ok()
            .filter(|temperature| (0.0..=1.0).contains(temperature))
            .ok_or_else(|| Error::invalid("temperature", "must be a number from 0 to 1"))?,
    };
    let transcription = Transcription::start(&app, &model, request).await?;
    // The worker has it open, and so nothing is left behind whichever process ends.
    drop(file);
    reply::send(transcription, format, translates).await
}

/// Without a name, or with OpenAI's, it is the first that transcribes.
async fn model(app: &App, fields: &mut Body) -> Result<Chosen, Error> {
    let name = fields.peek("model").as_str().map(String::from);
    let is_meant = match app.pool.find(name.as_deref()) {
        Ok(model) => model.header().await.transcribes(),
        Err(_) => false,
    };
    if !is_meant && name.is_none_or(|name| name == OPENAI_MODEL) {
        for model in app.pool.models() {
            if model.header().await.transcribes() {
                fields.set("model", model.name.clone().into());
                break;
            }
        }
    }
    let model = app.select_model(fields, Task::Transcribe).await?;
    let header = model.header().await;
    // Loading a file that has no header says what is wrong with it.
    if !header.transcribes() && !header.architecture.is_empty() {
        return Err(Error::cannot_transcribe());
    }
    Ok(model)
}
