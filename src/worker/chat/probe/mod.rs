//! What a template accepts, what it shows, and how its model replies, found once by rendering small chats.

mod calls;
mod fields;
mod habits;
mod order;
mod reply;
mod sample;
mod tools;

use std::sync::Arc;

use anyhow::{Result, ensure};

use self::calls::Analyst;
pub use self::calls::id_with_name;
pub use self::order::Order;
use self::reply::Scribe;
pub use self::reply::{Frame, Spellings};
pub use self::sample::{Sample, Turn};
pub use self::tools::{Calls, TextBeforeCalls, ToolSupport};
use super::parser::{CallFormat, Opening, Pattern, ReplyFormat, Section};
use super::template::Template;
use crate::shared::protocol::ToolCall;

/// From the least to the most.
pub const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

pub struct Probe {
    pub frame: Frame,
    pub format: Arc<ReplyFormat>,
    pub order: Order,
    pub tools: ToolSupport,
    /// The efforts that it accepts, if it refuses any.
    pub efforts: Option<Vec<&'static str>>,
}

impl Probe {
    /// It also sets the template's fields. A template that refuses a question may yet take other
    /// chats, but one that ignores it is none.
    pub fn of(template: &mut Template, spellings: &Spellings) -> Result<Self> {
        fields::fit(template);
        let template = &*template;
        let question = Sample::of(&[Turn::User]).without_tools();
        let prompt = question.render(template);
        ensure!(
            prompt.is_none_or(|it| it.contains(&Sample::text(0))),
            "it does not show the messages"
        );

        let scribe = Scribe { template, spellings };
        let frame = scribe.frame().unwrap_or_default();
        let write = |said: &str, calls| written_calls(&scribe, &frame, said, calls);
        let own = [false, true].into_iter().find_map(|has_name_in_id| {
            Some((
                Analyst { scribe: &scribe, write: &write, has_name_in_id }.format()?,
                has_name_in_id,
            ))
        });
        let tools = ToolSupport::of(template, own.is_some(), own.as_ref().is_some_and(|own| own.1));

        let in_style = |_: &str, calls: Vec<_>| Some(tools.style()?.write(&calls));
        let analyst = Analyst { scribe: &scribe, write: &in_style, has_name_in_id: false };
        let calls =
            analyst.format().or(own.map(|(own, _)| own)).expect("each style is a known format");
        let mut format = reply_format(&analyst, &frame, calls);
        habits::add(&mut format, &analyst);

        let accepts = |effort: &str| {
            template.render(&question.input().with("reasoning_effort", effort)).is_ok()
        };
        Ok(Self {
            format: Arc::new(format),
            order: Order::of(template),
            efforts: (!accepts("unheard of"))
                .then(|| EFFORTS.into_iter().filter(|effort| accepts(effort)).collect()),
            frame,
            tools,
        })
    }
}

/// What a model writes for some text and calls. Without a token for the end, its reply ends where
/// it ends as an answer does.
fn written_calls(
    scribe: &Scribe,
    frame: &Frame,
    said: &str,
    calls: Vec<ToolCall>,
) -> Option<String> {
    let last_name = calls.last()?.name.clone();
    let sample = Sample::of(&[Turn::User, Turn::Call]).changed(|all| {
        all[1].content = said.into();
        all[1].tool_calls = calls;
    });
    let turn = scribe.write(&sample)?;
    let body = frame.body(&turn);
    let (start, rest) = body.split_at(body.rfind(&last_name)?);
    let rest = scribe.before_end(rest).unwrap_or_else(|| {
        let own = scribe.atoms(rest);
        let answers = scribe.atoms(&frame.answer_tails[0]);
        let shared = own.iter().rev().zip(answers.iter().rev()).take_while(|(a, b)| a == b);
        &rest[..rest.len() - shared.map(|(atom, _)| atom.len()).sum::<usize>()]
    });
    Some([start, rest].concat())
}

fn reply_format(
    analyst: &Analyst,
    frame: &Frame,
    (mut calls, after_text): (CallFormat, Option<String>),
) -> ReplyFormat {
    let scribe = analyst.scribe;
    let patterns = |texts: &[&str]| -> Vec<Pattern> {
        let texts = texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty());
        texts.map(|text| scribe.pattern(text)).collect()
    };
    let (start, end) = frame.thinking.as_ref().map(|tags| tags.trimmed()).unwrap_or_default();
    let is_framed = !frame.answer_lead.is_empty();
    let mut answer = Section::default();
    let mut after_text =
        after_text.map(|head| Opening { follows_text: true, ..analyst.opening(head.trim_start()) });
    if is_framed {
        let [last, earlier] = &frame.answer_tails;
        let earlier = scribe.first_tag(earlier).filter(|tag| scribe.before_end(tag).is_none());
        answer.openings.push(scribe.pattern(frame.answer_lead.trim_start()).with_exact_end());
        answer.closings =
            patterns(&[scribe.before_end(last).unwrap_or_default(), earlier.unwrap_or_default()]);
        calls.openings[0].follows_text = false;
        // Where calls have a message of their own, the answer's closes first.
        if let Some(apart) = after_text
            .take_if(|after| !frame.gap.is_empty() && after.pattern.lead().contains(&frame.gap))
        {
            answer
                .closings
                .extend(patterns(&[scribe.first_tag(&apart.pattern.lead()).unwrap_or_default()]));
        }
    }
    match after_text {
        Some(same) if same.pattern == calls.openings[0].pattern => {
            calls.openings[0].follows_text |= is_framed
        }
        other => calls.openings.extend(other),
    }
    ReplyFormat {
        thought: Section { openings: patterns(&[start]), closings: patterns(&[end]) },
        answer,
        gaps: patterns(&[&frame.gap]),
        is_framed,
        calls,
    }
}
