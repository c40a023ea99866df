//! The checks that every request passes before its route: its site, and its key.

use axum::extract::{Query, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tower_http::cors::CorsLayer;

use super::app::Shared;
use super::{caller, dashboard};
use crate::shared::protocol::{Error, ErrorKind};

/// For a route that takes no body.
#[derive(Deserialize)]
struct Salt {
    #[serde(default)]
    cache_salt: String,
}

pub async fn check_site(app: Shared, request: Request, next: Next) -> Result<Response, Error> {
    app.options.access.check_site(request.headers())?;
    Ok(next.run(request).await)
}

/// Agrees to everything, since `check_site` has already turned foreign origins away.
pub fn cors() -> CorsLayer {
    CorsLayer::very_permissive().expose_headers([header::RETRY_AFTER])
}

pub async fn check_key(app: Shared, request: Request, next: Next) -> Result<Response, Error> {
    let path = request.uri().path();
    match app.options.access.keys.owner(offered_keys(request.headers())) {
        Some(owner) => {
            let query = Query::<Salt>::try_from_uri(request.uri());
            let Query(query) = query.map_err(|error| Error::invalid("cache_salt", error))?;
            let answer = async {
                caller::add_salt(&query.cache_salt);
                next.run(request).await
            };
            Ok(caller::as_owner(owner, answer).await)
        }
        None if is_public(path) => Ok(next.run(request).await),
        None if path == "/" && app.options.has_dashboard => {
            Ok((StatusCode::UNAUTHORIZED, dashboard::page().await).into_response())
        }
        None => Err(Error::new(
            ErrorKind::Unauthorized,
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
        )),
    }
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
