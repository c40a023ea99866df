//! `bench calls`: what a token of a reply costs in the grammar and the parser. It reads no weights.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};

use super::{Spread, text};
use crate::shared::cache::Notes;
use crate::shared::llama::{Model, Placement, Reading};
use crate::shared::protocol::{
    Chat, Logits, Message, PromptCell, Role, Settings, Thinking, Token, ToolCall, common_prefix,
    millis,
};
use crate::shared::report::{Cell, Table};
use crate::worker::chat::{ChatEncoder, Encoded, Guide, LengthLimit, Output, Recent, ReplyText};

/// So many tokens are timed together at each end of a reply.
const WINDOW: usize = 20;
const REPEAT: usize = 9;

pub fn run(settings: &Settings, tools: usize, tokens: usize) -> Result<Table> {
    let model = Model::open(&settings.weights[0], &Placement::default(), Reading::DryRun, false)?;
    let template = settings.chat_template.as_deref();
    let chats = ChatEncoder::new(Arc::new(model), template, false)?;
    let recent = Recent::new(&chats.lexicon.model.vocab(), Notes::default());
    let encode = |chat: &Chat| {
        chats.encode(chat, None, LengthLimit::UNLIMITED, &recent, &Default::default())
    };
    let question = Chat {
        messages: vec![Message::new(Role::User, "Go on.")],
        tools: (0..tools).map(tool).collect(),
        thinking: Some(Thinking::Off),
        parallel_calls: true,
        ..Chat::default()
    };
    // The first grammar also builds the vocabulary's trie.
    encode(&Chat { tools: vec![tool(0)], ..question.clone() })?;
    let started = Instant::now();
    let prompt = encode(&question)?;
    let tools_ms = millis(started.elapsed());

    let prose = text::prose(tokens, 0);
    let edit = |word: &str| json!({"line": word.len(), "text": word, "mode": "replace"});
    let edits: Value = prose.split(' ').take(tokens / 8).map(edit).collect();
    let calling = |arguments: Value| {
        let name = format!("tool_{}", tools - 1);
        let call = ToolCall { id: "call00000".into(), name, arguments: arguments.to_string() };
        Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") }
    };
    let mut rows = Vec::new();
    for (case, reply) in [
        ("answer", Message::new(Role::Assistant, &prose)),
        ("long string", calling(json!({"path": "a.txt", "content": prose}))),
        ("long list", calling(json!({"path": "a.txt", "edits": edits}))),
    ] {
        let messages = [&question.messages[..], &[reply]].concat();
        let written = encode(&Chat { messages, omits_opening: true, ..question.clone() })?.cells;
        let written = PromptCell::text_of(&written[common_prefix(&prompt.cells, &written)..]);
        let written =
            written.get(..tokens).context("the template has not written the whole reply")?;
        let runs = (0..REPEAT).map(|_| follow(&chats, &prompt, written, case != "answer"));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let micros = |part: &dyn Fn(&[Duration]) -> &[Duration]| {
            let mean = |times: &[Duration]| 1e3 * millis(times.iter().sum()) / times.len() as f64;
            Cell::Decimal(Spread::of(runs.iter().map(|times| mean(part(times)))).median)
        };
        rows.push(vec![
            Cell::text(case),
            micros(&|times| &times[..WINDOW]),
            micros(&|times| &times[tokens - WINDOW..]),
            micros(&|times| times),
            Cell::Decimal(tools_ms),
        ]);
    }
    Ok(Table { columns: vec!["reply", "first_us", "last_us", "mean_us", "new_tools_ms"], rows })
}

/// The time of each token, for all that the engine does with it but sampling.
fn follow(
    chats: &ChatEncoder,
    prompt: &Encoded,
    reply: &[Token],
    is_call: bool,
) -> Result<Vec<Duration>> {
    let lexicon = Arc::clone(&chats.lexicon);
    let logits = vec![0.0; lexicon.model.vocab().size()];
    let mut guide = Guide::new(lexicon, Arc::clone(&prompt.guidance), None);
    let mut output = Output::new(&prompt.guidance, ReplyText::default());
    let time = |&token: &Token| {
        let started = Instant::now();
        let chosen = guide.choose(&Logits::from(&logits[..]), true, |_| Some(token))?;
        ensure!(chosen == Some(token), "the reply is steered away from what the template writes");
        output.add(guide.accept(token)?, &mut Vec::new());
        guide.expected();
        Ok(started.elapsed())
    };
    let times = reply.iter().map(time).collect::<Result<_>>()?;
    ensure!(
        output.message.tool_calls.is_empty() != is_call,
        "the model lacks the tokens of this template's calls"
    );
    Ok(times)
}

/// Each differs from the others, so that they share no rules.
fn tool(number: usize) -> Value {
    let edit = json!({"type": "object", "required": ["line", "text"], "properties": {
        "line": {"type": "integer", "minimum": 0, "maximum": 1000 + number},
        "text": {"type": "string"},
        "mode": {"enum": ["replace", "insert", format!("mode_{number}")]},
    }});
    let properties = json!({
        "path": {"type": "string", "description": "The file."},
        "content": {"type": "string"},
        "edits": {"type": "array", "items": edit},
        format!("option_{number}"): {"type": "boolean"},
    });
    let parameters = json!({"type": "object", "required": ["path"], "properties": properties});
    let function = json!({"name": format!("tool_{number}"), "description": "Edits.", "parameters": parameters});
    json!({"type": "function", "function": function})
}
