//! The models of `serve`, worked out again whenever the files that they come from change.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use tracing::warn;

use super::flags::{EngineFlags, library};
use crate::server::pool;
use crate::shared::files;
use crate::shared::models::{Fetching, Library, elsewhere};
use crate::shared::paths::Paths;
use crate::shared::protocol::Settings;

type Stamps = Vec<(PathBuf, Option<(u64, SystemTime)>)>;

pub struct Roster {
    engine: EngineFlags,
    paths: Paths,
    /// For the first model.
    alias: Option<String>,
    /// Each with the last settings that it had.
    named: Vec<(String, Settings)>,
    /// While it ran. The flags that describe the named models do not hold for these.
    pulled: Vec<String>,
    /// It also serves all that are on this machine.
    is_bare: bool,
    /// The files of the user's own entries.
    watched: Vec<PathBuf>,
    stamps: Stamps,
}

impl Roster {
    /// Fetches what is missing of the named models.
    pub fn start(
        names: &[String],
        alias: Option<String>,
        engine: EngineFlags,
        paths: &Paths,
    ) -> Result<(Self, Vec<Settings>)> {
        let library = library(paths)?;
        let mut named = Vec::<(String, Settings)>::new();
        engine.check()?;
        for typed in names {
            let settings = engine.resolve_in(&library, typed, Fetching::Missing, paths)?;
            ensure!(
                named.iter().all(|(_, other)| !other.name.eq_ignore_ascii_case(&settings.name)),
                "two models are both named {}",
                settings.name
            );
            named.push((typed.clone(), settings));
        }
        let is_bare = names.is_empty();
        let paths = paths.clone();
        let watched = own_files(&library);
        let mut roster = Self {
            engine,
            paths,
            alias,
            named,
            pulled: Vec::new(),
            is_bare,
            watched,
            stamps: Vec::new(),
        };
        roster.stamps = roster.stamps();
        let models = roster.models(&library)?;
        Ok((roster, models))
    }

    fn models(&self, library: &Library) -> Result<Vec<Settings>> {
        let mut models: Vec<_> = self.named.iter().map(|(_, settings)| settings.clone()).collect();
        if let Some((first, alias)) = models.first_mut().zip(self.alias.clone()) {
            first.aliases.push(std::mem::replace(&mut first.name, alias));
        }
        let (engine, others) = match self.is_bare {
            true => (self.engine.clone(), library.on_this_machine()?),
            false => (self.engine.typed.of_the_machine().parse()?, self.pulled_and_here(library)?),
        };
        for (typed, aliases) in others {
            match engine.resolve_in(library, &typed, Fetching::Nothing, &self.paths) {
                Ok(mut settings) => {
                    settings.aliases.extend(aliases);
                    models.push(settings);
                }
                Err(error) => warn!("{typed} is not served: {error:#}"),
            }
        }
        let mut names = std::collections::HashSet::new();
        models.retain(|model| names.insert(model.name.to_lowercase()));
        Ok(models)
    }

    /// Under the names that a bare server would give them, and those that they were pulled by.
    fn pulled_and_here(&self, library: &Library) -> Result<Vec<(String, Vec<String>)>> {
        let weights = |name: &str| Some(library.resolve(name, Fetching::Nothing).ok()?.weights);
        let is_named =
            |weights: &Vec<PathBuf>| self.named.iter().any(|(_, named)| named.weights == *weights);
        let mut models =
            if self.pulled.is_empty() { Vec::new() } else { library.on_this_machine()? };
        models.retain_mut(|(name, aliases)| {
            let own = weights(name).filter(|own| !is_named(own));
            let pulled_as: Vec<_> =
                self.pulled.iter().filter(|typed| own.is_some() && weights(typed) == own).collect();
            let is_pulled = !pulled_as.is_empty();
            aliases.extend(pulled_as.into_iter().cloned());
            is_pulled
        });
        Ok(models)
    }

    fn reread(&mut self) -> Result<Vec<Settings>> {
        let library = library(&self.paths)?;
        self.watched = own_files(&library);
        for (typed, settings) in &mut self.named {
            match self.engine.resolve_in(&library, typed, Fetching::Nothing, &self.paths) {
                Ok(latest) => *settings = latest,
                Err(error) => warn!("{typed} stays as it was: {error:#}"),
            }
        }
        self.models(&library)
    }

    fn stamps(&self) -> Stamps {
        let mut records = files::walk(&self.paths.models, 1);
        records.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
        let foreign = elsewhere::all().into_iter().map(|model| model.file);
        let all = [self.paths.catalogue.clone()]
            .into_iter()
            .chain(records)
            .chain(foreign)
            .chain(self.watched.clone());
        let stamp = |path: &PathBuf| {
            path.metadata().and_then(|file| Ok((file.len(), file.modified()?))).ok()
        };
        all.map(|path| (path.clone(), stamp(&path))).collect()
    }
}

fn own_files(library: &Library) -> Vec<PathBuf> {
    let entries = library.catalogue.entries.iter();
    let templates = entries
        .clone()
        .flat_map(|entry| &entry.flags)
        .filter(|flag| flag.key.ends_with("template"));
    let written =
        entries.flat_map(|entry| &entry.path).chain(templates.flat_map(|flag| &flag.values));
    written.map(|path| library.catalogue.path(path)).collect()
}

impl pool::Roster for Roster {
    fn changes(&mut self) -> Option<Vec<Settings>> {
        let stamps = self.stamps();
        if stamps == self.stamps {
            return None;
        }
        self.stamps = stamps;
        self.reread().inspect_err(|error| warn!("the models stay as they were: {error:#}")).ok()
    }

    fn add(&mut self, name: &str) {
        if !self.is_bare && !self.pulled.iter().any(|known| known == name) {
            self.pulled.push(name.into());
        }
        self.stamps.clear();
    }
}
