//! Turns a prompt of any kind into validated tokens.

use std::sync::Arc;

use super::conversation::Conversations;
use super::format::Format;
use super::landmarks::Landmarks;
use super::recall::Turn;
use crate::cache::Notes;
use crate::llama::Model;
use crate::protocol::{Constraint, Error, Infill, Prompt, Token};

pub struct Encoder {
    model: Arc<Model>,
    pub conversations: Conversations,
}

#[derive(Default)]
pub struct Encoded {
    pub tokens: Vec<Token>,
    pub landmarks: Landmarks,
    pub format: Format,
    /// For a chat, how to remember the reply for the next turn.
    pub turn: Option<Turn>,
}

impl Encoder {
    /// Only a model that `needs_checkpoints` has use for all the landmarks.
    pub fn new(
        model: Arc<Model>,
        template: Option<&str>,
        needs_checkpoints: bool,
        notes: Notes,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            conversations: Conversations::new(
                Arc::clone(&model),
                template,
                needs_checkpoints,
                notes,
            )?,
            model,
        })
    }

    pub fn encode(
        &self,
        prompt: &Prompt,
        constraint: Option<&Constraint>,
    ) -> Result<Encoded, Error> {
        let tokens = match prompt {
            Prompt::Chat(chat) => return self.conversations.encode(chat, constraint),
            Prompt::Text { text, add_special } => self.model.vocab().encode(text, *add_special),
            Prompt::Infill(infill) => self.encode_infill(infill)?,
            Prompt::Tokens(tokens) => {
                self.check_tokens("prompt", tokens.iter().copied())?;
                tokens.clone()
            }
        };
        Ok(Encoded {
            tokens,
            format: Format::plain(&self.conversations.lexicon, constraint)?,
            ..Encoded::default()
        })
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

    /// Other files come first, since they change least and so stay cached.
    fn encode_infill(&self, infill: &Infill) -> Result<Vec<Token>, Error> {
        let vocab = self.model.vocab();
        let marks = vocab.infill_marks().ok_or_else(|| {
            Error::invalid("suffix", "this model has no fill-in-the-middle tokens")
        })?;
        let mut tokens: Vec<_> = vocab.required_start().into_iter().collect();
        let markup = &self.conversations.lexicon.markup;
        let mut add = |mark: Option<Token>, text: &str| {
            tokens.extend(mark.into_iter().chain(markup.encode_text(text, true, &vocab)))
        };
        if !infill.files.is_empty() {
            marks.repository.inspect(|&mark| add(Some(mark), "project\n"));
            for (name, text) in &infill.files {
                add(marks.file, &format!("{name}\n{text}"));
            }
            add(marks.file, "current\n");
        }
        add(Some(marks.prefix), &infill.prefix);
        add(Some(marks.suffix), &infill.suffix);
        add(Some(marks.middle), "");
        Ok(tokens)
    }
}
