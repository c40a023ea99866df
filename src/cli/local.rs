//! A server of a command's own, on a free loopback port.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;

use crate::server::http::{self, Access, Keys};
use crate::server::pool::{Policy, Pool};
use crate::shared::cache::Store;
use crate::shared::protocol::Settings;

pub struct Local {
    pub url: String,
    /// It keeps the machine's other users out.
    pub key: String,
    pub pool: Arc<Pool>,
}

impl Local {
    pub async fn start(models: Vec<Settings>) -> Result<Self> {
        Self::start_as("", models).await
    }

    /// It has the part of the prompt cache that a server would give to this key.
    pub async fn start_as(own_key: &str, mut models: Vec<Settings>) -> Result<Self> {
        let cache = models.first().and_then(|settings| settings.cache.as_ref());
        let store = cache.map(|cache| Store::new(&cache.folder, cache.bytes));
        models.iter_mut().for_each(|settings| settings.logs_requests = false);
        let uploads = models.first().map(Settings::scratch_folder).unwrap_or_default();
        let policy = Policy { takes_any_name: models.len() == 1, ..Policy::default() };
        let pool = Pool::new(models, policy);
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let key = format!("{:032x}", rand::random::<u128>());
        let options = http::Options {
            has_started: Arc::new(true.into()),
            access: Access {
                keys: Keys::standing_for(&key, own_key, store.clone())?,
                origins: Vec::new(),
                hosts: Vec::new(),
                is_loopback: true,
            },
            max_queue: 1 << 20,
            heartbeat_interval: Duration::from_secs(2),
            client_timeout: Duration::from_secs(60),
            store,
            uploads,
            pull: None,
            ranking: None,
            has_dashboard: true,
            has_slots: true,
        };
        tokio::spawn(http::serve(listener, Arc::clone(&pool), options, std::future::pending()));
        Ok(Self { url, key, pool })
    }
}
