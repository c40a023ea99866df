//! `launch`: starts a coding agent on a model, through its environment and arguments alone.

mod claude;
mod codex;
mod opencode;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::{Context as _, Result, bail};
use clap::ValueEnum;
use indexmap::IndexSet;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;
use ureq::http::Uri;

use super::client::ServerFlags;
use super::connection::{Connection, context_of, only_model};
use super::flags::{EngineFlags, MODEL_HELP};
use crate::shared::log;
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::worker::plan::AGENT_CONTEXT;

const PROXY_EXCEPTIONS: [&str; 2] = ["NO_PROXY", "no_proxy"];

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    agent: Agent,
    #[arg(help = format!("{MODEL_HELP} [default: the one that is loaded, served or installed]"))]
    model: Option<String>,
    /// Arguments for the agent
    #[arg(last = true)]
    arguments: Vec<OsString>,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Agent {
    Claude,
    Codex,
    Opencode,
}

/// What an agent is told of its model.
struct Target {
    url: String,
    key: String,
    model: String,
    context: u64,
    /// Agents keep this much of the context free.
    longest_reply: u64,
    sees: bool,
    /// The hosts that no proxy may stand before, ours among them.
    no_proxy: String,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let (program, package) = args.agent.program();
    // Before a model is fetched and loaded for it.
    if Command::new(program)
        .arg("--version")
        .output()
        .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        bail!(
            "{program} is not installed, or not on the PATH; `npm install -g {package}` installs it"
        );
    }
    let model = args
        .model
        .clone()
        .map_or_else(|| only_model(&args.server, &args.engine, None, paths), Ok)?;
    let connection =
        Connection::open(&model, &args.server, &args.engine, Fetching::Missing, paths)?;
    connection.load()?;
    let target = Target::of(&connection)?;
    let needed = args.agent.needed_context();
    if target.context < needed {
        warn!(
            "{} has a context of {} tokens, which is too small for {program}: it needs {needed} or more; see `longwick plan {model}`",
            target.model, target.context
        );
    }
    log::quieten();

    let mut command = Command::new(program);
    command.envs(target.proxy_exceptions());
    let mut arguments = args.arguments.clone();
    let mut settings = None;
    match args.agent {
        Agent::Claude => settings = Some(claude::configure(&mut command, &target, &mut arguments)?),
        Agent::Codex => codex::configure(&mut command, &target),
        Agent::Opencode => opencode::configure(&mut command, &target),
    }
    // Ctrl-C is the agent's to answer, and the model must outlast it.
    let _interrupts = connection.runtime.block_on(async { signal(SignalKind::interrupt()) })?;
    let status =
        command.args(arguments).status().with_context(|| format!("cannot start {program}"))?;
    drop((connection, settings));
    std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}

impl Agent {
    /// With its package on npm.
    fn program(self) -> (&'static str, &'static str) {
        match self {
            Self::Claude => ("claude", "@anthropic-ai/claude-code"),
            Self::Codex => ("codex", "@openai/codex"),
            Self::Opencode => ("opencode", "opencode-ai"),
        }
    }

    fn needed_context(self) -> u64 {
        match self {
            Self::Claude => claude::needed_context(),
            Self::Codex | Self::Opencode => AGENT_CONTEXT as u64,
        }
    }
}

impl Target {
    fn of(connection: &Connection) -> Result<Self> {
        let shown = connection.show()?;
        let context = context_of(&shown);
        let url: Uri = connection.client.url.parse()?;
        let host = url.host().unwrap_or_default();
        let given = PROXY_EXCEPTIONS.iter().filter_map(|name| std::env::var(name).ok());
        let own = [host, host.trim_matches(['[', ']'])].map(String::from);
        let exceptions: IndexSet<_> = given.chain(own).filter(|hosts| !hosts.is_empty()).collect();
        Ok(Self {
            url: connection.client.url.clone(),
            key: connection.client.key.clone(),
            model: connection.model.clone(),
            context,
            longest_reply: (context / 8).max(4096).min(context / 4),
            sees: shown["capabilities"]
                .as_array()
                .is_some_and(|all| all.contains(&json!("vision"))),
            // A star means every host only while it stands alone.
            no_proxy: if exceptions.contains("*") {
                "*".into()
            } else {
                Vec::from_iter(exceptions).join(",")
            },
        })
    }

    fn proxy_exceptions(&self) -> [(&str, &str); 2] {
        PROXY_EXCEPTIONS.map(|name| (name, self.no_proxy.as_str()))
    }
}
