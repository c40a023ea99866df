//! Turns a prompt of any kind into validated tokens.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use tracing::warn;

use super::conversation::ChatEncoder;
use super::encoded::Encoded;
use super::guidance::Guidance;
use super::length::LengthLimit;
use super::lexicon::Lexicon;
use super::pair::{Pair, warn_of_cut};
use super::recent::Recent;
use crate::shared::cache::{Notes, PromptCache};
use crate::shared::llama::Model;
use crate::shared::protocol::{
    Cancellation, Constraint, Error, Infill, Partition, PerPartition, PromptCell, PromptInput,
    PromptPart, Token,
};

pub const WAY_OUT: &str =
    "give a template with --chat-template FILE, or try --chat-template chatml";

pub struct Tokenizer {
    model: Arc<Model>,
    pub lexicon: Arc<Lexicon>,
    /// Or why the model cannot chat.
    pub chats: Result<ChatEncoder, String>,
    pub cache: Option<Arc<PromptCache>>,
    recents: Arc<Mutex<PerPartition<Arc<Recent>>>>,
}

impl Tokenizer {
    /// Only a model that `needs_checkpoints` has use for all the landmarks.
    pub fn new(
        model: Arc<Model>,
        template: Option<&str>,
        needs_checkpoints: bool,
        cache: Option<Arc<PromptCache>>,
    ) -> anyhow::Result<Self> {
        let chats = match ChatEncoder::new(Arc::clone(&model), template, needs_checkpoints) {
            Ok(chats) => Ok(chats),
            Err(error) if template.is_some() => return Err(error),
            Err(_) if model.vocab().is_dna() => {
                Err("a DNA model does not chat; send it bases at /v1/completions".into())
            }
            // It can still complete, score and embed text.
            Err(error) => Err(format!("{error:#}; {WAY_OUT}")),
        };
        let lexicon = match &chats {
            Ok(chats) => Arc::clone(&chats.lexicon),
            Err(_) => Arc::new(Lexicon::new(Arc::clone(&model), "")),
        };
        let recents = Arc::new(Mutex::default());
        if let Some(cache) = &cache {
            let recents = Arc::downgrade(&recents);
            cache.on_removal(move || {
                let recents = recents.upgrade();
                let held = recents.as_ref().and_then(|recents| recents.lock().ok());
                held.into_iter().for_each(|mut held| *held = PerPartition::default());
            });
        }
        Ok(Self { lexicon, chats, model, cache, recents })
    }

    /// Forgets what other processes have removed from the store, and returns how many removals there
    /// have been. It may wait for the disk.
    pub fn follow_removals(&self) -> u64 {
        self.cache.as_ref().map_or(0, |cache| cache.look_for_removals())
    }

    fn recent(&self, partition: Partition) -> Arc<Recent> {
        let notes = || Notes::new(self.cache.clone(), partition);
        let mut recents = self.recents.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(recents.entry(partition, || Arc::new(Recent::new(&self.model.vocab(), notes()))))
    }

    /// The caller refuses a prompt that is too long, unless it is so by far.
    pub fn encode(
        &self,
        prompt: &PromptInput,
        constraint: Option<&Constraint>,
        limit: LengthLimit,
        partition: Partition,
        cancellation: &Cancellation,
    ) -> Result<Encoded, Error> {
        let recent = self.recent(partition);
        let (tokens, files_left_out) = match prompt {
            PromptInput::Chat(chat) => {
                self.check_tokens("context", chat.earlier.iter().copied())?;
                let chats = self.chats.as_ref();
                let chats = chats.map_err(|why| Error::invalid("messages", why))?;
                let mut encoded = chats.encode(chat, constraint, limit, &recent, cancellation)?;
                // An encoder's text is whole, and so has the token that closes one.
                if self.model.has_encoder() {
                    encoded.cells.extend(PromptCell::of_text(&self.model.vocab().encode("", true)));
                    encoded.turn = None;
                }
                return Ok(encoded);
            }
            PromptInput::Text { text, add_special } => {
                limit.check(&[text], &self.model.vocab())?;
                let encode = |text: &str| self.model.vocab().encode(text, *add_special);
                (recent.texts[usize::from(*add_special)].tokens(text, encode).to_vec(), 0)
            }
            PromptInput::Infill(infill) => {
                limit.check(&[&infill.prefix, &infill.suffix], &self.model.vocab())?;
                self.encode_infill(infill, limit.for_files)?
            }
            PromptInput::Parts { parts, add_special } => {
                (self.encode_parts(parts, *add_special, limit)?, 0)
            }
            PromptInput::Tokens(tokens) => {
                self.check_tokens("prompt", tokens.iter().copied())?;
                (tokens.clone(), 0)
            }
        };
        let guidance = Arc::new(Guidance::plain(&self.lexicon, constraint)?);
        Ok(Encoded {
            cells: PromptCell::of_text(&tokens).into(),
            guidance,
            files_left_out,
            ..Encoded::default()
        })
    }

