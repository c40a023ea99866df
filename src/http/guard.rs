//! The checks that every request passes before its route: its site, and its key.

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::CorsLayer;

use super::app::Shared;
use super::dashboard;
use crate::protocol::{Error, ErrorKind};

pub async fn check_site(app: Shared, request: Request, next: Next) -> Result<Response, Error> {
    app.options.access.check_site(request.headers())?;
    Ok(next.run(request).await)
}

/// Agrees to everything, since `check_site` has already turned foreign origins away.
pub fn cors() -> CorsLayer {
    CorsLayer::very_permissive().expose_headers([header::RETRY_AFTER])
}

pub async fn check_key(app: Shared, request: Request, next: Next) -> Result<Response, Error> {
    // Hashes compare in constant time.
    let is_key = |key: &str| {
        offered_keys(request.headers())
            .any(|offered| blake3::hash(offered.as_bytes()) == blake3::hash(key.as_bytes()))
    };
    if !is_public(request.uri().path()) && !app.options.access.api_key.as_deref().is_none_or(is_key)
    {
        if request.uri().path() == "/" {
            return Ok((StatusCode::UNAUTHORIZED, dashboard::page().await).into_response());
        }
        return Err(Error::new(
            ErrorKind::Unauthorized,
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
        ));
    }
    Ok(next.run(request).await)
}

/// These say nothing of the models or their users.
pub fn is_public(path: &str) -> bool {
    ["/health", "/v1/health"].contains(&path)
        || path.strip_prefix("/dashboard/").is_some_and(dashboard::has_file)
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let text = |name| headers.get(name).and_then(|value| str::from_utf8(value.as_bytes()).ok());
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, key)| key.trim()).into_iter().chain(text("x-api-key"))
}
