//! A chat to tokens, through the model's own template.

use std::sync::Arc;

use anyhow::Context as _;
use serde_json::Value;

use super::call_style::CallStyle;
use super::control::ControlTokens;
use super::format::{Answer, Format};
use super::input::input;
use super::landmarks::Landmarks;
use super::probe::{Calls, Probe};
use super::recall::Recall;
use super::{Encoded, adapt};
use crate::cache::Notes;
use crate::llama::{Model, Rendered, Template};
use crate::protocol::{
    Chat, Constraint, Error, Message, Role, Thinking, Token, ToolChoice, common_prefix, unix_time,
};

pub struct Conversations {
    model: Arc<Model>,
    pub template: Template,
    pub probe: Probe,
    /// Gives the grammar and the parser for calls, where the model's template cannot.
    stand_in: Option<Template>,
    controls: ControlTokens,
    notes: Notes,
    needs_checkpoints: bool,
}

impl Conversations {
    pub fn new(
        model: Arc<Model>,
        source: Option<&str>,
        needs_checkpoints: bool,
        notes: Notes,
    ) -> anyhow::Result<Self> {
        let template = Template::new(Some(&model), source)
            .context("the chat template is not valid Jinja; give another with --chat-template")?;
        let probe = Probe::of(&template);
        let stand_in = probe.tools.style().map(|style| style.stand_in(probe.question.as_ref()));
        Ok(Self {
            controls: ControlTokens::new(model.vocab().control_tokens()),
            stand_in: stand_in.transpose()?.flatten(),
            model,
            template,
            probe,
            notes,
            needs_checkpoints,
        })
    }

    pub fn encode(&self, chat: &Chat, constraint: Option<&Constraint>) -> Result<Encoded, Error> {
        self.try_encode(chat, constraint).or_else(|error| {
            let mut chat = chat.clone();
            if adapt::loosen_tools(&mut chat.tools) {
                self.try_encode(&chat, constraint)
            } else {
                Err(error)
            }
        })
    }

    fn try_encode(&self, chat: &Chat, constraint: Option<&Constraint>) -> Result<Encoded, Error> {
        let vocab = self.model.vocab();
        let recall = Recall::new(&self.notes, chat, self.template.abilities.is_dated);
        let time = recall.time().unwrap_or_else(unix_time);
        let mut chat = chat.clone();
        if let Some(Constraint::Grammar(_)) = constraint {
            chat.thinking = Some(Thinking::Off);
        }
        let schema = constraint.and_then(Constraint::schema).filter(|_| self.probe.thinks());
        let rendered = self.render(&chat.messages, &chat, schema, time)?;
        let tokens = recall.reuse_sampled(self.tokenize_prompt(&rendered.text), &vocab);

        let history_end =
            tokens.len().saturating_sub(self.tokenize(&rendered.opening).len().max(1));
        let mut landmarks = Landmarks::find(&chat.messages, &tokens, history_end, &vocab);
        if self.needs_checkpoints {
            landmarks.system_end = self.system_end(&chat, &tokens, time);
        }
        let format = match (&chat.tool_choice, constraint) {
            _ if chat.tools.is_empty() => self.format(&chat, constraint, rendered, time)?,
            (ToolChoice::None, None) => Format {
                forbidden: self.call_starts(&chat, time)?,
                ..self.format(&chat, None, rendered, time)?
            },
            (ToolChoice::Auto, Some(schema @ Constraint::Schema(_))) => {
                self.call_or_answer(&chat, schema, rendered, time)?
            }
            _ => self.format(&chat, constraint, rendered, time)?,
        };
        Ok(Encoded { turn: Some(recall.into_turn(history_end, time)), tokens, landmarks, format })
    }

    /// With both tools and a schema. Where no marker shows that a call begins, only the schema holds.
    fn call_or_answer(
        &self,
        chat: &Chat,
        schema: &Constraint,
        rendered: Rendered,
        time: u64,
    ) -> Result<Format, Error> {
        let starts = self.call_starts(chat, time)?;
        if starts.is_empty() {
            return self.format(chat, Some(schema), rendered, time);
        }
        let mut format =
            self.format(chat, None, self.render(&chat.messages, chat, None, time)?, time)?;
        let thinking_start = format.thinking.as_ref().map(|thinking| thinking.start.as_str());
        let before = ["\n", "\n\n"]
            .into_iter()
            .chain(thinking_start)
            .filter_map(|text| self.tokenize(text).first().copied());
        format.answer = Format::plain(&self.model, Some(schema))?.grammar.map(|grammar| Answer {
            grammar,
            may_precede: before.collect(),
            call_starts: starts.iter().filter_map(|start| start.first().copied()).collect(),
        });
        Ok(format)
    }

