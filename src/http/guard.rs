//! Who may use the server. A web page can reach loopback through its visitor's browser, directly
//! (its Origin shows) or by rebinding its own name to 127.0.0.1 (its Host shows).

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::CorsLayer;

use super::{Shared, dashboard};
use crate::protocol::{Error, ErrorKind};

/// Desktop programs have such origins, which no web page can. Ollama allows the same.
const APP_SCHEMES: [&str; 5] = ["app", "file", "tauri", "vscode-webview", "vscode-file"];

pub struct Access {
    pub api_key: Option<String>,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    pub is_loopback: bool,
}

impl Access {
    fn check_site(&self, headers: &HeaderMap) -> Result<(), Error> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let (host, origin) = (text(header::HOST), text(header::ORIGIN));
        let problem = match (host.as_deref(), origin.as_deref()) {
            (Some(host), _) if !self.allows_host(host) => {
                format!("the Host {host} is not allowed; see --allow-host")
            }
            (host, Some(origin)) if !self.allows_origin(origin, host) => {
                format!("the Origin {origin} is not allowed; see --allow-origin")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Forbidden, problem))
    }

    /// Beyond loopback the machine's names are unknown, so they are checked only if some are given.
    fn allows_host(&self, host: &str) -> bool {
        let is_open = !self.is_loopback && self.hosts.is_empty();
        is_open
            || is_local(host)
            || is_listed(&self.hosts, host)
            || host_name(host).is_some_and(|name| is_listed(&self.hosts, &name))
    }

    fn allows_origin(&self, origin: &str, host: Option<&str>) -> bool {
        let site = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        is_listed(&self.origins, origin)
            || origin.split_once("://").is_some_and(|(scheme, _)| APP_SCHEMES.contains(&scheme))
            || site.is_some_and(|site| is_local(site) || Some(site) == host)
    }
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
    // Hashes compare in constant time.
    let is_key = |key: &str| {
        offered_keys(request.headers())
            .any(|offered| blake3::hash(offered.as_bytes()) == blake3::hash(key.as_bytes()))
    };
    if !["/health", "/v1/health"].contains(&request.uri().path())
        && !app.options.access.api_key.as_deref().is_none_or(is_key)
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

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let text = |name| headers.get(name).and_then(|value| str::from_utf8(value.as_bytes()).ok());
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, key)| key.trim()).into_iter().chain(text("x-api-key"))
}

fn is_listed(list: &[String], value: &str) -> bool {
    list.iter().any(|item| item == "*" || item.trim_end_matches('/').eq_ignore_ascii_case(value))
}

fn host_name(authority: &str) -> Option<String> {
    Some(
        authority
            .parse::<Authority>()
            .ok()
            .filter(|_| !authority.contains('@'))?
            .host()
            .to_lowercase(),
    )
}

fn is_local(authority: &str) -> bool {
    host_name(authority).is_some_and(|name| {
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
        name == "localhost"
            || name.ends_with(".localhost")
            || address.is_ok_and(|address| address.is_loopback())
    })
}
