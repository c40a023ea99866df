//! A chat to tokens, through the model's own template.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Context as _;

use super::encoded::Encoded;
use super::format::Format;
use super::images::{Pictures, SoundImages};
use super::input::{Ending, Input};
use super::landmarks::Landmarks;
use super::length::LengthLimit;
use super::markup::new_marker;
use super::probe::Probe;
use super::recall::Recall;
use super::renderer::Renderer;
use super::repair::{self, History, Repair, WrittenIds};
use super::schema::Fitter;
use super::syntax::Lexicon;
use super::wanted::{Family, Forms, Wanted, refused};
use crate::cache::Notes;
use crate::llama::{Model, Template};
use crate::protocol::{
    Chat, Constraint, Error, Message, Role, Rules, Thinking, Token, ToolCall, ToolChoice,
    common_prefix, unix_time,
};

pub struct Conversations {
    pub lexicon: Arc<Lexicon>,
    pub template: Template,
    pub probe: Probe,
    /// Gives the grammar and the parser for calls, where the model's template cannot.
    pub(super) stand_in: Option<Template>,
    fitter: Fitter,
    forms: Forms,
    renderer: Renderer,
    images: SoundImages,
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
        let stand_in = probe.tools.style().map(|style| style.stand_in(&probe.reply));
        Ok(Self {
            lexicon: Arc::new(Lexicon::new(model, &template.abilities.source)),
            stand_in: stand_in.transpose()?.flatten(),
            fitter: Fitter::default(),
            forms: Forms::default(),
            renderer: Renderer::default(),
            images: SoundImages::default(),
            template,
            probe,
            notes,
            needs_checkpoints,
        })
    }

    pub fn encode(
        &self,
        chat: &Chat,
        constraint: Option<&Constraint>,
        limit: LengthLimit,
    ) -> Result<Encoded, Error> {
        let (vocab, markup) = (self.lexicon.model.vocab(), &self.lexicon.markup);
        // A template may leave out part of what the assistant said, so that is judged after it.
        let given = chat.messages.iter().filter(|message| message.role != Role::Assistant);
        limit.check(&given.map(|message| &message.content[..]).collect::<Vec<_>>(), &vocab)?;
        let pictures = self.images.read(&chat.images, &self.lexicon, limit)?;
        let chat = &settled(chat, constraint)?;
        let recall = Recall::new(&self.notes, chat, self.template.abilities.is_dated);
        let time = recall.time().unwrap_or_else(unix_time);
        let fit = |tool| self.fitter.fit(tool, &self.template, &self.probe.tools);
        let (shown, held): (Vec<_>, Vec<_>) = chat
            .tools
            .iter()
            .map(fit)
            .map(|tool| (markup.hide_in_json(&tool.shown), tool.held))
            .unzip();
        let mut variables = repair::thinking_variables(chat, &self.probe);
        variables.values_mut().for_each(|value| *value = markup.hide_in_json(value));
        let ending = match (chat.continues, chat.omits_opening) {
            (true, _) => Ending::Continued,
            (false, true) => Ending::Nothing,
            (false, false) => Ending::Opening,
        };
        let parallel_calls = chat.parallel_calls;
        let settings =
            Input { tools: &shown, variables, time, ending, parallel_calls, ..Input::default() };

        let seam = new_marker();
        let history = self.repair(
            self.after_earlier(chat, &seam, &settings),
            &recall.written_ids(),
            &settings,
        );
        let family = Family {
            lexicon: &self.lexicon,
            template: &self.template,
            probe: &self.probe,
            stand_in: self.stand_in.as_ref(),
            forms: &self.forms,
        };
        let wanted = Wanted::new(family, chat, constraint, held)?;
        let (text, opening, format) = self.render(history, &settings, &wanted)?;
        limit.check(&[&text], &vocab)?;
        let text = self.without_space_before(&pictures, text);
        let encode = |text| pictures.encode(text, limit, |text| self.lexicon.encode(text));
        let tokens = match text.split_once(&seam) {
            Some((_, new)) => [&chat.earlier[..], &encode(new)?].concat(),
            None => recall.reuse_sampled(self.with_start(encode(&text)?), &vocab),
        };

        let history_end = tokens.len().saturating_sub(self.lexicon.encode(&opening).len().max(1));
        let mut landmarks = Landmarks::find(
            &after_images(&chat.messages, &pictures),
            &tokens,
            history_end,
            &self.lexicon,
        );
        if self.needs_checkpoints {
            landmarks.system_end = self.system_end(chat, &tokens, settings);
        }
        let turn = Some(recall.into_turn(history_end, time));
        let projector = self.lexicon.model.projector();
        let media = projector
            .map_or(Ok(Vec::new()), |projector| projector.media_in(&tokens))
            .map_err(refused)?;
        let runs_alone =
            !media.is_empty() && projector.is_some_and(|projector| projector.uses_mrope);
        Ok(Encoded {
            turn,
            tokens,
            landmarks,
            format,
            media,
            runs_alone,
            _pictures: pictures,
            files_left_out: 0,
        })
    }

    /// A template sees an image as text, but SmolVLM's leaves out a space before one that opens a message.
    fn without_space_before(&self, pictures: &Pictures, text: String) -> String {
        let minds = self.template.abilities.source.contains("['content'][0]['type'] == 'image'");
        let markers = pictures.markers().filter(|_| minds);
        markers
            .fold(text, |text, marker| text.replace(&format!(": {marker}"), &format!(":{marker}")))
    }

    /// The chat's messages. Turns that it has only as tokens are stood in for by a reply that is
    /// `seam`, so that what the template writes after that continues them.
    fn after_earlier(&self, chat: &Chat, seam: &str, settings: &Input) -> Vec<Message> {
        if chat.earlier.is_empty() {
            return chat.messages.clone();
        }
        let shared = self.system_end(chat, &chat.earlier, settings.clone()).unwrap_or(0);
        let earlier = self.lexicon.model.vocab().decode(&chat.earlier[..shared]);
        let is_new = |message: &&Message| {
            message.role != Role::System || !earlier.contains(message.content.trim())
        };
        let stand_ins = [Message::new(Role::User, "?"), Message::new(Role::Assistant, seam)];
        stand_ins.into_iter().chain(chat.messages.iter().filter(is_new).cloned()).collect()
    }

    fn repair(
        &self,
        messages: Vec<Message>,
        written_ids: &WrittenIds,
        settings: &Input,
    ) -> History {
        let (probe, markup, tools) = (&self.probe, &self.lexicon.markup, settings.tools);
        Repair { probe, markup, tools, written_ids, ending: settings.ending }.of(messages)
    }

    /// The prompt, its end that opens the reply, and that reply's format. The last two are derived from
    /// the history's end.
    fn render(
        &self,
        history: History,
        settings: &Input,
        wanted: &Wanted,
    ) -> Result<(String, String, Format), Error> {
        let whole = Input { messages: &history.messages, ..settings.clone() };
        let input = match whole.messages.split_last().filter(|_| whole.ending == Ending::Continued)
        {
            Some((_, messages)) => Input { messages, ending: Ending::Nothing, ..whole.clone() },
            None => whole.clone(),
        };
        let mut text =
            self.renderer.render(&input, |input| self.template.render(input)).map_err(refused)?;
        let (mut opening, format) = wanted
            .format(Input { messages: &last_round(&whole), ..whole.clone() })
            .ok()
            .filter(|(opening, _)| whole.ending != Ending::Opening || text.ends_with(opening))
            .map_or_else(|| wanted.format(whole.clone()), Ok)?;
        match whole.ending {
            Ending::Opening => {}
            Ending::Continued => text += &opening,
            Ending::Nothing => opening.clear(),
        }
        Ok((history.splices.add_to(&text), opening, format))
    }

    fn with_start(&self, mut tokens: Vec<Token>) -> Vec<Token> {
        let start = self.lexicon.model.vocab().required_start();
        if let Some(start) = start.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        tokens
    }

    /// Renders the same system prompt with another first message, and sees where the two part.
    fn system_end(&self, chat: &Chat, tokens: &[Token], settings: Input) -> Option<usize> {
        let system = chat.messages.iter().take_while(|message| message.role == Role::System);
        let other = system.cloned().chain([Message::new(Role::User, "\u{1}")]).collect();
        let settings = Input { ending: Ending::Opening, ..settings };
        let other = self.repair(other, &WrittenIds::new(), &settings).messages;
        let other = self.template.render(&Input { messages: &other, ..settings }).ok()?;
        Some(common_prefix(tokens, &self.with_start(self.lexicon.encode(&other))))
    }
}

