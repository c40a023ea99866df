//! `launch`: starts a coding agent on a model, through its environment and arguments alone.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::{Context as _, Result, bail};
use clap::ValueEnum;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use super::client::{Client, ServerFlags};
use super::connection::{Connection, context_of};
use super::flags::{EngineFlags, MODEL_HELP};
use super::models::installed_models;
use crate::log;
use crate::models::Fetching;
use crate::paths::Paths;
use crate::plan::AGENT_CONTEXT;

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
    let model = args.model.clone().map_or_else(|| only_model(&args.server, paths), Ok)?;
    let connection =
        Connection::open(&model, &args.server, &args.engine, Fetching::Missing, paths)?;
    connection.load()?;
    let context = context_of(&connection.show()?);
    if context < AGENT_CONTEXT as u64 {
        warn!(
            "{} has a context of {context} tokens, which is too small for {program}: it needs {AGENT_CONTEXT} or more; see `longwick plan {model}`",
            connection.model
        );
    }
    log::quieten();

    let mut command = Command::new(program);
    args.agent.configure(&mut command, &connection.client, &connection.model, context);
    // Ctrl-C is the agent's to answer, and the model must outlast it.
    let _interrupts = connection.runtime.block_on(async { signal(SignalKind::interrupt()) })?;
    let status = command
        .args(&args.arguments)
        .status()
        .with_context(|| format!("cannot start {program}"))?;
    drop(connection);
    std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}

fn only_model(server: &ServerFlags, paths: &Paths) -> Result<String> {
    let servers = server.at_least_one(paths).unwrap_or_default();
    let mut names = Vec::new();
    for route in ["/api/ps", "/api/tags"] {
        if names.is_empty() {
            let models =
                servers.iter().map(|server| server.models(route)).collect::<Result<Vec<_>>>()?;
            names = models
                .iter()
                .flatten()
                .filter_map(|model| model["name"].as_str().map(String::from))
                .collect();
        }
    }
    match &(if names.is_empty() { installed_models(paths)? } else { names })[..] {
        [only] => Ok(only.clone()),
        several => bail!("name one of {}", several.join(", ")),
    }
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

    fn configure(self, command: &mut Command, server: &Client, model: &str, context: u64) {
        let (base_url, longest_reply) = (format!("{}/v1", server.url), (context / 4).min(32_000));
        match self {
            Self::Claude => {
                // Any of these would send its requests elsewhere, or the user's real key here.
                for name in [
                    "ANTHROPIC_API_KEY",
                    "CLAUDE_CODE_USE_BEDROCK",
                    "CLAUDE_CODE_USE_VERTEX",
                    "CLAUDE_CODE_USE_FOUNDRY",
                ] {
                    command.env_remove(name);
                }
                let tiers = ["FABLE", "OPUS", "SONNET", "HAIKU"];
                command
                    .envs(tiers.map(|tier| (format!("ANTHROPIC_DEFAULT_{tier}_MODEL"), model)))
                    .envs([("ANTHROPIC_MODEL", model), ("CLAUDE_CODE_SUBAGENT_MODEL", model)])
                    .envs([
                        ("ANTHROPIC_BASE_URL", &server.url),
                        ("ANTHROPIC_AUTH_TOKEN", &server.key),
                    ])
                    .env("CLAUDE_CODE_MAX_CONTEXT_TOKENS", context.to_string())
                    .env("CLAUDE_CODE_MAX_OUTPUT_TOKENS", longest_reply.to_string())
                    .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
            }
            Self::Codex => {
                // Each value is TOML, which reads JSON's strings and numbers.
                let settings = [
                    ("model", json!(model)),
                    ("model_context_window", json!(context)),
                    ("model_provider", json!("longwick")),
                    ("model_providers.longwick.name", json!("longwick")),
                    ("model_providers.longwick.base_url", json!(base_url)),
                    ("model_providers.longwick.wire_api", json!("responses")),
                    ("model_providers.longwick.env_key", json!("LONGWICK_API_KEY")),
                ];
                let flags = settings
                    .iter()
                    .flat_map(|(key, value)| ["-c".into(), format!("{key}={value}")]);
                command.args(flags).env("LONGWICK_API_KEY", &server.key);
            }
            Self::Opencode => {
                let provider = json!({
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": base_url, "apiKey": server.key},
                    "models": {model: {"limit": {"context": context, "output": longest_reply}}},
                });
                let name = format!("longwick/{model}");
                let config =
                    json!({"model": name, "small_model": name, "provider": {"longwick": provider}});
                command.env("OPENCODE_CONFIG_CONTENT", config.to_string());
            }
        }
    }
}
