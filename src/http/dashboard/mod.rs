//! The page at `/`. It is one document that holds no data, so that it can ask for the API key.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::{Html, IntoResponse};
use base64::prelude::*;
use sha2::{Digest, Sha256};

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("script.js");

/// The page, and a policy that lets nothing else run in it and nothing leave it.
static PAGE: LazyLock<(String, String)> = LazyLock::new(|| {
    let page =
        include_str!("page.html").replace("/* style */", STYLE).replace("/* script */", SCRIPT);
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    let policy = format!(
        "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; \
         style-src 'sha256-{style}'; script-src 'sha256-{script}'"
    );
    (page, policy)
});

pub async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, PAGE.1.as_str())], Html(PAGE.0.as_str()))
}
