//! The parts of using tools that a template does itself. The others are filled in.

use super::Sample;
use super::Turn::{self, Answer, Call, User};
use crate::worker::chat::call_style::CallStyle;
use crate::worker::chat::template::{Ending, Input, Template};

const ROUND: [Turn; 3] = [User, Call, Turn::Result];

pub struct ToolSupport {
    pub lists_tools: bool,
    pub shows_results: bool,
    pub calls: Calls,
    /// What it writes of a call before the tool's name.
    pub call_start: String,
    pub shows_parallel_calls: bool,
    /// How to add what a message says beside its calls, if the template drops or moves that.
    pub text_before_calls: Option<TextBeforeCalls>,
    pub takes_any_id: bool,
    /// It writes a call's id, and counts on that to hold the tool's name.
    pub has_name_in_id: bool,
}

pub enum Calls {
    /// The template writes past calls. If it lists no tools, the model
    /// is shown this example.
    Shown { example: String },
    /// The template writes none, but its model knows this style.
    Known(CallStyle),
    /// The model has to be told how to call.
    Taught,
}

/// What stands around such text.
#[derive(Clone, Copy, Default)]
pub struct TextBeforeCalls {
    pub before: &'static str,
    pub after: &'static str,
}

impl ToolSupport {
    /// `has_format` says that its calls are in a format that can be read.
    pub fn of(template: &Template, has_format: bool, has_name_in_id: bool) -> Self {
        let question = Sample::of(&ROUND[..1]);
        let lists_tools = question.render(template).is_some_and(|text| text.contains(Sample::TOOL));
        let round = Sample::of(&ROUND).render(template).unwrap_or_default();
        let shows_calls = has_format && round.contains(&Sample::text(1));
        let (written, closing) = written_call(template).unwrap_or_default();
        let example = if closing.is_empty() { None } else { written.split_once(&closing) };
        let calls = match (shows_calls, lists_tools) {
            (true, true) => Some(Calls::Shown { example: String::new() }),
            (true, false) => example.map(|(example, _)| Calls::Shown { example: example.into() }),
            (false, true) => CallStyle::of_template(&template.source).map(Calls::Known),
            (false, false) => None,
        };
        let is_shown = matches!(calls, Some(Calls::Shown { .. }));
        let call_start = written.split_once(Sample::TOOL).unwrap_or_default().0;
        Self {
            lists_tools,
            // A template that knows nothing of tools may still print any role that it is given.
            shows_results: (lists_tools || calls.is_some()) && round.contains(&Sample::text(2)),
            calls: calls.unwrap_or(Calls::Taught),
            call_start: call_start.into(),
            shows_parallel_calls: !is_shown || shows_parallel_calls(template),
            text_before_calls: (is_shown && !shows_text_before_calls(template))
                .then(|| TextBeforeCalls::of(&template.source)),
            takes_any_id: !is_shown || takes_any_id(template),
            has_name_in_id: is_shown && has_name_in_id,
        }
    }

    /// The style in which past calls must be written for the template, if they must.
    pub fn style(&self) -> Option<CallStyle> {
        match self.calls {
            Calls::Shown { .. } => None,
            Calls::Known(style) => Some(style),
            Calls::Taught => Some(CallStyle::Tagged),
        }
    }
}

impl TextBeforeCalls {
    /// gpt-oss says it in a message of its own, which its template has no way to write.
    fn of(source: &str) -> Self {
        match source.contains("<|channel|>commentary") {
            true => Self {
                before: "<|channel|>commentary<|message|>",
                after: "<|end|><|start|>assistant",
            },
            false => Self::default(),
        }
    }
}

/// What the template writes for a call from where that differs from an answer, and what closes an
/// answer.
fn written_call(template: &Template) -> Option<(String, String)> {
    let render =
        |turn, ending| template.render(&Input { ending, ..Sample::of(&[User, turn]).input() });
    let answer = render(Answer, Ending::Nothing).ok()?;
    let call = render(Call, Ending::Nothing).ok()?;
    let shared = answer.chars().zip(call.chars()).take_while(|(a, b)| a == b);
    let shared: usize = shared.map(|(c, _)| c.len_utf8()).sum();
    Some((call[shared..].into(), answer.split_once(&Sample::text(1))?.1.into()))
}

fn shows_parallel_calls(template: &Template) -> bool {
    let both = Sample::of(&[User, Call, Turn::Result, Call, Turn::Result]).changed(|all| {
        let second = all.remove(3).tool_calls;
        all[1].tool_calls.extend(second);
    });
    both.places(template, 5).is_some()
}

fn shows_text_before_calls(template: &Template) -> bool {
    let with_text = Sample::of(&[User, Call, Turn::Result, Answer, User]).changed(|all| {
        all[1].content = Sample::text(5);
        all[1].reasoning = Some("reasoning?".into());
    });
    with_text.places(template, 6).is_some_and(|places| places[5] < places[2])
}

fn takes_any_id(template: &Template) -> bool {
    let odd = Sample::of(&ROUND).changed(|all| {
        (all[1].tool_calls[0].id, all[2].tool_call_id) = ("an id".into(), Some("an id".into()));
    });
    odd.render(template).is_some()
}
