//! A client of any OpenAI-compatible server. Our own models are measured through it too.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use serde::Serialize;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

/// One model on one server.
pub struct Target {
    /// In reports: the model, or the address where several servers are compared.
    pub name: String,
    pub base_url: String,
    pub model: String,
    authorization: String,
    agent: Agent,
}

#[derive(Debug, Default, Serialize)]
pub struct Answer {
    pub wall_s: f64,
    pub ttft_s: f64,
    pub finish_reason: Value,
    pub response_text: String,
    pub usage: Value,
    pub timings: Value,
}

/// Why there is no answer, as a report's status.
pub type Failure = String;

impl Target {
    /// Without a `model`, the first that the server lists.
    pub fn new(url: &str, model: Option<&str>, key: Option<&str>) -> Result<Self> {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(Duration::from_secs(10)))
            .max_idle_connections(0);
        let agent = Agent::from(config.build());
        let authorization = format!("Bearer {}", key.unwrap_or("none"));
        let base_url = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let listing = agent
            .get(format!("{base_url}/v1/models"))
            .header("Authorization", &authorization)
            .call();
        let listing = listing
            .with_context(|| format!("cannot reach {url}"))?
            .body_mut()
            .read_json::<Value>()
            .unwrap_or_default();
        let model = model.or(listing["data"][0]["id"].as_str()).with_context(|| {
            format!("{url} lists no model; give --model, and --api-key if it needs one")
        })?;
        Ok(Self { name: model.into(), model: model.into(), base_url, authorization, agent })
    }

    /// A short request whose time is dropped: the first may have to load the model.
    pub fn warm_up(&self) -> Result<Answer, Failure> {
        self.ask(json!({"prompt": "Hello"}), 4)
    }

    /// `None` if the server does not say. The fields are vLLM's and llama-server's.
    pub fn count_tokens(&self, text: &str) -> Option<usize> {
        let body = json!({"model": self.model, "prompt": text, "content": text, "add_special_tokens": false});
        let request = self.agent.post(format!("{}/tokenize", self.base_url));
        let mut response =
            request.header("Authorization", &self.authorization).send_json(body).ok()?;
        response.body_mut().read_json::<Value>().ok()?["tokens"].as_array().map(Vec::len)
    }

    /// Streams a greedy reply to the `messages` or the `prompt` in `body`.
    pub fn ask(&self, mut body: Value, tokens: usize) -> Result<Answer, Failure> {
        let route = if body["prompt"].is_null() { "chat/completions" } else { "completions" };
        let settings = [
            ("model", json!(self.model)),
            ("max_tokens", json!(tokens)),
            ("temperature", json!(0)),
            ("stream", json!(true)),
            ("stream_options", json!({"include_usage": true})),
        ];
        settings.into_iter().for_each(|(key, value)| body[key] = value);

        let failed =
            |reason: &dyn std::fmt::Display| format!("failed: {:.120}", reason.to_string());
        let started = Instant::now();
        let request = self
            .agent
            .post(format!("{}/v1/{route}", self.base_url))
            .header("Authorization", &self.authorization);
        let mut response = request.send_json(&body).map_err(|error| failed(&error))?;
        if !response.status().is_success() {
            let reason = response.body_mut().read_to_string().unwrap_or_default();
            let is_too_much = response.status() == 429
                || ["context", "memory", "does not fit"].iter().any(|word| reason.contains(word));
            return Err(if is_too_much {
                "did not fit".into()
            } else {
                failed(&format!("{} {reason}", response.status()))
            });
        }
        let mut answer = Answer::default();
        for line in BufReader::new(response.into_body().into_reader()).lines() {
            let line = line.map_err(|error| failed(&error))?;
            let Some(Ok(chunk)) = line.strip_prefix("data:").map(serde_json::from_str::<Value>)
            else {
                continue;
            };
            if !chunk["error"].is_null() {
                return Err(failed(&chunk["error"]["message"]));
            }
            answer.add(&chunk, started.elapsed());
        }
        answer.wall_s = started.elapsed().as_secs_f64();
        if answer.finish_reason.is_null() {
            Err(failed(&"the stream ended early"))
        } else {
            Ok(answer)
        }
    }
}

impl Answer {
    pub fn count(&self, key: &str) -> f64 {
        self.usage[key].as_f64().unwrap_or(0.0)
    }

    fn add(&mut self, chunk: &Value, elapsed: Duration) {
        let choice = &chunk["choices"][0];
        let delta = &chunk["choices"][0]["delta"];
        let texts =
            [&choice["text"], &delta["reasoning_content"], &delta["reasoning"], &delta["content"]];
        self.response_text.extend(texts.into_iter().filter_map(Value::as_str));
        let latest = [
            (&mut self.finish_reason, &choice["finish_reason"]),
            (&mut self.usage, &chunk["usage"]),
            (&mut self.timings, &chunk["timings"]),
        ];
        latest
            .into_iter()
            .filter(|(_, new)| !new.is_null())
            .for_each(|(kept, new)| *kept = new.clone());
        if self.ttft_s == 0.0 && !(self.response_text.is_empty() && self.finish_reason.is_null()) {
            self.ttft_s = elapsed.as_secs_f64();
        }
    }
}

/// Opens a prompt, so that no server has it cached.
pub fn nonce() -> String {
    format!("{:08x}", rand::random::<u32>())
}
