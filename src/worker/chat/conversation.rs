//! A chat to tokens, through the model's own template.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Context as _;
use serde_json::Value;

use super::encoded::Encoded;
use super::images::Pictures;
use super::landmarks::Landmarks;
use super::length::LengthLimit;
use super::lexicon::Lexicon;
use super::markup::new_marker;
use super::opening::Prompt;
use super::probe::{Probe, Spellings};
use super::recall::Recall;
use super::recent::Recent;
use super::repair::{self, History, Repair, WrittenIds};
use super::schema::shown;
use super::template::{Ending, Input, Template};
use super::token_cache::TokenCache;
use crate::shared::llama::Model;
use crate::shared::protocol::{
    Cancellation, Chat, Constraint, Error, Message, PromptCell, Role, Rules, Thinking, ToolChoice,
    common_prefix, unix_time,
};

/// Turns a chat into a prompt's tokens and the format of its reply.
pub struct ChatEncoder {
    pub lexicon: Arc<Lexicon>,
    pub template: Template,
    pub probe: Probe,
    needs_checkpoints: bool,
}

impl ChatEncoder {
    /// `given` is a template that replaces the model's.
    pub fn new(
        model: Arc<Model>,
        given: Option<&str>,
        needs_checkpoints: bool,
    ) -> anyhow::Result<Self> {
        let own = |key| if given.is_none() { model.metadata::<String>(key) } else { None };
        let for_tools = own("tokenizer.chat_template.tool_use");
        let source =
            given.map(String::from).or(own("tokenizer.chat_template")).or(for_tools.clone());
        let source = source
            .filter(|source| !source.is_empty())
            .context("the model has no Jinja chat template")?;
        let [bos, eos, _] = model.vocab().boundaries().map(Option::unwrap_or_default);
        let mut template = Template::new(&source, for_tools.as_deref(), [&bos, &eos])
            .context("the chat template is not valid Jinja")?;
        let lexicon = Arc::new(Lexicon::new(model, &template.source));
        let probe = Probe::of(&mut template, &Spellings::of(&lexicon))
            .context("the chat template is of no use")?;
        Ok(Self { lexicon, template, probe, needs_checkpoints })
    }

    pub fn encode(
        &self,
        chat: &Chat,
        constraint: Option<&Constraint>,
        limit: LengthLimit,
        recent: &Recent,
        cancellation: &Cancellation,
    ) -> Result<Encoded, Error> {
        let vocab = self.lexicon.model.vocab();
        let markup = &self.lexicon.markup;
        // A template may leave out part of what the assistant said, so that is judged after it.
        let given = chat.messages.iter().filter(|message| message.role != Role::Assistant);
        limit.check(&given.map(|message| &message.content[..]).collect::<Vec<_>>(), &vocab)?;
        let pictures = recent.images.read(&chat.images, &self.lexicon, limit)?;
        let chat = &settled(chat, constraint)?;
        let recall = Recall::new(&recent.notes, chat, self.template.is_dated, unix_time());
        let time = recall.time();
        let show = |tool| markup.hide_in_json(&recent.shown_tools.get(tool, || self.shown(tool)));
        let shown: Vec<_> = chat.tools.iter().map(show).collect();
        let mut variables = repair::thinking_variables(chat, &self.probe);
        variables.values_mut().for_each(|value| *value = markup.hide_in_json(value));
        let ending = match (chat.continues, chat.omits_opening) {
            (true, _) => Ending::Continued,
            (false, true) => Ending::Nothing,
            (false, false) => Ending::Opening,
        };
        let cancellation = cancellation.clone();
        let settings =
            Input { tools: &shown, variables, time, ending, cancellation, messages: &[] };

        let seam = new_marker();
        let history = self.repair(
            self.after_earlier(chat, recall.with_dates(&chat.messages), &seam, &settings),
            &recall.written_ids(),
            &settings,
        );
        let input = Input { messages: &history.messages, ..settings.clone() };
        let prompt = Prompt::render(&input, &self.template, &self.probe.frame).map_err(refused)?;
        let guidance = Arc::new(self.guidance(chat, constraint, prompt.start, recent)?);
        let opening = &prompt.text[prompt.history_end..];
        let text = history.splices.add_to(&prompt.text);
        limit.check(&[&text], &vocab)?;
        let text = self.without_space_before(&pictures, text);
        let encode = |text| {
            pictures.encode(text, limit, |text| self.lexicon.encode_with(text, &recent.runs))
        };
        let tokens = match text.split_once(&seam) {
            Some((_, new)) => [PromptCell::of_text(&chat.earlier), &encode(new)?].concat(),
            None => recall.reuse_sampled(self.with_start(encode(&text)?), &vocab),
        };

        let history_end = tokens.len().saturating_sub(self.lexicon.encode(opening).len().max(1));
        let mut landmarks = Landmarks::find(
            &after_images(&chat.messages, &pictures),
            &chat.tools,
            &tokens,
            history_end,
            &self.lexicon,
        );
        if self.needs_checkpoints {
            landmarks.system_end = self.system_end(chat, &tokens, settings, &recent.runs);
        }
        let turn = Some(recall.into_turn(history_end));
        let projector = self.lexicon.model.projector();
        let media = projector
            .map_or(Ok(Vec::new()), |projector| projector.media_in(&tokens))
            .map_err(refused)?;
        let runs_alone =
            !media.is_empty() && projector.is_some_and(|projector| projector.uses_mrope);
        Ok(Encoded {
            turn,
            cells: tokens,
            landmarks,
            guidance,
            media,
            runs_alone,
            _pictures: pictures,
            ..Encoded::default()
        })
    }