    fn format(
        &self,
        chat: &Chat,
        constraint: Option<&Constraint>,
        rendered: Rendered,
        time: u64,
    ) -> Result<Format, Error> {
        let may_call = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None;
        let must_call = may_call && chat.tool_choice != ToolChoice::Auto;
        let constraint = constraint.filter(|_| !must_call);
        let is_plain = match constraint {
            Some(Constraint::Grammar(_)) => true,
            Some(Constraint::Schema(_)) => {
                !rendered.thinks || rendered.is_lazy || rendered.grammar.is_empty()
            }
            None => !may_call && !rendered.thinks,
        };
        if is_plain {
            return Ok(Format { stops: rendered.stops, ..Format::plain(&self.model, constraint)? });
        }

        // The prompt lists every tool, so that it stays cached; only the grammar is narrowed.
        let stand_in = self.stand_in.as_ref().filter(|_| may_call && constraint.is_none());
        let mut narrowed = chat.clone();
        if let ToolChoice::Named(name) = &chat.tool_choice {
            narrowed.tools.retain(|tool| tool["function"]["name"] == **name);
        }
        let rules = match stand_in {
            Some(stand_in) => render_stand_in(stand_in, narrowed, &rendered)?,
            None if must_call => self.render(&chat.messages, &narrowed, None, time)?,
            None => rendered,
        };
        let budget = chat
            .thinking
            .as_ref()
            .and_then(|thinking| thinking.budget(self.template.abilities.reads_effort));
        let mut format = Format::structured(&self.model, rules, budget, |text| self.tokenize(text))
            .map_err(|reason| {
                Error::invalid(
                    if constraint.is_some() { "response_format" } else { "tools" },
                    reason,
                )
            })?;
        // A model that was not trained to call tools would never begin, and once begun never stop.
        let is_taught = stand_in.is_some() && matches!(self.probe.tools.calls, Calls::Taught);
        let is_named = matches!(chat.tool_choice, ToolChoice::Named(_));
        format.has_one_call =
            constraint.is_none() && (!chat.parallel_calls || is_named || is_taught);
        if must_call && is_taught && format.thinking.as_ref().is_none_or(|tags| !tags.is_open) {
            format.forced = self.tokenize(CallStyle::Tagged.start());
        }
        Ok(format)
    }

    /// The tokens of each marker that begins a call. A format such as gpt-oss's has none.
    fn call_starts(&self, chat: &Chat, time: u64) -> Result<Vec<Vec<Token>>, Error> {
        let chat = Chat { tool_choice: ToolChoice::Auto, ..chat.clone() };
        let words = match self.probe.tools.style() {
            Some(style) => vec![style.start().into()],
            None => self.render(&chat.messages, &chat, None, time)?.trigger_words,
        };
        Ok(words.iter().map(|word| self.tokenize(word)).collect())
    }

    fn render(
        &self,
        messages: &[Message],
        chat: &Chat,
        schema: Option<&Value>,
        time: u64,
    ) -> Result<Rendered, Error> {
        // Hidden first, since the markup that is filled in must stay markup.
        let mut chat = self.controls.hide(Chat { messages: messages.to_vec(), ..chat.clone() });
        let mut messages = std::mem::take(&mut chat.messages);
        if !self.probe.keeps_late_system {
            messages = adapt::without_late_system(messages);
        }
        let messages = adapt::fill_in_tools(messages, &chat.tools, &self.probe.tools);
        if self.stand_in.is_some() {
            chat.tool_choice = ToolChoice::Auto;
        }
        let input = input(&messages, &chat, schema, time);
        self.template.render(&input).map_err(|reason| {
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
    fn system_end(&self, chat: &Chat, tokens: &[Token], time: u64) -> Option<usize> {
        let system = chat.messages.iter().take_while(|message| message.role == Role::System);
        let other: Vec<_> = system.cloned().chain([Message::new(Role::User, "\u{1}")]).collect();
        let other =
            self.render(&other, &Chat { continues: false, ..chat.clone() }, None, time).ok()?;
        Some(common_prefix(tokens, &self.tokenize_prompt(&other.text)))
    }
}

/// How to hold and read calls, for a reply that begins as `own`, the model's rendering, opens it.
fn render_stand_in(stand_in: &Template, mut chat: Chat, own: &Rendered) -> Result<Rendered, Error> {
    let thinking = own.thinking_tags().and_then(|(start, _)| own.opening.find(start));
    chat.variables.insert("begun".into(), thinking.map_or("", |at| &own.opening[at..]).into());
    let begun = chat.messages.last().filter(|_| chat.continues).cloned();
    let question: Vec<_> = [Message::new(Role::User, "?")].into_iter().chain(begun).collect();
    stand_in
        .render(&input(&question, &chat, None, 0))
        .map_err(|reason| Error::invalid("tools", reason))
}
