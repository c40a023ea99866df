//! What a chat's reply is asked to be, and the format that this takes under the model's template.

use std::sync::Arc;

use serde_json::Value;

use super::call_rules::{CallRules, CallSource};
use super::call_style::REPLY_START;
use super::format::{self, Allowed, Format, ThinkingFormat};
use super::guide::Body;
use super::input::{Ending, Input};
use super::memo::Memo;
use super::probe::{Calls, Probe};
use super::syntax::Lexicon;
use crate::llama::{Derived, Parser, Template};
use crate::protocol::{Chat, Constraint, Error, Message, Role, ToolChoice};

/// What is known of how a model writes its replies.
#[derive(Clone, Copy)]
pub struct Family<'a> {
    pub lexicon: &'a Arc<Lexicon>,
    pub template: &'a Template,
    pub probe: &'a Probe,
    pub stand_in: Option<&'a Template>,
    pub forms: &'a Forms,
}

/// Deriving one runs the template dozens of times.
pub type Forms = Memo<Arc<Form>, 16>;

/// How a reply opens, how it is read, and the rules for any calls.
pub struct Form {
    opening: String,
    derived: Derived,
    parser: Option<Arc<Parser>>,
    calls: Option<CallRules>,
}

pub struct Wanted<'a> {
    family: Family<'a>,
    chat: &'a Chat,
    /// The tools that it may call, as a grammar can hold them.
    callable: Vec<Value>,
    /// `None` if a call is required.
    answer: Option<Body>,
}

impl<'a> Wanted<'a> {
    pub fn new(
        family: Family<'a>,
        chat: &'a Chat,
        constraint: Option<&Constraint>,
        mut tools: Vec<Value>,
    ) -> Result<Self, Error> {
        let is_allowed = |tool: &Value| {
            let allowed = chat.allowed_tools.as_ref();
            allowed.is_none_or(|names| names.iter().any(|name| tool["function"]["name"] == **name))
        };
        tools.retain(|tool| chat.tool_choice != ToolChoice::None && is_allowed(tool));
        let answer = match constraint {
            _ if chat.tool_choice == ToolChoice::Required && !tools.is_empty() => None,
            Some(constraint) => Some(format::compile(family.lexicon, constraint)?),
            None => Some(Body::FreeAnswer),
        };
        Ok(Self { family, chat, callable: tools, answer })
    }

    /// The opening and the format of a reply to `input`.
    pub fn format(&self, input: Input) -> Result<(String, Format), Error> {
        let (Family { template, probe, lexicon, .. }, chat) = (self.family, self.chat);
        let Form { opening, derived, parser, calls } = &*self.form(input)?;
        let reads_effort = template.abilities.reads_effort;
        let budget = chat.thinking.as_ref().and_then(|thinking| thinking.budget(reads_effort));
        let is_taught = matches!(probe.tools.calls, Calls::Taught);
        let mut format = Format {
            parser: parser.clone(),
            thinking: ThinkingFormat::of(derived, budget, lexicon),
            // A model that was not trained to call tools would never stop.
            has_one_call: !chat.parallel_calls || !probe.tools.shows_parallel_calls || is_taught,
            stops: derived.stops.clone(),
            ..Format::default()
        };
        if self.callable.is_empty() && !chat.tools.is_empty() {
            format.forbidden.clone_from(&probe.tools.call_markers);
            // Such a model copies its last call, and would only misspell the marker to do so.
            if is_taught && chat.messages.iter().any(|message| !message.tool_calls.is_empty()) {
                format.forbidden.push(format!("{REPLY_START}<"));
            }
        }
        format
            .restrict(Allowed { calls: calls.clone(), answer: self.answer.clone() }, &probe.leads);
        Ok((opening.clone(), format))
    }

    fn form(&self, input: Input) -> Result<Arc<Form>, Error> {
        // A stale opening would be noticed, since the prompt must end with it.
        let time = if input.ending == Ending::Opening { 0 } else { input.time };
        let source = (Input { time, ..input.clone() }, &self.callable, self.is_strict());
        self.family.forms.try_get(&source, || {
            let (opening, derived, calls) = self.derive(input)?;
            let parser = (derived.thinks || calls.is_some()).then(|| Parser::new(&derived));
            let parser = parser.transpose().map_err(refused)?.map(Arc::new);
            Ok(Arc::new(Form { opening, derived, parser, calls }))
        })
    }

    fn is_strict(&self) -> bool {
        !matches!(self.answer, Some(Body::FreeAnswer))
    }

    fn derive(&self, input: Input) -> Result<(String, Derived, Option<CallRules>), Error> {
        let Family { template, stand_in, .. } = self.family;
        let own = || {
            template.derive(&Input { calls: ToolChoice::None, ..input.clone() }).map_err(refused)
        };
        if self.callable.is_empty() {
            return own().map(|own| (own.opening.clone(), own, None));
        }
        let Some(stand_in) = stand_in else {
            // The template may fail on the form of a tool that suits a grammar.
            let (derived, rules) =
                self.calls(template, input.clone().with("tools", &input.tools[..1]))?;
            return Ok((derived.opening.clone(), derived, Some(rules)));
        };
        let own = own()?;
        let thinking = own.thinking_tags().and_then(|(start, _)| own.opening.find(start));
        let begun = input.messages.last().filter(|_| input.ending == Ending::Continued).cloned();
        let question: Vec<_> = [Message::new(Role::User, "?")].into_iter().chain(begun).collect();
        let input = Input { messages: &question, ..input.clone() };
        let (derived, rules) = self
            .calls(stand_in, input.with("begun", thinking.map_or("", |at| &own.opening[at..])))?;
        Ok((own.opening, derived, Some(rules)))
    }

    fn calls(&self, template: &Template, input: Input) -> Result<(Derived, CallRules), Error> {
        let source = CallSource {
            lexicon: self.family.lexicon,
            template,
            input,
            names_arguments: self.family.probe.tools.names_arguments,
            is_strict: self.is_strict(),
        };
        source.derive(self.callable.clone()).map_err(|reason| Error::invalid("tools", reason))
    }
}

pub fn refused(reason: anyhow::Error) -> Error {
    Error::invalid("messages", format!("the chat template refused them: {reason}"))
}
