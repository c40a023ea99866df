//! Requests to the hub, with huggingface_hub's variables, tokens and retries.
//!
//! The `hf-hub` crate is not used: it neither resumes a download nor checks one, and it would bring
//! a second HTTP stack for the few requests that are left.

use std::cell::Cell;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::de::DeserializeOwned;
use tracing::warn;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::shared::paths::{expand, variable};

const RETRIES: u32 = 5;
/// The hub's rate limits are counted over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(301);

static IS_OFFLINE: AtomicBool = AtomicBool::new(false);

pub struct Client {
    pub endpoint: String,
    token: Option<Token>,
    is_token_stale: Cell<bool>,
    agent: Agent,
    /// For messages.
    route: String,
}

struct Token {
    secret: String,
    origin: String,
}

/// An answer that asking again would not change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

pub fn home() -> PathBuf {
    let usual =
        || path_in("XDG_CACHE_HOME").unwrap_or_else(|| expand("~/.cache")).join("huggingface");
    path_in("HF_HOME").unwrap_or_else(usual)
}

pub fn path_in(name: &str) -> Option<PathBuf> {
    variable(name).map(|path| expand(&path))
}

pub fn go_offline() {
    IS_OFFLINE.store(true, Ordering::Relaxed);
}

pub fn is_offline() -> bool {
    IS_OFFLINE.load(Ordering::Relaxed)
        || is_on(variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")))
}

fn is_on(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

impl Token {
    fn from_env() -> Option<Self> {
        let of = |text: String, origin: String| {
            let secret = text.trim_start_matches('\u{feff}').trim().to_owned();
            (!secret.is_empty()).then_some(Self { secret, origin })
        };
        let in_variable = |name: &str| of(variable(name)?, name.into());
        let file = path_in("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
        (in_variable("HF_TOKEN").or_else(|| in_variable("HUGGING_FACE_HUB_TOKEN")))
            .or_else(|| of(fs::read_to_string(&file).ok()?, file.display().to_string()))
            .filter(|_| !is_on(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
    }
}

impl Client {
    pub fn from_env() -> Result<Self> {
        if is_offline() {
            return Err(
                Refusal("it is not here, and --offline or HF_HUB_OFFLINE is set".into()).into()
            );
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        let proxy = proxy_for(&endpoint)?;
        let is_proxied =
            |proxy: &&Proxy| endpoint.parse().is_ok_and(|uri| !proxy.is_no_proxy(&uri));
        let route = match proxy.as_ref().filter(is_proxied) {
            Some(proxy) => {
                format!("{endpoint} through the proxy {}:{}", proxy.host(), proxy.port())
            }
            None => endpoint.clone(),
        };
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let config = Agent::config_builder()
            .user_agent(concat!("longwick/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .proxy(proxy)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_read(Some(Duration::from_secs(patience.unwrap_or(120u32).max(1).into())));
        let token = Token::from_env();
        let agent = config.build().into();
        Ok(Self { endpoint, token, is_token_stale: false.into(), agent, route })
    }

    /// `path` follows the endpoint. The hub may send the whole file in place of some `bytes`.
    pub fn get(&self, path: &str, bytes: Option<Range<u64>>) -> Result<Response<Body>> {
        let mut retries = 0;
        loop {
            let token = if self.is_token_stale.get() { None } else { self.token.as_ref() };
            let mut request = self.agent.get(format!("{}{path}", self.endpoint));
            if let Some(token) = token {
                request = request.header("Authorization", format!("Bearer {}", token.secret));
            }
            if let Some(Range { start, end }) = bytes {
                let last = if end == u64::MAX { String::new() } else { (end - 1).to_string() };
                request = request.header("Range", format!("bytes={start}-{last}"));
            }
            let response =
                request.call().with_context(|| format!("cannot reach {}", self.route))?;
            let wait = asked_wait(&response).unwrap_or(Duration::from_secs(1 << retries.min(3)));
            match (response.status().as_u16(), token) {
                (200..300, _) => return Ok(response),
                // A public repository needs no token, but refuses one that has expired.
                (401, Some(Token { origin, .. })) => {
                    warn!("the hub refuses the token in {origin}; trying without it");
                    self.is_token_stale.set(true);
                }
                (429 | 500 | 502..=504, _) if retries < RETRIES && wait <= LONGEST_WAIT => {
                    warn!("the hub answered {}; trying again in {wait:?}", response.status());
                    std::thread::sleep(wait);
                    retries += 1;
                }
                _ => return Err(Refusal(self.explain(&response)).into()),
            }
        }
    }

    /// Reads a whole answer, with the query of its next page. A connection that breaks is tried again.
    pub fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<(T, Option<String>)> {
        let attempt = || -> Result<_> {
            let mut response = self.get(path, None)?;
            let bytes = response
                .body_mut()
                .read_to_vec()
                .with_context(|| format!("lost {}", self.route))?;
            Ok((bytes, next_page(&response)))
        };
        let mut pauses = [250, 750, 2000].map(Duration::from_millis).into_iter();
        let (bytes, next) = loop {
            match (attempt(), pauses.next()) {
                (Err(error), Some(pause)) if !error.is::<Refusal>() => {
                    warn!("{error:#}; trying again in {pause:?}");
                    std::thread::sleep(pause);
                }
                (answer, _) => break answer?,
            }
        };
        Ok((serde_json::from_slice(&bytes).context("the hub's answer is malformed")?, next))
    }

    pub fn gated(&self) -> Refusal {
        Refusal(format!(
            "it is gated: accept its terms on its page at {}, and {}",
            self.endpoint,
            self.advice_on_tokens()
        ))
    }

    fn advice_on_tokens(&self) -> String {
        match &self.token {
            None => "set HF_TOKEN, or run `hf auth login`".into(),
            Some(Token { origin, .. }) if self.is_token_stale.get() => {
                format!("the token in {origin} is not valid, so set HF_TOKEN to a new one")
            }
            Some(Token { origin, .. }) => format!("see that the token in {origin} may read it"),
        }
    }

    fn explain(&self, response: &Response<Body>) -> String {
        let token = self.advice_on_tokens();
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => self.gated().0,
            (_, Some("RevisionNotFound")) => "it has no such branch, tag or commit".into(),
            (status @ (401 | 403), _) | (status, Some("RepoNotFound")) => format!(
                "the hub has no such repository, or it is private or gated ({status}): check the name, or {token}"
            ),
            (404, _) => "the hub has no such repository or file (404)".into(),
            (429, _) => "the hub limits the rate of your requests (429); try again later".into(),
            _ => format!("the hub answered {}", response.status()),
        }
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Only the query of the next page's link is used, so the token goes to no other host.
fn next_page(response: &Response<Body>) -> Option<String> {
    let link = header(response, "link")?.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0.to_owned())
}

fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split(';').find_map(|part| part.trim().strip_prefix("t="))
    };
    header(response, "retry-after").or_else(until_reset)?.parse().ok().map(Duration::from_secs)
}

/// ureq would take `all_proxy` first, and either scheme's variable for both. This is curl's order,
/// and Python's.
fn proxy_for(endpoint: &str) -> Result<Option<Proxy>> {
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    let own = if endpoint.starts_with("http:") { "http_proxy" } else { "https_proxy" };
    let Some((name, address)) =
        [own, "all_proxy"].into_iter().find_map(|name| Some((name, either_case(name)?)))
    else {
        return Ok(None);
    };
    let given = Proxy::new(&address).with_context(|| format!("{name} is not a proxy's address"))?;
    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    if let Some(user) = given.username() {
        proxy = proxy.username(user).password(given.password().unwrap_or_default());
    }
    let exceptions = either_case("no_proxy").unwrap_or_default();
    let exceptions = exceptions.split(',').map(str::trim).filter(|host| !host.is_empty());
    Ok(Some(exceptions.fold(proxy, |proxy, host| proxy.no_proxy(host)).build()?))
}
