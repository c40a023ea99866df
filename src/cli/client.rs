//! Requests to a longwick server, for the commands that work through one.

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::Value;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithBody;
use ureq::{Agent, Body, RequestBuilder, SendBody};

use super::servers;
use crate::shared::paths::Paths;

/// For an answer that needs no model.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerFlags {
    /// A server to use [default: any that you have running on this machine]
    #[arg(long, env = "LONGWICK_URL")]
    url: Option<String>,
    /// Its key, if it asks for one
    #[arg(long, env = "LONGWICK_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
}

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub key: String,
    agent: Agent,
}

impl ServerFlags {
    pub fn named(&self) -> Option<Client> {
        let url = self.url.as_deref().filter(|url| !url.is_empty())?;
        let scheme = if url.contains("://") { "" } else { "http://" };
        Some(self.client(format!("{scheme}{}", url.trim_end_matches('/').trim_end_matches("/v1"))))
    }

    pub fn on_this_machine(&self, paths: &Paths) -> Vec<Client> {
        servers::addresses(paths).into_iter().map(|url| self.client(url)).collect()
    }

    pub fn at_least_one(&self, paths: &Paths) -> Result<Vec<Client>> {
        let servers =
            self.named().map_or_else(|| self.on_this_machine(paths), |server| vec![server]);
        ensure!(
            !servers.is_empty(),
            "no server is running; start one with `longwick serve`, or give --url"
        );
        Ok(servers)
    }

    /// Empty if none is given. Of a server's list, it is the first.
    pub fn key(&self) -> &str {
        self.api_key.as_deref().and_then(|keys| keys.split(',').next()).unwrap_or_default().trim()
    }

    fn client(&self, url: String) -> Client {
        Client::new(url, Some(self.key()).filter(|key| !key.is_empty()).unwrap_or("none").into())
    }
}

impl Client {
    pub fn new(url: String, key: String) -> Self {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(PATIENCE))
            .max_idle_connections(0);
        Self { url, key, agent: config.build().into() }
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        let request = self.agent.get(format!("{}{path}", self.url));
        let request = request.config().timeout_global(Some(PATIENCE)).build();
        let sent = request.header("Authorization", format!("Bearer {}", self.key)).call();
        Ok(self.accepted(sent)?.read_json()?)
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value> {
        Ok(self.send(path, body)?.read_json()?)
    }

    pub fn stream(
        &self,
        path: &str,
        body: &Value,
    ) -> Result<impl Iterator<Item = Result<Value>> + use<>> {
        self.send(path, body).map(chunks)
    }

    /// Posts a multipart form, whose `file` is read as it is sent.
    pub fn upload(
        &self,
        path: &str,
        fields: &[(&str, Option<&str>)],
        file: impl Read,
    ) -> Result<Body> {
        let boundary = format!("{:032x}", rand::random::<u128>());
        let part = |name: &str| {
            format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n")
        };
        let given = fields
            .iter()
            .filter_map(|&(name, value)| Some(format!("{}{}\r\n", part(name), value?)));
        let head = String::from_iter(given) + &part("file");
        let tail = format!("\r\n--{boundary}--\r\n");
        let mut form = head.as_bytes().chain(file).chain(tail.as_bytes());
        let request =
            self.posting(path).content_type(format!("multipart/form-data; boundary={boundary}"));
        self.accepted(request.send(SendBody::from_reader(&mut form)))
    }

    /// The model that has this very name or alias, among those that `route` lists.
    pub fn find(&self, route: &str, name: &str) -> Result<Option<Value>> {
        let models = self.models(route)?;
        let is_it = |known: &Value| {
            let spellings = [name, name.trim_end_matches(":latest")];
            known
                .as_str()
                .is_some_and(|known| spellings.iter().any(|name| known.eq_ignore_ascii_case(name)))
        };
        let has_alias =
            |model: &&Value| model["aliases"].as_array().is_some_and(|all| all.iter().any(is_it));
        Ok(models
            .iter()
            .find(|model| is_it(&model["name"]))
            .or(models.iter().find(has_alias))
            .cloned())
    }

    pub fn models(&self, route: &str) -> Result<Vec<Value>> {
        let models = self.get(route)?["models"].as_array().cloned();
        models.with_context(|| format!("{} is not a longwick server", self.url))
    }

    fn send(&self, path: &str, body: &Value) -> Result<Body> {
        self.accepted(self.posting(path).send_json(body))
    }

    fn posting(&self, path: &str) -> RequestBuilder<WithBody> {
        self.agent
            .post(format!("{}{path}", self.url))
            .header("Authorization", format!("Bearer {}", self.key))
    }

    fn accepted(&self, sent: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let mut response = sent.with_context(|| format!("cannot reach {}", self.url))?;
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            status if status == 401 => {
                bail!("{} asks for its key; give --api-key, or set LONGWICK_API_KEY", self.url)
            }
            status => {
                let answer = response.body_mut().read_json().unwrap_or_default();
                bail!(problem(&answer).unwrap_or_else(|| format!("{} answered {status}", self.url)))
            }
        }
    }
}

/// Those of a stream, whether they come as events or as lines.
pub fn chunks(stream: Body) -> impl Iterator<Item = Result<Value>> {
    let lines = BufReader::new(stream.into_reader()).lines();
    lines.filter_map(|line| {
        let Ok(line) = line else {
            return Some(line.map(Value::from).context("lost the server"));
        };
        let chunk: Value = serde_json::from_str(line.trim_start_matches("data:")).ok()?;
        Some(problem(&chunk).map_or(Ok(chunk), |problem| Err(anyhow::anyhow!(problem))))
    })
}

/// In OpenAI's form or Ollama's.
fn problem(answer: &Value) -> Option<String> {
    answer["error"]["message"].as_str().or(answer["error"].as_str()).map(String::from)
}
