//! Flags as they were typed, so that they can be laid over a model's own settings.
//!
//! Those settings go through the parser of the command line. So every flag is a field of
//! models.toml, with the same values and the same errors.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, ValueHint};

use super::EngineFlags;
use crate::shared::models::Flag;
use crate::shared::protocol::did_you_mean;

const FIELDS: [&str; 9] =
    ["name", "aliases", "repo", "path", "from", "quant", "about", "sampling", "gpu_gb"];

/// The values of each flag, by its id.
#[derive(Clone, Default)]
pub struct Given(BTreeMap<String, Vec<OsString>>);

impl Given {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Those that say nothing of any one model.
    pub fn of_the_machine(&self) -> Self {
        const KEPT: [&str; 8] = [
            "threads",
            "ram_budget",
            "gpu_memory_utilization",
            "backend_module",
            "rpc",
            "hang_timeout",
            "cache_dir",
            "cache_size",
        ];
        Self(self.0.clone().into_iter().filter(|(id, _)| KEPT.contains(&id.as_str())).collect())
    }

    pub fn set(&mut self, id: &str, value: impl ToString) {
        self.0.insert(id.into(), vec![value.to_string().into()]);
    }

    /// `locate` finds a path that one of `flags` gives.
    pub fn over(&self, flags: &[Flag], locate: impl Fn(&str) -> PathBuf) -> Result<EngineFlags> {
        let command = command();
        let mut all = Self::default();
        for flag in flags {
            check(flag).with_context(|| flag.origin.clone())?;
            let argument = named(&command, &flag.key)?;
            let is_path = argument.get_value_hint() == ValueHint::AnyPath;
            let value = |text: &String| match (argument.get_id() == "lora", text.split_once('=')) {
                (true, Some((name, path))) => format!("{name}={}", locate(path).display()).into(),
                (is_adapter, _) if is_adapter || is_path => locate(text).into(),
                _ => text.into(),
            };
            all.0.insert(argument.get_id().to_string(), flag.values.iter().map(value).collect());
        }
        all.0.extend(self.0.clone());
        all.parse()
    }

    /// As a command line has them.
    pub fn words(&self) -> Result<Vec<OsString>> {
        let command = command();
        let mut words = Vec::new();
        for (id, values) in &self.0 {
            let argument = named(&command, id)?;
            let flag = OsString::from(format!("--{}", argument.get_long().unwrap_or(id)));
            for value in values {
                if argument.get_action().takes_values() {
                    words.push([&flag, value].map(OsString::as_os_str).join("=".as_ref()));
                } else if value != "false" {
                    ensure!(value == "true", "`{id}` must be true or false");
                    words.push(flag.clone());
                }
            }
        }
        Ok(words)
    }

    pub fn parse(&self) -> Result<EngineFlags> {
        let matches = command().try_get_matches_from(self.words()?).map_err(|error| {
            let text = error.to_string();
            let lines =
                text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
            anyhow!(lines.map(str::trim).collect::<Vec<_>>().join(" "))
        })?;
        Ok(EngineFlags::from_arg_matches(&matches)?)
    }
}

pub fn check(flag: &Flag) -> Result<()> {
    let values = flag.values.iter().map(OsString::from).collect();
    Given([(flag.key.clone(), values)].into()).parse()?.check()
}

fn command() -> Command {
    EngineFlags::augment_args(Command::new("settings").no_binary_name(true))
}

fn named<'a>(command: &'a Command, key: &str) -> Result<&'a Arg> {
    let long = key.replace('_', "-");
    let is_it = |argument: &&Arg| {
        argument
            .get_long()
            .into_iter()
            .chain(argument.get_all_aliases().unwrap_or_default())
            .any(|name| name == long)
    };
    command.get_arguments().find(is_it).with_context(|| {
        let known =
            command.get_arguments().map(|argument| argument.get_id().as_str()).chain(FIELDS);
        let hint = did_you_mean(key, known)
            .unwrap_or_else(|| "`longwick plan --help` lists the settings".into());
        format!("unknown field `{key}`; {hint}")
    })
}

impl FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let typed = |argument: &Arg| {
            let id = argument.get_id().as_str();
            let values = matches
                .get_raw(id)
                .filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?;
            Some((id.to_owned(), values.map(OsString::from).collect()))
        };
        Ok(Self(command().get_arguments().filter_map(typed).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|more| self.0.extend(more.0))
    }
}

/// It adds no flag, and only looks at the others.
impl Args for Given {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
