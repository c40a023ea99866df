//! `run`: one answer, or a chat in the terminal.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::runtime::Runtime;

use super::flags::{EngineFlags, MODEL_HELP};
use crate::paths::Paths;
use crate::pool::Worker;
use crate::protocol::{
    Chat, Event, Message, Piece, PromptInput, Request, Role, Sampling, Settings,
};
use crate::{report, signals};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Without one, reads it from a pipe, or chats
    prompt: Option<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long)]
    temperature: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// The longest reply [default: until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    engine: EngineFlags,
}

struct Session<'a> {
    args: &'a Args,
    runtime: &'a Runtime,
    worker: Arc<Worker>,
    messages: Vec<Message>,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    args.sampling().check()?;
    let piped = || io::read_to_string(io::stdin()).context("cannot read the prompt");
    let prompt = match &args.prompt {
        Some(prompt) => Some(prompt.clone()),
        None => (!io::stdin().is_terminal()).then(piped).transpose()?,
    };
    ensure!(prompt.as_ref().is_none_or(|prompt| !prompt.trim().is_empty()), "the prompt is empty");
    let (_, settings) = args.engine.resolve(&args.model, paths)?;

    let runtime = signals::runtime()?;
    let worker =
        runtime.block_on(async { Worker::start(Settings { logs_requests: false, ..settings }) });
    let messages = args.system.iter().map(|system| Message::new(Role::System, system)).collect();
    let mut session = Session { args, runtime: &runtime, worker, messages };
    let outcome =
        runtime.block_on(session.worker.ready()).map_err(Into::into).and_then(|_| match prompt {
            Some(prompt) => session.answer(prompt),
            None => session.chat(),
        });
    runtime.block_on(session.worker.stop());
    outcome
}

impl Args {
    fn sampling(&self) -> Sampling {
        Sampling { temperature: self.temperature, ..Sampling::default() }
    }
}

impl Session<'_> {
    fn chat(&mut self) -> Result<()> {
        eprintln!("Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves.");
        let mut editor = DefaultEditor::new()?;
        loop {
            let line = match editor.readline("> ") {
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                line => line?,
            };
            editor.add_history_entry(&line)?;
            match line.trim() {
                "" => {}
                "/exit" | "/bye" => return Ok(()),
                "/clear" => self.messages.retain(|message| message.role == Role::System),
                _ => self.answer(line).unwrap_or_else(|error| eprintln!("error: {error:#}")),
            }
        }
    }

    /// Prints the reply as it comes, and any reasoning to standard error.
    /// The turn joins the history only if it gets a reply.
    fn answer(&mut self, question: String) -> Result<()> {
        let mut messages = self.messages.clone();
        messages.push(Message::new(Role::User, question));
        let request = Request {
            max_tokens: self.args.max_tokens,
            sampling: self.args.sampling(),
            seed: self.args.seed,
            ..Request::new([PromptInput::Chat(Chat {
                messages: messages.clone(),
                ..Chat::default()
            })])
        };
        let reply = self.runtime.block_on(self.stream(request))?;
        // The cancellation of an interrupted reply must reach the worker before the runtime rests.
        self.runtime.block_on(tokio::task::yield_now());
        messages.push(Message::new(Role::Assistant, reply));
        self.messages = messages;
        Ok(())
    }

    async fn stream(&self, request: Request) -> Result<String> {
        let (_, mut events) = self.worker.generate(request).await?;
        let mut interruption = std::pin::pin!(tokio::signal::ctrl_c());
        let (mut reply, mut was_thinking) = (String::new(), false);
        let reason = loop {
            let event = tokio::select! {
                event = events.next() => event?,
                _ = &mut interruption => break None,
            };
            match event {
                Event::Delta(delta) => {
                    for piece in delta.pieces {
                        match piece {
                            Piece::Text(text) => {
                                if std::mem::take(&mut was_thinking) {
                                    eprintln!("\n");
                                }
                                report::print(&text)?;
                                reply += &text;
                            }
                            Piece::Reasoning(text) => {
                                was_thinking = true;
                                eprint!("{text}");
                            }
                            Piece::Call { .. } | Piece::Arguments(_) => {}
                        }
                    }
                }
                Event::Finished { reason, .. } => break Some(reason),
                _ => {}
            }
        };
        report::print("\n")?;
        if reason.is_some_and(|reason| reason.is_cut()) {
            eprintln!("[cut off at --max-tokens or the end of the context]");
        }
        Ok(reply)
    }
}
