//! Prints a reply as it comes, with a bar for the wait before it.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result};
use indicatif::{ProgressBar, ProgressDrawTarget};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::cli::client::Client;
use crate::shared::{progress, report};

/// Reasoning goes to standard error. Returns the text, as far as it came before any Ctrl-C.
pub async fn print(client: &Client, request: Value) -> Result<String> {
    let mut interruption = std::pin::pin!(tokio::signal::ctrl_c());
    let mut prefill = io::stderr().is_terminal().then(|| Prefill::watch(client.clone(), &request));
    let mut chunks = stream(client.clone(), request);
    let mut reply = String::new();
    let mut was_thinking = false;
    let is_cut = loop {
        let chunk = tokio::select! {
            chunk = chunks.recv() => chunk.context("the server ended the reply early")??,
            _ = &mut interruption => break false,
        };
        let choice = &chunk["choices"][0];
        let part = |field| choice["delta"][field].as_str().filter(|text| !text.is_empty());
        prefill.take_if(|_| part("reasoning_content").or(part("content")).is_some());
        if let Some(thought) = part("reasoning_content") {
            was_thinking = true;
            eprint!("{thought}");
        }
        if let Some(text) = part("content") {
            if std::mem::take(&mut was_thinking) {
                eprintln!("\n");
            }
            report::print(text)?;
            reply += text;
        }
        if let Some(reason) = choice["finish_reason"].as_str() {
            break reason == "length";
        }
    };
    drop(prefill);
    report::print("\n")?;
    if is_cut {
        eprintln!("[cut off at --max-tokens or the end of the context]");
    }
    Ok(reply)
}

/// Once nobody listens, the next chunk closes the connection, which stops the server's work.
fn stream(client: Client, request: Value) -> mpsc::UnboundedReceiver<Result<Value>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    thread::spawn(move || match client.stream("/v1/chat/completions", &request) {
        Ok(mut chunks) => _ = chunks.all(|chunk| sender.send(chunk).is_ok()),
        Err(error) => _ = sender.send(Err(error)),
    });
    receiver
}

/// A bar that follows the server's ledger until it is dropped.
struct Prefill {
    bar: ProgressBar,
    is_over: Arc<AtomicBool>,
}

impl Prefill {
    const SHOWN_AFTER: Duration = Duration::from_secs(1);
    const PERIOD: Duration = Duration::from_millis(250);

    fn watch(client: Client, request: &Value) -> Self {
        let this =
            Self { bar: progress::hidden_count("reading the prompt"), is_over: Arc::default() };
        let bar = this.bar.clone();
        let is_over = Arc::clone(&this.is_over);
        let chat = json!({"model": request["model"], "messages": request["messages"]});
        thread::spawn(move || {
            let goes_on = || (!is_over.load(Ordering::Relaxed)).then_some(());
            thread::sleep(Self::SHOWN_AFTER);
            goes_on()?;
            let total = client.post("/tokenize", &chat).ok()?["tokens"].as_array()?.len() as u64;
            bar.set_length(total);
            bar.set_position(computed(&client, &chat["model"], total).unwrap_or(0));
            bar.reset_eta();
            goes_on()?;
            bar.set_draw_target(ProgressDrawTarget::stderr());
            while goes_on().is_some() {
                if let Some(tokens) =
                    computed(&client, &chat["model"], total).filter(|_| goes_on().is_some())
                {
                    bar.set_position(tokens);
                }
                thread::sleep(Self::PERIOD);
            }
            Some(())
        });
        this
    }
}

/// The ledger names no requests, so this takes the longest sequence that could be ours.
fn computed(client: &Client, model: &Value, total: u64) -> Option<u64> {
    let ledgers = client.models("/kv").ok()?;
    let ledger = ledgers.iter().find(|ledger| ledger["name"] == *model).or(ledgers.first())?;
    let running =
        ledger["sequences"].as_array()?.iter().filter(|sequence| sequence["state"] == "running");
    running
        .filter_map(|sequence| sequence["tokens"].as_u64())
        .filter(|&tokens| tokens <= total)
        .max()
}

impl Drop for Prefill {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        self.bar.finish_and_clear();
    }
}
