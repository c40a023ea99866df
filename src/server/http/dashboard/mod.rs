//! The page at `/`, and its files. None holds any data, so that the page can ask for the API key.

pub mod markdown;

use axum::extract::Path;
use axum::http::header;
use axum::response::{Html, IntoResponse};

use crate::shared::protocol::{Error, ErrorKind};

/// Nothing else runs in the page, and nothing leaves it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! embedded {
    ($($name:literal),*) => { &[$(($name, include_str!($name))),*] };
}

const FILES: &[(&str, &str)] = embedded![
    "style.css",
    "main.js",
    "server.js",
    "elements.js",
    "chart.js",
    "markdown.js",
    "chat.js",
    "transcript.js",
    "images.js",
    "image_store.js",
    "models.js",
    "catalogue.js",
    "memory.js",
    "speed.js",
    "requests.js",
    "conversations.js",
    "sweep.js"
];

pub async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(include_str!("page.html")))
}

pub fn has_file(name: &str) -> bool {
    FILES.iter().any(|(known, _)| *known == name)
}

pub async fn file(Path(name): Path<String>) -> Result<impl IntoResponse, Error> {
    let found = FILES.iter().find(|(known, _)| *known == name);
    let (_, text) =
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, "the dashboard has no such file"))?;
    let kind = if name.ends_with(".css") {
        "text/css; charset=utf-8"
    } else {
        "text/javascript; charset=utf-8"
    };
    // After an upgrade, a browser must not mix these with the files of the release before.
    Ok(([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")], *text))
}