/// Each with the last of its texts that no image interrupts, by which it can be found in the prompt.
fn after_images<'a>(messages: &'a [Message], pictures: &Pictures) -> Cow<'a, [Message]> {
    let mut messages = Cow::from(messages);
    for marker in pictures.markers() {
        for message in messages.to_mut() {
            if let Some((_, after)) = message.content.rsplit_once(marker) {
                message.content = after.into();
            }
        }
    }
    messages
}

/// The chat with its fields brought into agreement.
fn settled(chat: &Chat, constraint: Option<&Constraint>) -> Result<Chat, Error> {
    let mut chat = chat.clone();
    // GBNF describes the whole reply, with any calls or thinking that its writer wants.
    if let Some(Constraint { rules: Rules::Gbnf(_), .. }) = constraint {
        chat.thinking = Some(Thinking::Off);
        if chat.tool_choice == ToolChoice::Auto {
            chat.tool_choice = ToolChoice::None;
        }
    }
    if let Some(last) = chat.messages.last().filter(|_| chat.continues) {
        if last.role != Role::Assistant || !last.tool_calls.is_empty() {
            let problem = "the last message must be the assistant's, and have no tool calls";
            return Err(Error::invalid("continue_final_message", problem));
        }
        if last.content.is_empty() && last.reasoning.as_ref().is_none_or(String::is_empty) {
            chat.messages.pop();
            chat.continues = false;
        }
    }
    Ok(chat)
}

