//! Which models the pool has, as the user's files change, and which of them a name means.

use std::sync::{Arc, MutexGuard};

use tracing::info;

use super::{Pool, Served};
use crate::shared::protocol::{AdapterFile, Error, ErrorKind, Settings, did_you_mean};

/// Where a server's models come from.
pub trait Roster: Send {
    /// All of them, unless nothing has changed since the last call.
    fn changes(&mut self) -> Option<Vec<Settings>>;
    /// A model that has been pulled under this name is served from now on.
    fn add(&mut self, name: &str);
}

#[derive(Default)]
pub(super) struct Models {
    offered: Vec<Arc<Served>>,
    /// These are offered no more, but may still have requests and hold memory.
    retired: Vec<Arc<Served>>,
}

/// What a name means: a model, and one of its adapters or none.
pub struct Chosen {
    pub name: String,
    pub adapter: Option<usize>,
    served: Arc<Served>,
}

impl Chosen {
    /// The model under its own name, and then under each adapter's.
    fn all_of(served: &Arc<Served>) -> impl Iterator<Item = Self> {
        let adapters = &served.settings.adapters;
        let is_own = |it: &AdapterFile| it.name.is_empty() || (!it.is_named && adapters.len() == 1);
        let own = (&served.name, adapters.iter().position(is_own));
        let named = adapters.iter().enumerate().map(|(at, adapter)| (&adapter.name, Some(at)));
        let names = [own].into_iter().chain(named.filter(|(name, _)| !name.is_empty()));
        names.map(|(name, adapter)| Self {
            name: name.clone(),
            adapter,
            served: Arc::clone(served),
        })
    }

    pub fn aliases(&self) -> &[String] {
        if self.name == self.served.name { &self.served.settings.aliases } else { &[] }
    }
}

impl std::ops::Deref for Chosen {
    type Target = Arc<Served>;

    fn deref(&self) -> &Arc<Served> {
        &self.served
    }
}

impl Pool {
    /// Every name that is listed.
    pub fn choices(&self) -> Vec<Chosen> {
        self.models().iter().flat_map(Chosen::all_of).collect()
    }

    pub fn models(&self) -> Vec<Arc<Served>> {
        self.locked_models().offered.clone()
    }

    /// Off the runtime's thread, since it reads files.
    pub async fn refresh(self: &Arc<Self>, pulled: Option<String>) {
        let pool = Arc::clone(self);
        let refresh = move || {
            let mut roster = pool.policy.roster.as_ref()?.lock().ok()?;
            pulled.inspect(|name| roster.add(name));
            let added = pool.offer(roster.changes()?);
            Some(added).filter(|added| !added.is_empty())
        };
        if let Ok(Some(added)) = tokio::task::spawn_blocking(refresh).await {
            info!("now serving {}", added.join(", "));
        }
    }

    pub fn find(&self, name: Option<&str>) -> Result<Chosen, Error> {
        let mut models = self.choices();
        let spellings = name.into_iter().chain(name.and_then(|name| name.strip_suffix(":latest")));
        let is_wanted =
            |known: &String| spellings.clone().any(|name| known.eq_ignore_ascii_case(name));
        let takes_first =
            self.policy.takes_any_name || (name.is_none_or(str::is_empty) && models.len() == 1);
        let found = (models.iter().position(|model| is_wanted(&model.name)))
            .or_else(|| models.iter().position(|model| model.aliases().iter().any(is_wanted)))
            .or((takes_first && !models.is_empty()).then_some(0));
        found.map(|at| models.swap_remove(at)).ok_or_else(|| {
            let names: Vec<_> = models.iter().map(|model| model.name.as_str()).collect();
            if names.is_empty() {
                return Error::new(ErrorKind::UnknownModel, "this server has no model yet; pull one in its dashboard, or with `longwick pull`");
            }
            let Some(name) = name else {
                return Error::invalid(
                    "model",
                    format!("is required, to choose among {}", names.join(", ")),
                );
            };
let hint = did_you_mean(name, &names).unwrap_or_else(|| format!("there are {}", names.join(", ")));
            Error::new(
                ErrorKind::UnknownModel,
                format!("the model '{name:.200}' is not served; {hint}"),
            )
        })
    }

    /// A model whose settings are as they were stays loaded. Returns the names of the others.
    pub(super) fn offer(&self, wanted: Vec<Settings>) -> Vec<String> {
        let mut models = self.locked_models();
        let mut added = Vec::new();
        let mut earlier = std::mem::take(&mut models.offered);
        for settings in wanted {
            let same = earlier
                .iter()
                .position(|model| model.has_same_files() && are_alike(&model.settings, &settings));
            added.extend(same.is_none().then(|| settings.name.clone()));
            models
                .offered
                .push(same.map_or_else(|| Served::new(settings), |at| earlier.remove(at)));
        }
        models.retired.extend(earlier);
        added
    }

    pub(super) fn retired(&self) -> Vec<Arc<Served>> {
        let mut models = self.locked_models();
        models.retired.retain(|model| Arc::strong_count(model) > 1 || model.worker().is_some());
        models.retired.clone()
    }

    pub(super) fn with_retired(&self) -> Vec<Arc<Served>> {
        [self.models(), self.retired()].concat()
    }

    fn locked_models(&self) -> MutexGuard<'_, Models> {
        self.models.lock().expect("nothing panics while holding the models")
    }
}

/// The cache's default size follows the free disk, which is no reason to load a model again.
fn are_alike(earlier: &Settings, later: &Settings) -> bool {
    let [earlier, later] = [earlier, later].map(|settings| {
        let mut settings = settings.clone();
        settings.cache.iter_mut().for_each(|cache| cache.bytes = 0);
        serde_json::to_string(&settings).ok()
    });
    earlier == later
}
