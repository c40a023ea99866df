//! The server on which `bench agent --like` plays its day, with a prompt cache of its own.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::bench;
use crate::bench::replay::{self, Agent, Server};
use crate::cli::client::Client;
use crate::cli::local::Local;
use crate::shared::protocol::{CacheSettings, Settings};
use crate::shared::report::Table;
use crate::shared::signals;

struct Own {
    runtime: Runtime,
    local: Local,
    client: Client,
}

pub fn run(settings: Settings, beside: &Path, agent: Agent, tokens: usize) -> Result<Table> {
    let folder = bench::scratch_folder(beside)?;
    let cache =
        settings.cache.clone().map(|cache| CacheSettings { folder: folder.path().into(), ..cache });
    let runtime = signals::runtime()?;
    let local = runtime.block_on(Local::start(vec![Settings { cache, ..settings }]))?;
    let client = Client::new(local.url.clone(), local.key.clone());
    let server = Own { runtime, local, client };
    let table = replay::run(&server, agent, tokens);
    server.runtime.block_on(server.local.pool.close());
    table
}

impl Own {
    /// The client blocks, and the server runs only while the runtime is driven.
    fn call(&self, send: impl FnOnce(Client) -> Result<Value> + Send + 'static) -> Result<Value> {
        let client = self.client.clone();
        self.runtime.block_on(self.runtime.spawn_blocking(move || send(client)))?
    }
}

impl Server for Own {
    fn post(&self, path: &'static str, body: Value) -> Result<Value> {
        self.call(move |client| client.post(path, &body))
    }

    fn get(&self, path: &'static str) -> Result<Value> {
        self.call(move |client| client.get(path))
    }

    fn restart(&self) {
        for model in self.local.pool.models() {
            self.runtime.block_on(model.unload("to start it again"));
        }
    }
}
