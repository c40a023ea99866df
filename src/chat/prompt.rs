//! Turns a prompt of any kind into validated tokens.

use std::sync::Arc;

use anyhow::Context as _;
use serde_json::{Value, json};

use super::control::ControlTokens;
use crate::llama::{Model, Rendered, Template};
use crate::protocol::{Chat, Error, Message, Prompt, Role, Token, common_prefix};

pub struct Encoder {
    model: Arc<Model>,
    template: Template,
    controls: ControlTokens,
    /// Finding the end of the system prompt takes a second rendering, which plain models skip.
    finds_system_end: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Encoded {
    pub tokens: Vec<Token>,
    /// Strings that end a reply in the template's format.
    pub stops: Vec<String>,
    /// How many tokens every chat with the same system prompt and tools shares.
    pub system_end: Option<usize>,
    /// How many tokens come before the assistant's opening, which templates rewrite next turn.
    pub history_end: Option<usize>,
    /// Each message's role, and the token at which its text ends.
    pub message_ends: Vec<(Role, usize)>,
}

impl Encoder {
    pub fn new(
        model: Arc<Model>,
        template: Option<&str>,
        finds_system_end: bool,
    ) -> anyhow::Result<Self> {
        let template = Template::new(&model, template)
            .context("the chat template is not valid Jinja; give another with --chat-template")?;
        let controls = ControlTokens::new(model.vocab().control_tokens());
        Ok(Self { model, template, controls, finds_system_end })
    }

    pub fn encode(&self, prompt: &Prompt) -> Result<Encoded, Error> {
        let tokens = match prompt {
            Prompt::Chat(chat) => return self.encode_chat(chat),
            Prompt::Text { text, add_special } => self.model.vocab().encode(text, *add_special),
            Prompt::Tokens(tokens) => {
                self.check_tokens("prompt", tokens.iter().copied())?;
                tokens.clone()
            }
        };
        Ok(Encoded { tokens, ..Encoded::default() })
    }

    pub fn decode(&self, tokens: &[Token]) -> Result<String, Error> {
        self.check_tokens("tokens", tokens.iter().copied())?;
        Ok(self.model.vocab().decode(tokens))
    }

    pub fn check_tokens(
        &self,
        field: &str,
        mut tokens: impl Iterator<Item = Token>,
    ) -> Result<(), Error> {
        let size = self.model.vocab().size() as Token;
        match tokens.find(|token| !(0..size).contains(token)) {
            None => Ok(()),
            Some(token) => Err(Error::invalid(
                field,
                format!("token id {token} is outside the vocabulary, 0 to {}", size - 1),
            )),
        }
    }

    fn encode_chat(&self, chat: &Chat) -> Result<Encoded, Error> {
        let rendered = self.render(&chat.messages, chat)?;
        let tokens = self.tokenize_prompt(&rendered.text);
        let opening = self.tokenize(&rendered.opening);
        Ok(Encoded {
            system_end: self.finds_system_end.then(|| self.system_end(chat, &tokens)).flatten(),
            history_end: tokens.len().checked_sub(opening.len().max(1)),
            message_ends: self.message_ends(&chat.messages, &tokens),
            stops: rendered.stops,
            tokens,
        })
    }

    fn render(&self, messages: &[Message], chat: &Chat) -> Result<Rendered, Error> {
        let messages: Vec<_> = messages.iter().map(template_message).collect();
        let input = json!({"messages": messages, "tools": chat.tools, "variables": chat.variables});
        self.template.render(&self.controls.hide(input)).map_err(|reason| {
            Error::invalid("messages", format!("the chat template refused them: {reason}"))
        })
    }

    fn tokenize(&self, rendered: &str) -> Vec<Token> {
        let vocab = self.model.vocab();
        self.controls.encode(rendered, |run| vocab.encode_plain(run))
    }

    fn tokenize_prompt(&self, rendered: &str) -> Vec<Token> {
        let mut tokens = self.tokenize(rendered);
        let start = self.model.vocab().required_start();
        if let Some(start) = start.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        tokens
    }

    /// Renders the same system prompt with another first message, and sees where the two part.
    fn system_end(&self, chat: &Chat, tokens: &[Token]) -> Option<usize> {
        let system = chat.messages.iter().take_while(|message| message.role == Role::System);
        let other: Vec<_> = system.cloned().chain([Message::new(Role::User, "\u{1}")]).collect();
        let other = self.render(&other, chat).ok()?;
        Some(common_prefix(tokens, &self.tokenize_prompt(&other.text)))
    }

    /// Searches backwards, so that a short message can be mistaken only for the markup after it.
    fn message_ends(&self, messages: &[Message], tokens: &[Token]) -> Vec<(Role, usize)> {
        let vocab = self.model.vocab();
        let mut text = Vec::new();
        let mut token_starts = Vec::with_capacity(tokens.len());
        for &token in tokens {
            token_starts.push(text.len());
            text.extend(vocab.spelling(token));
        }
        let mut limit = text.len();
        let mut ends = Vec::with_capacity(messages.len());
        for message in messages.iter().rev() {
            let content = message.content.trim().as_bytes();
            let found = memchr::memmem::rfind(&text[..limit], content);
            let end = found.map_or(limit, |start| start + content.len());
            ends.push((message.role, token_starts.partition_point(|&start| start < end)));
            limit = found.unwrap_or(limit);
        }
        ends.reverse();
        ends
    }
}

fn template_message(message: &Message) -> Value {
    let mut value = json!({"role": message.role, "content": message.content});
    let optional = [
        ("reasoning_content", &message.reasoning),
        ("name", &message.name),
        ("tool_call_id", &message.tool_call_id),
    ];
    for (key, text) in optional {
        if let Some(text) = text {
            value[key] = json!(text);
        }
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| {
            // Parsed here, so that a control token written with JSON escapes is hidden too.
            let arguments = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!({"arguments": call.arguments}));
            let arguments: Value = arguments;
            json!({"type": "function", "id": call.id, "function": {"name": call.name, "arguments": arguments}})
        });
        value["tool_calls"] = calls.collect();
    }
    value
}
