//! A server of our own for a benchmark to measure: on a free loopback port, with a cache that is
//! deleted afterwards.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::http::{self, Access};
use crate::pool::Pool;
use crate::protocol::Settings;

pub struct Local {
    pub url: String,
    pub pool: Arc<Pool>,
    _cache: TempDir,
}

impl Local {
    pub async fn start(mut models: Vec<(String, Settings)>, beside: &Path) -> Result<Self> {
        let cache = crate::bench::scratch_folder(beside)?;
        for (_, settings) in &mut models {
            settings.logs_requests = false;
            settings.cache.iter_mut().for_each(|settings| settings.folder = cache.path().into());
        }
        let (pool, listener) = (Pool::new(models, None), TcpListener::bind("127.0.0.1:0").await?);
        let url = format!("http://{}", listener.local_addr()?);
        let options = http::Options {
            has_started: Arc::new(true.into()),
            access: Access {
                api_key: None,
                origins: Vec::new(),
                hosts: Vec::new(),
                is_loopback: true,
            },
            max_queue: 1 << 20,
            keep_alive: Duration::from_secs(2),
            client_timeout: Duration::from_secs(60),
            store: None,
        };
        tokio::spawn(http::serve(listener, Arc::clone(&pool), options, std::future::pending()));
        Ok(Self { url, pool, _cache: cache })
    }
}