    pub(super) fn shown(&self, tool: &Value) -> Value {
        match self.probe.tools.lists_tools {
            true => shown(tool, &self.template),
            false => tool.clone(),
        }
    }

    /// A template sees an image as text, but SmolVLM's leaves out a space before one that opens a message.
    fn without_space_before(&self, pictures: &Pictures, text: String) -> String {
        let minds = self.template.source.contains("['content'][0]['type'] == 'image'");
        let markers = pictures.markers().filter(|_| minds);
        markers
            .fold(text, |text, marker| text.replace(&format!(": {marker}"), &format!(":{marker}")))
    }

    /// The chat's messages. Turns that it has only as tokens are stood in for by a reply that is
    /// `seam`, so that what the template writes after that continues them.
    fn after_earlier(
        &self,
        chat: &Chat,
        messages: Vec<Message>,
        seam: &str,
        settings: &Input,
    ) -> Vec<Message> {
        if chat.earlier.is_empty() {
            return messages;
        }
        let runs = TokenCache::new(&self.lexicon.model.vocab());
        let shared = self
            .system_end(chat, PromptCell::of_text(&chat.earlier), settings.clone(), &runs)
            .unwrap_or(0);
        let earlier = self.lexicon.model.vocab().decode(&chat.earlier[..shared]);
        let is_new = |message: &&Message| {
            message.role != Role::System || !earlier.contains(message.content.trim())
        };
        let stand_ins = [Message::new(Role::User, "?"), Message::new(Role::Assistant, seam)];
        stand_ins.into_iter().chain(messages.iter().filter(is_new).cloned()).collect()
    }

    fn repair(
        &self,
        messages: Vec<Message>,
        written_ids: &WrittenIds,
        settings: &Input,
    ) -> History {
        let probe = &self.probe;
        let markup = &self.lexicon.markup;
        let tools = settings.tools;
        Repair { probe, markup, tools, written_ids, ending: settings.ending }.of(messages)
    }

    fn with_start(&self, mut tokens: Vec<PromptCell>) -> Vec<PromptCell> {
        let start = self.lexicon.model.vocab().required_start().map(PromptCell::from);
        if let Some(start) = start.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        tokens
    }

    /// Renders the same system prompt with another first message, and sees where the two part.
    fn system_end(
        &self,
        chat: &Chat,
        tokens: &[PromptCell],
        settings: Input,
        runs: &TokenCache,
    ) -> Option<usize> {
        let system = chat.messages.iter().take_while(|message| message.role == Role::System);
        let other = system.cloned().chain([Message::new(Role::User, "\u{1}")]).collect();
        let settings = Input { ending: Ending::Opening, ..settings };
        let other = self.repair(other, &WrittenIds::new(), &settings).messages;
        let other = self.template.render(&Input { messages: &other, ..settings }).ok()?;
        let other = PromptCell::of_text(&self.lexicon.encode_with(&other, runs)).into();
        Some(common_prefix(tokens, &self.with_start(other)))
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
    if chat.continues
        && let Some(last) = chat.messages.last()
    {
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

fn refused(reason: anyhow::Error) -> Error {
    Error::invalid("messages", format!("the chat template refused them: {reason}"))
}
