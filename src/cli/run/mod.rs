//! `run`: one answer, or a chat in the terminal.

mod reply;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use base64::prelude::*;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};
use tracing::info;

use super::client::ServerFlags;
use super::connection::{Connection, only_model};
use super::flags::{EngineFlags, MODEL_HELP};
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::protocol::{Defaults, Thinking};
use crate::shared::{log, report};

const QUOTES: &str = r#"""""#;
const HELP: &str = r#"/system TEXT  sets the system prompt; alone, it shows it
/clear        starts afresh, with the same system prompt
/exit         leaves, as do /bye and Ctrl-D
"""           opens and closes a message of several lines; a \ at a line's end continues it
Ctrl-C        stops the reply"#;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = format!("{MODEL_HELP} [default: the one that is loaded, served or installed]"))]
    model: Option<String>,
    /// It follows any piped input. With neither, a chat starts
    prompt: Vec<String>,
    /// A picture to go with the first message
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

struct Session {
    connection: Connection,
    defaults: Defaults,
    history: Vec<Value>,
    /// For the next message, in base64.
    images: Vec<String>,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let model = args
        .model
        .clone()
        .map_or_else(|| only_model(&args.server, &args.engine, None, paths), Ok)?;
    let piped = (!io::stdin().is_terminal()).then(read_piped).transpose()?;
    let is_chat = piped.is_none() && args.prompt.is_empty();
    let piped = piped.unwrap_or_default();
    let typed = args.prompt.join(" ");
    let prompt = match (piped.trim().is_empty(), typed.is_empty()) {
        (true, _) => typed,
        (false, true) => piped,
        (false, false) => format!("{}\n\n{typed}", piped.trim_end_matches('\n')),
    };
    ensure!(
        is_chat || !prompt.trim().is_empty(),
        "the prompt is empty; it follows the model's name, or is piped in"
    );
    let read = |file: &PathBuf| {
        std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
    };
    let images = args
        .image
        .iter()
        .map(|file| Ok(BASE64_STANDARD.encode(read(file)?)))
        .collect::<Result<_>>()?;

    let connection =
        Connection::open(&model, &args.server, &args.engine, Fetching::Missing, paths)?;
    connection.load()?;
    log::quieten();
    let mut session = Session {
        connection,
        defaults: args.engine.replies.defaults(),
        history: Vec::new(),
        images,
    };
    if is_chat { session.chat() } else { session.answer(&prompt) }
}

/// A script may leave its input open and never write to it, so a wait is explained.
fn read_piped() -> Result<String> {
    let (_reading, ended) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(2)) == Err(RecvTimeoutError::Timeout) {
            info!("waiting for the piped input to end; if there is none, add </dev/null");
        }
    });
    let text = io::read_to_string(io::stdin()).context("cannot read the piped input")?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

impl Session {
    fn chat(&mut self) -> Result<()> {
        eprintln!("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.");
        let mut editor = DefaultEditor::new()?;
        loop {
            let message = match read_message(&mut editor) {
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                message => message?,
            };
            editor.add_history_entry(&message)?;
            let (word, rest) =
                message.trim().split_once(char::is_whitespace).unwrap_or((message.trim(), ""));
            match word {
                "" => {}
                "/exit" | "/bye" | "/quit" => return Ok(()),
                "/help" | "/?" => eprintln!("{HELP}"),
                "/clear" => self.history.clear(),
                "/system" if rest.is_empty() => eprintln!("{}", self.system()?),
                "/system" => self.defaults.system = Some(unquoted(rest).into()),
                // A path has another slash, or a dot.
                _ if word
                    .strip_prefix('/')
                    .is_some_and(|name| name.chars().all(char::is_alphabetic)) =>
                {
                    eprintln!("there is no command {word}; /help lists them");
                }
                _ => self
                    .answer(unquoted(&message))
                    .unwrap_or_else(|error| eprintln!("error: {error:#}")),
            }
        }
    }

    fn system(&self) -> Result<String> {
        let models = self.connection.show()?["system"].as_str().map(String::from);
        Ok(self
            .defaults
            .system
            .clone()
            .or(models)
            .unwrap_or_else(|| "there is no system prompt".into()))
    }

    /// The turn joins the history only if it gets a reply.
    fn answer(&mut self, question: &str) -> Result<()> {
        let Defaults { system, sampling, seed, max_tokens, stop, thinking, variables } =
            &self.defaults;
        let question = json!({"role": "user", "content": question, "images": std::mem::take(&mut self.images)});
        let system = system.iter().map(|system| json!({"role": "system", "content": system}));
        let messages: Vec<_> =
            system.chain(self.history.iter().cloned()).chain([question.clone()]).collect();
        let mut request = json!({
            "model": self.connection.model,
            "messages": messages,
            "stream": true,
            "seed": seed.map(|seed| seed as i64),
            "max_tokens": max_tokens,
            "stop": stop,
            "think": thinking.as_ref().map(|thinking| *thinking != Thinking::Off),
            "budget_tokens": if let Some(Thinking::Budget(tokens)) = thinking { Some(tokens) } else { None },
            "chat_template_kwargs": variables,
        });
        report::merge(&mut request, json!(sampling));
        let reply =
            self.connection.runtime.block_on(reply::print(&self.connection.client, request))?;
        if !reply.is_empty() {
            self.history.extend([question, json!({"role": "assistant", "content": reply})]);
        }
        Ok(())
    }
}

fn read_message(editor: &mut DefaultEditor) -> rustyline::Result<String> {
    let mut message = editor.readline("> ")?;
    let is_quoted = message.trim_start_matches("/system").trim_start().starts_with(QUOTES);
    loop {
        if !is_quoted && message.ends_with('\\') {
            message.pop();
        } else if !is_quoted
            || (message.matches(QUOTES).count() > 1 && message.trim_end().ends_with(QUOTES))
        {
            return Ok(message);
        }
        message += &format!("\n{}", editor.readline(". ")?);
    }
}

fn unquoted(message: &str) -> &str {
    let inner = message.trim().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inner.map_or(message, |inner| inner.trim_matches('\n'))
}