/// The system prompt, the last question and the last reply with its results. No template looks at
/// more to open the next reply. Few look at what those say, so they say nothing, and most turns are
/// alike; but only an opening can be checked against the prompt, so a reply that is continued has them whole.
fn last_round(input: &Input) -> Vec<Message> {
    let last = |role| input.messages.iter().rposition(|message| message.role == role);
    let (asked, replied) = (last(Role::User), last(Role::Assistant));
    let keep = |(at, message): (usize, &Message)| {
        let is_system = at == 0 && message.role == Role::System;
        let is_whole = is_system || input.ending == Ending::Continued;
        (is_system || Some(at) == asked || Some(at) >= asked.max(replied))
            .then(|| if is_whole { message.clone() } else { blanked(message) })
    };
    input.messages.iter().enumerate().filter_map(keep).collect()
}

fn blanked(message: &Message) -> Message {
    // It passes for the strictest template's id, too.
    let blank = |text: &String| if text.is_empty() { "" } else { "something" }.to_owned();
    let call = |call: &ToolCall| ToolCall {
        id: blank(&call.id),
        name: blank(&call.name),
        arguments: "{}".into(),
    };
    Message {
        role: message.role,
        content: blank(&message.content),
        reasoning: message.reasoning.as_ref().map(blank),
        name: message.name.as_ref().map(blank),
        tool_calls: message.tool_calls.iter().map(call).collect(),
        tool_call_id: message.tool_call_id.as_ref().map(blank),
    }
}
