//! What `doctor MODEL` says of a template: what the probe found, and what will be repaired.

use serde_json::json;

use super::ChatEncoder;
use super::call_style::CallStyle;
use super::parser::{Arguments, Notation};
use super::probe::{Calls, Sample, Turn};
use super::schema::with_parameters;
use crate::shared::protocol::{Cancellation, Chat, Error, common_prefix};

type Line = (&'static str, String);

impl ChatEncoder {
    /// An error if the template refuses even a question.
    pub fn report(&self) -> Result<Vec<Line>, Error> {
        let parts = [
            self.roles(),
            self.tools(),
            self.calls(),
            self.thinking(),
            self.markup(),
            self.next_turn()?,
        ];
        Ok(parts.concat())
    }

    fn roles(&self) -> Vec<Line> {
        use Turn::{Answer, Call, Result, System, User};
        let order = &self.probe.order;
        let tools = &self.probe.tools;
        let has_rounds = tools.style().is_none() && tools.shows_results;
        let refuses = |before, turn| !order.accepts(before, turn);
        let repairs = [
            (refuses(None, System), "It shows no system prompt, so that is given as the user's."),
            (
                !order.keeps_late_system,
                "A later system message is given as the user's, or joins the message before it.",
            ),
            (
                order.forgets_system,
                "It shows the system prompt only before a question, so that is repeated for tool results.",
            ),
            (refuses(Some(User), User), "Two user messages in a row are joined."),
            (
                refuses(Some(System), Answer),
                "A chat that lacks a first user message gets a short one.",
            ),
            (
                refuses(Some(Answer), Answer),
                "A short user message is put between two replies in a row.",
            ),
            (
                has_rounds && refuses(Some(Result), User),
                "A short reply is put between a tool's result and a user message.",
            ),
            (
                has_rounds && (refuses(Some(Call), User) || refuses(Some(Call), Answer)),
                "A call that has no result gets one that says so.",
            ),
            (
                tools.shows_results && refuses(Some(User), Result),
                "A result that answers no call is given as the user's.",
            ),
            (!order.refuses_empty.is_empty(), "An empty message gets a word that says so."),
        ];
        lines("roles", &repairs, "It accepts every role in every order.")
    }

    fn tools(&self) -> Vec<Line> {
        let tools = &self.probe.tools;
        let style = match tools.calls {
            Calls::Known(CallStyle::Tagged) => "JSON in tags",
            Calls::Known(CallStyle::Listed) => "a JSON list",
            _ => "Python",
        };
        let known = format!("It writes no past calls, so they are written for it as {style}.");
        let repairs = [
            (!tools.lists_tools, "It lists no tools, so the system prompt does."),
            (matches!(tools.calls, Calls::Known(_)), &known),
            (
                matches!(tools.calls, Calls::Taught),
                "It has no format for calls, so the system prompt teaches one.",
            ),
            (!tools.shows_results, "It shows no results, so they are given as the user's."),
            (!tools.shows_parallel_calls, "It shows one call in a message, so each gets its own."),
            (
                tools.text_before_calls.is_some(),
                "It drops or moves the text beside a call, so that is put back.",
            ),
            (
                !tools.takes_any_id,
                "It accepts only ids of nine letters and digits, so others are mapped to those.",
            ),
            (
                !self.shows_schemas(),
                "It hides parts of a schema, so references are written out and the rest joins the description.",
            ),
        ];
        lines("tools", &repairs, "It shows tools, calls and results whole.")
    }

    fn calls(&self) -> Vec<Line> {
        let calls = &self.probe.format.calls;
        let lead = calls.openings[0].pattern.lead();
        let name = match &calls.arguments {
            Arguments::Object(Notation::Marked { .. }) => "Gemma 4",
            Arguments::Object(_) if lead.contains("to=functions.") => "Harmony",
            Arguments::Object(_) if lead.starts_with("[TOOL_CALLS]") => "Mistral",
            Arguments::Object(_) if lead.starts_with('{') => "bare JSON",
            Arguments::Object(_) => "JSON in tags",
            Arguments::Keywords => "Python calls",
            Arguments::Tagged(..) => "XML parameters",
        };
        vec![("calls", format!("The call format is {name}. A call begins with {lead:?}."))]
    }

    fn shows_schemas(&self) -> bool {
        let inner = json!({"properties": {"its_field": {"description": "its meaning"}}});
        let outer = json!({"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": inner}});
        let tool = with_parameters(&Sample::of(&[]).tools[0], outer);
        self.shown(&tool) == tool
    }

    fn thinking(&self) -> Vec<Line> {
        let tags = match self.probe.frame.thinking.as_ref().map(|tags| tags.trimmed()) {
            Some((start, end)) => format!("Reasoning stands between {start} and {end}."),
            None => "It has no tags for reasoning.".into(),
        };
        let efforts = match &self.probe.efforts {
            Some(efforts) => Some(format!(
                "It accepts the efforts {}; others become the nearest.",
                efforts.join(", ")
            )),
            None => self.template.reads_effort().then(|| "It takes any effort.".into()),
        };
        [tags].into_iter().chain(efforts).map(|line| ("thinking", line)).collect()
    }

    fn markup(&self) -> Vec<Line> {
        let tokens = &self.lexicon.markup.tokens;
        let user_defined = tokens.iter().filter(|token| token.is_user_defined).count();
        let control = tokens.len() - user_defined;
        let line = format!(
            "{control} control and {user_defined} user-defined tokens stay text when a client spells them."
        );
        vec![("markup", line)]
    }

    fn next_turn(&self) -> Result<Vec<Line>, Error> {
        use Turn::{Answer, Call, System, User};
        let turns = [System, User, Call, Turn::Result, Answer, User];
        let thinks = self.probe.frame.thinking.is_some();
        let Sample { messages, tools } = Sample::of(&turns).changed(|all| {
            all[2].reasoning = thinks.then(|| "reasoning?".into());
        });
        let recent = super::Recent::new(&self.lexicon.model.vocab(), Default::default());
        let encode = |length: usize| {
            let chat = Chat {
                messages: messages[..length].to_vec(),
                tools: tools.clone(),
                ..Chat::default()
            };
            self.encode(
                &chat,
                None,
                super::LengthLimit::UNLIMITED,
                &recent,
                &Cancellation::default(),
            )
        };
        let line = |after: &str, length: usize| {
            let earlier = encode(length)?;
            let later = encode(length + 2)?;
            let history = earlier.landmarks.history_end.unwrap_or_default();
            let line = match history.saturating_sub(common_prefix(&earlier.cells, &later.cells)) {
                0 => format!("After {after}, the prompt extends the last one."),
                _ => format!(
                    "After {after}, the template rewrites earlier turns, which are computed again."
                ),
            };
            Ok(("next turn", line))
        };
        [line("a tool's result", 2), line("a new question", 4)].into_iter().collect()
    }
}

fn lines(topic: &'static str, repairs: &[(bool, &str)], otherwise: &str) -> Vec<Line> {
    let needed: Vec<_> = repairs.iter().filter(|repair| repair.0).map(|repair| repair.1).collect();
    let said = if needed.is_empty() { vec![otherwise] } else { needed };
    said.into_iter().map(|line| (topic, line.into())).collect()
}