    pub fn encode_pair(
        &self,
        query: &str,
        document: &str,
        limit: LengthLimit,
    ) -> Result<Pair, Error> {
        let vocab = self.model.vocab();
        let lexicon = &self.lexicon;
        limit.check(&[query, document], &vocab)?;
        let (tokens, document_start, close) =
            match self.model.metadata::<String>("tokenizer.chat_template.rerank") {
                Some(template) => {
                    let (before, after) =
                        template.split_once("{document}").unwrap_or((&template, ""));
                    let fill = |part: &str| part.replace("{query}", &lexicon.markup.hide_in(query));
                    let text = fill(before) + &lexicon.markup.hide_in(document) + &fill(after);
                    let mut tokens = lexicon.encode(&text);
                    let close = lexicon.encode(&fill(after)).len();
                    let close = tokens.split_off(tokens.len().saturating_sub(close));
                    (tokens, lexicon.encode(&fill(before)).len(), close)
                }
                None => {
                    let [open, between, close] = vocab.pair_marks(&self.model.tokenizer_kind());
                    let first = [open, vocab.encode_plain(query), between].concat();
                    ([&first[..], &vocab.encode_plain(document)].concat(), first.len(), close)
                }
            };
        Ok(Pair { tokens, document_start, close })
    }

    /// Cuts a text to `length`, but keeps the token that closes it, by which some models pool it. An
    /// empty text gets such a token.
    pub fn fit(&self, tokens: &mut Vec<Token>, length: usize, name: &str) {
        let vocab = self.model.vocab();
        if tokens.is_empty() {
            tokens.extend(vocab.end_tokens().first());
        }
        if tokens.len() > length {
            warn_of_cut(name, tokens.len(), length);
            let closing = tokens.pop_if(|last| vocab.is_control(*last));
            tokens.truncate(length - usize::from(closing.is_some()));
            tokens.extend(closing);
        }
    }

    pub fn spell(&self, tokens: &[Token]) -> Result<Vec<Vec<u8>>, Error> {
        self.check_tokens("tokens", tokens.iter().copied())?;
        Ok(tokens.iter().map(|&token| self.model.vocab().spelling(token)).collect())
    }

    /// As in llama-server, only a text at the very start gets the tokens that open one.
    fn encode_parts(
        &self,
        parts: &[PromptPart],
        add_special: bool,
        limit: LengthLimit,
    ) -> Result<Vec<Token>, Error> {
        let vocab = self.model.vocab();
        let texts = parts.iter().filter_map(|part| match part {
            PromptPart::Text(text) => Some(text.as_str()),
            PromptPart::Token(_) => None,
        });
        limit.check(&Vec::from_iter(texts), &vocab)?;
        let mut tokens = Vec::new();
        for (at, part) in parts.iter().enumerate() {
            match part {
                PromptPart::Text(text) => tokens.extend(vocab.encode(text, add_special && at == 0)),
                PromptPart::Token(token) => tokens.push(*token),
            }
        }
        self.check_tokens("prompt", tokens.iter().copied()).map(|()| tokens)
    }

    pub fn tokens_holding(&self, texts: &[String]) -> HashSet<Token> {
        let vocab = self.model.vocab();
        let holds_one = |&token: &Token| {
            let spelling = String::from_utf8_lossy(&vocab.spelling(token)).into_owned();
            texts.iter().any(|text| !text.is_empty() && spelling.contains(text))
        };
        if texts.is_empty() {
            HashSet::new()
        } else {
            (0..vocab.size() as Token).filter(holds_one).collect()
        }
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

    /// Other files come first, since they change least and so stay cached. Editors send all that
    /// they have gathered, the oldest first; returns also how many of those did not fit.
    fn encode_infill(&self, infill: &Infill, room: usize) -> Result<(Vec<Token>, usize), Error> {
        let vocab = self.model.vocab();
        let markup = &self.lexicon.markup;
        let marks = vocab.infill_marks().ok_or_else(|| {
            Error::invalid("suffix", "this model has no fill-in-the-middle tokens")
        })?;
        let part = |mark: Option<Token>, text: &str| -> Vec<_> {
            mark.into_iter().chain(markup.encode_text(text, true, &vocab)).collect()
        };
        let start = Vec::from_iter(vocab.required_start());
        let project =
            marks.repository.map(|mark| part(Some(mark), "project\n")).unwrap_or_default();
        let current = part(marks.file, "current\n");
        let prefix = part(Some(marks.prefix), &infill.prefix);
        let suffix = part(Some(marks.suffix), &infill.suffix);
        let gap = [prefix, suffix, vec![marks.middle]].concat();

        let mut length = start.len() + project.len() + current.len() + gap.len();
        let files = infill
            .files
            .iter()
            .rev()
            .map(|(name, text)| part(marks.file, &format!("{name}\n{text}")));
        let fits = |file: &Vec<Token>| {
            length += file.len();
            length <= room
        };
        let mut files: Vec<_> = files.take_while(fits).collect();
        files.reverse();
        let left_out = infill.files.len() - files.len();
        if left_out > 0 {
            warn!(
                "the first {left_out} files of input_extra do not fit in the context, and are left out"
            );
        }
        let others =
            if files.is_empty() { Vec::new() } else { [project, files.concat(), current].concat() };
        Ok(([start, others, gap].concat(), left_out))
    }
}
