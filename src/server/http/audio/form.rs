//! A multipart form. Its file goes to the disk as it arrives, so its size costs no memory.

use axum::extract::multipart::{Field, MultipartError};
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::{StatusCode, header};
use serde_json::Map;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;

use crate::server::http::app::App;
use crate::server::http::body::Body;
use crate::shared::protocol::{Error, ErrorKind};

/// Three hours of a CD's quality, uncompressed.
pub const LIMIT: usize = 2 << 30;
const MAX_FIELDS: usize = 64;
const MAX_FIELD_BYTES: usize = 64 << 10;

pub struct Form {
    /// All are strings, and an empty one is absent. Those of one name are joined by commas.
    pub fields: Body,
    pub file: NamedTempFile,
}

impl Form {
    pub async fn read(request: Request, app: &App) -> Result<Self, Error> {
        let length = request.headers().get(header::CONTENT_LENGTH);
        if length.and_then(|length| length.to_str().ok()?.parse().ok()) > Some(LIMIT as u64) {
            return Err(too_large());
        }
        let mut form = Multipart::from_request(request, &()).await.map_err(|_| {
            Error::invalid(
                "body",
                "must be multipart/form-data, as `curl -F file=@speech.mp3` sends",
            )
        })?;
        let mut fields = Map::new();
        let mut file = None;
        for _ in 0..=MAX_FIELDS {
            let Some(field) = arrival(form.next_field(), app).await? else {
                let file = file.ok_or_else(|| Error::invalid("file", "is required"))?;
                return Ok(Self { fields: Body::from(fields), file });
            };
            let name = field.name().unwrap_or_default().trim_end_matches("[]").to_owned();
            match &*name {
                "file" if file.is_some() => return Err(Error::invalid("file", "is given twice")),
                "file" => file = Some(save(field, app).await?),
                _ => {
                    let earlier = fields.get(&name).and_then(|earlier| earlier.as_str());
                    let text = earlier.map_or_else(String::new, |earlier| format!("{earlier},"))
                        + &text(field, &name, app).await?;
                    fields.extend((!text.is_empty()).then(|| (name, text.into())));
                }
            }
        }
        Err(Error::invalid("body", format!("may have {MAX_FIELDS} fields")))
    }
}

async fn save(mut field: Field<'_>, app: &App) -> Result<NamedTempFile, Error> {
    let folder = app.options.uploads.clone();
    let unwritten = |error| {
        Error::new(
            ErrorKind::Internal,
            format!("cannot keep the upload in {}: {error}", app.options.uploads.display()),
        )
    };
    let create = move || {
        std::fs::create_dir_all(&folder)?;
        let file = NamedTempFile::with_prefix_in("upload-", folder)?;
        Ok((file.reopen()?, file))
    };
    let (writer, file) =
        tokio::task::spawn_blocking(create).await.expect("it does not panic").map_err(unwritten)?;
    let mut writer = tokio::fs::File::from_std(writer);
    while let Some(chunk) = arrival(field.chunk(), app).await? {
        writer.write_all(&chunk).await.map_err(unwritten)?;
    }
    writer.flush().await.map(|()| file).map_err(unwritten)
}

async fn text(mut field: Field<'_>, name: &str, app: &App) -> Result<String, Error> {
    let mut bytes = Vec::new();
    while let Some(chunk) = arrival(field.chunk(), app).await? {
        bytes.extend(chunk);
        if bytes.len() > MAX_FIELD_BYTES {
            return Err(Error::invalid(name, format!("may have {} KiB", MAX_FIELD_BYTES >> 10)));
        }
    }
    String::from_utf8(bytes).map_err(|_| Error::invalid(name, "is not UTF-8"))
}

/// The timeout is for each piece, since a large file may take long in all.
async fn arrival<T>(
    piece: impl Future<Output = Result<T, MultipartError>>,
    app: &App,
) -> Result<T, Error> {
    match tokio::time::timeout(app.options.client_timeout, piece).await {
        Ok(Ok(piece)) => Ok(piece),
        Ok(Err(error)) if error.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(error)) => Err(Error::invalid("body", error.body_text())),
        Err(_) => Err(Error::new(
            ErrorKind::TooSlow,
            "the upload paused for longer than --client-timeout",
        )),
    }
}

fn too_large() -> Error {
    Error::new(ErrorKind::TooLarge, format!("the upload is over the limit of {} GiB", LIMIT >> 30))
}
