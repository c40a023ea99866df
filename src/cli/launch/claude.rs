//! Sets Claude Code up. Its settings files outrank its environment, and `--settings` outranks all
//! of them but an administrator's.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use super::Target;
use crate::shared::files::{read_json, read_optional_json};

/// It compacts a conversation once less than this and its longest reply are left of the context.
const HELD_BACK: u64 = 13_000;
/// Its instructions, a summary, and room to read a few files before it compacts again.
const WORKING_ROOM: u64 = 30_000;
/// It holds back no more than this for a reply.
const MOST_FOR_A_REPLY: u64 = 20_000;
/// What `launch` gives it for a reply, in the smallest context that will do.
const USUAL_REPLY: u64 = 6144;
const LONGEST_REPLY: &str = "CLAUDE_CODE_MAX_OUTPUT_TOKENS";
/// Any of these would send its requests elsewhere, or the user's real key here.
const DIVERSIONS: [&str; 11] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_GATEWAY_AUTH",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
];
const MANAGED_SETTINGS: [&str; 2] = [
    "/etc/claude-code/managed-settings.json",
    "/Library/Application Support/ClaudeCode/managed-settings.json",
];

pub fn needed_context() -> u64 {
    let own = std::env::var(LONGEST_REPLY).ok().and_then(|tokens| tokens.trim().parse().ok());
    let reply = own.unwrap_or(USUAL_REPLY).min(MOST_FOR_A_REPLY);
    (HELD_BACK + WORKING_ROOM + reply).next_multiple_of(1024)
}

/// Any `--settings` of the user's are taken out of `arguments`, and go into the file that this
/// returns. It is a file since it holds the key, which `ps` would show.
pub fn configure(
    command: &mut Command,
    target: &Target,
    arguments: &mut Vec<OsString>,
) -> Result<NamedTempFile> {
    MANAGED_SETTINGS.iter().try_for_each(|path| check_managed(Path::new(path)))?;
    let tiers = ["FABLE", "OPUS", "SONNET", "HAIKU"];
    let models = tiers.map(|tier| format!("ANTHROPIC_DEFAULT_{tier}_MODEL"));
    let context = target.context.to_string();
    let fixed = [
        ("ANTHROPIC_BASE_URL", target.url.as_str()),
        ("ANTHROPIC_AUTH_TOKEN", &target.key),
        ("ANTHROPIC_MODEL", &target.model),
        ("CLAUDE_CODE_SUBAGENT_MODEL", &target.model),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &context),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ];
    let models = models.iter().map(|name| (name.as_str(), target.model.as_str()));
    let fixed: Vec<_> = fixed.into_iter().chain(models).chain(target.proxy_exceptions()).collect();
    command.envs(fixed.iter().copied());
    DIVERSIONS.iter().for_each(|name| _ = command.env_remove(name));
    // Tool search keeps the tools that are seldom used out of its prompt.
    let usual =
        [(LONGEST_REPLY, target.longest_reply.to_string()), ("ENABLE_TOOL_SEARCH", "true".into())];
    command.envs(usual.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));

    let mut settings = take_settings(arguments)?;
    let environment = settings.entry("env").or_insert(Map::new().into()).as_object_mut();
    let variables = DIVERSIONS.map(|name| (name, "")).into_iter().chain(fixed);
    environment
        .context("the `env` of --settings must be an object")?
        .extend(variables.map(|(name, value)| (name.into(), value.into())));
    let file = tempfile::Builder::new().prefix("longwick-").suffix(".json").tempfile()?;
    serde_json::to_writer(&file, &settings)?;
    // With the folder and its state in the first message, every project shares the system prompt.
    command.arg("--exclude-dynamic-system-prompt-sections").arg("--settings").arg(file.path());
    Ok(file)
}

fn check_managed(path: &Path) -> Result<()> {
    let settings = read_optional_json(path)?;
    let is_set = |name: &&str| {
        settings["env"][name].as_str().is_some_and(|value| !["", "0"].contains(&value))
    };
    let routes = DIVERSIONS.into_iter().filter(|name| name.contains("_USE_"));
    match routes.chain(["ANTHROPIC_BASE_URL"]).find(is_set) {
        Some(name) => {
            bail!("{} sets {name}, so claude would send its requests elsewhere", path.display())
        }
        None => Ok(()),
    }
}

/// Of several, Claude Code reads only the last.
fn take_settings(arguments: &mut Vec<OsString>) -> Result<Map<String, Value>> {
    let mut given = None;
    let is_flag =
        |argument: &OsString| argument.to_string_lossy().split('=').next() == Some("--settings");
    while let Some(at) = arguments.iter().take_while(|argument| *argument != "--").position(is_flag)
    {
        let flag = arguments.remove(at).to_string_lossy().into_owned();
        given = Some(match flag.split_once('=') {
            Some((_, value)) => value.to_owned(),
            None => {
                ensure!(at < arguments.len(), "--settings needs a file or JSON");
                arguments.remove(at).to_string_lossy().into_owned()
            }
        });
    }
    match given {
        None => Ok(Map::new()),
        Some(json) if json.trim_start().starts_with('{') => {
            serde_json::from_str(&json).context("cannot parse --settings")
        }
        Some(path) => read_json(Path::new(&path)),
    }
}
