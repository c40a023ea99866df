//! Who may use the server. A web page can reach loopback through its visitor's browser, directly
//! (its Origin shows) or by rebinding its own name to 127.0.0.1 (its Host shows).

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};

use super::keys::Keys;
use crate::shared::protocol::{Error, ErrorKind};

/// Desktop programs have such origins, which no web page can. Ollama allows the same.
const APP_SCHEMES: [&str; 5] = ["app", "file", "tauri", "vscode-webview", "vscode-file"];

pub struct Access {
    pub keys: Keys,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    pub is_loopback: bool,
}

impl Access {
    pub fn check_site(&self, headers: &HeaderMap) -> Result<(), Error> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let host = text(header::HOST);
        let origin = text(header::ORIGIN);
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
