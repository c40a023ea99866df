//! A model to talk to: on a running server that has it, or else on a server of this command's own.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tracing::{info, warn};

use super::choice::offer_the_best;
use super::client::{Client, ServerFlags};
use super::flags::{EngineFlags, library};
use super::local::Local;
use crate::server::http;
use crate::shared::llama::Header;
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::signals;

/// The flags that change a model's replies or where its prompts are kept, and that no request can carry.
const OWN_COPY_FLAGS: [&str; 9] = [
    "ctx_size",
    "lora",
    "mmproj",
    "kv_type",
    "chat_template",
    "rope_scaling",
    "rope_scale",
    "cache_dir",
    "cache_size",
];

pub struct Connection {
    pub client: Client,
    pub model: String,
    /// It runs on a thread of its own.
    pub runtime: Arc<Runtime>,
    own: Option<Local>,
}

impl Connection {
    pub fn open(
        model: &str,
        server: &ServerFlags,
        engine: &EngineFlags,
        fetching: Fetching,
        paths: &Paths,
    ) -> Result<Self> {
        let runtime = Arc::new(signals::runtime()?);
        let driver = Arc::clone(&runtime);
        std::thread::spawn(move || driver.block_on(std::future::pending::<()>()));
        let through = |client: Client, model: &str| {
            info!("using {model} on the server at {}, as it is set up there", client.url);
            Ok(Self { client, model: model.into(), runtime: Arc::clone(&runtime), own: None })
        };
        if let Some(client) = server.named() {
            return through(client, model);
        }
        let mut running = server.on_this_machine(paths);
        if let Some(flag) = engine.typed.names().find(|flag| OWN_COPY_FLAGS.contains(flag))
            && !running.is_empty()
        {
            info!(
                "not using the server that is running, since --{} is given",
                flag.replace('_', "-")
            );
            running.clear();
        }
        let library = library(paths)?;
        if !library.is_path(model)
            && let Some((client, name)) = serving(&mut running, model, None)
        {
            return through(client, &name);
        }
        let settings = engine.resolve_in(&library, model, fetching, paths)?;
        if let Some((client, name)) = serving(&mut running, &settings.name, Some(&settings.weights))
        {
            return through(client, &name);
        }
        // One who gives a single adapter to a command that talks to a single model means to use it.
        let model = match &settings.adapters[..] {
            [only] if engine.typed.names().any(|flag| flag == "lora") && !only.name.is_empty() => {
                only.name.clone()
            }
            _ => settings.name.clone(),
        };
        let own = runtime.block_on(Local::start_as(server.key(), vec![settings]))?;
        Ok(Self {
            client: Client::new(own.url.clone(), own.key.clone()),
            model,
            runtime,
            own: Some(own),
        })
    }

    pub fn load(&self) -> Result<()> {
        self.client.post("/api/generate", &json!({"model": self.model})).map(drop)
    }

    pub fn show(&self) -> Result<Value> {
        self.client.post("/api/show", &json!({"model": self.model}))
    }
}

/// For a command that names none: the one that generates text. Among several, it is the `preferred` one.
pub fn only_model(
    server: &ServerFlags,
    engine: &EngineFlags,
    preferred: Option<&str>,
    paths: &Paths,
) -> Result<String> {
    let mut served = Vec::new();
    for server in server.at_least_one(paths).unwrap_or_default() {
        served.extend(server.models("/served")?);
    }
    served.retain(|model| model["generates"] == true);
    if served.iter().any(|model| model["state"] == "loaded") {
        served.retain(|model| model["state"] == "loaded");
    }
    let names = served.iter().filter_map(|model| model["name"].as_str().map(String::from));
    let mut names: Vec<_> = names.collect();
    if names.is_empty() {
        ensure!(server.named().is_none(), "that server has no model that generates text");
        let library = library(paths)?;
        let generates = |name: &String| {
            let model = library.resolve(name, Fetching::Nothing);
            model
                .and_then(|model| Header::read(&model.weights))
                .is_ok_and(|header| header.generates)
        };
        names = library.installed_names()?.into_iter().filter(generates).collect();
        if names.is_empty() {
            names = library
                .on_this_machine()?
                .into_iter()
                .map(|(name, _)| name)
                .filter(generates)
                .collect();
        }
    }
    match &names[..] {
        [] => offer_the_best(engine),
        [only] => Ok(only.clone()),
        several => preferred
            .map(String::from)
            .with_context(|| format!("name one of {}", several.join(", "))),
    }
}

/// Until the model is loaded, and unless it is set, this is the context that it was trained for.
pub fn context_of(shown: &Value) -> u64 {
    let family = shown["details"]["family"].as_str().unwrap_or_default();
    shown["model_info"][format!("{family}.context_length")].as_u64().unwrap_or(0)
}

/// A server that has the model, and its name there. Those that do not answer are dropped.
fn serving(
    servers: &mut Vec<Client>,
    name: &str,
    weights: Option<&[std::path::PathBuf]>,
) -> Option<(Client, String)> {
    let mut found = None;
    servers.retain(|server| {
        let Ok(model) = server.find("/api/tags", name).inspect_err(|error| warn!("{error:#}"))
        else {
            return false;
        };
        let model = model.unwrap_or_default();
        let is_same = |name: &&str| {
            weights.is_none_or(|weights| model["digest"] == http::digest(name, weights))
        };
        if let Some(name) = model["name"].as_str().filter(is_same) {
            found.get_or_insert((server.clone(), name.to_owned()));
        }
        true
    });
    found
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(own) = &self.own {
            self.runtime.block_on(own.pool.close());
        }
    }
}
