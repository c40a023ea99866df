//! The oracle: after all that the engine does to KV, a model must predict what it does in a context
//! to which nothing has been done.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};

use super::distance::{distance, nonsense, share_of_wrong};
use crate::shared::llama::{Allocation, Batch, Context, Model, Shape, Untouched};
use crate::shared::protocol::{Compute, KvTier, PromptCell, Token};

/// For a `Finding`'s difference. Rounding stays well below it, even with quantised KV.
pub const TOLERANCE: f64 = 0.25;
const SMALL: Shape = Shape { cells: 512, sequences: 2 };
const LARGE: Shape = Shape { cells: 1280, sequences: 3 };

pub struct Report {
    pub tier: KvTier,
    pub findings: Vec<Finding>,
}

pub struct Finding {
    pub after: &'static str,
    /// Of the next logits, as a share of the difference that another context would make.
    pub difference: f64,
}

/// A sequence under test, with the parts in which it has read its tokens.
#[derive(Clone, Default)]
struct Subject {
    slot: usize,
    parts: Vec<Vec<Token>>,
}

struct Trial {
    context: Context,
    seed: u64,
    predictions: Vec<Prediction>,
}

struct Prediction {
    after: &'static str,
    /// Those that led to it.
    parts: Vec<Vec<Token>>,
    logits: Vec<f32>,
}

pub fn consult(model: &Arc<Model>, compute: &Compute) -> Result<Report> {
    ensure!(model.generates(), "it keeps no KV, since it does not generate");
    let compute = &Compute { takes_drafts: true, ..compute.clone() };
    let mut context = Context::elastic(model, compute, SMALL, LARGE.sequences)?;
    context.check_round_trip().context("two tokens cannot be saved and restored")?;
    let mut trial = Trial { context, seed: 0, predictions: Vec::new() };
    trial.run()?;
    let Trial { context, predictions, .. } = trial;
    let tier = context.kv_tier();
    drop(context);

    let mut untouched = Untouched::new(model, compute, LARGE)?;
    let mut read: Vec<Vec<Token>> = Vec::new();
    let mut expected = Vec::new();
    let mut distances = Vec::new();
    for Prediction { after, parts, logits } in predictions {
        if !parts.starts_with(&read) {
            untouched.clear();
            read.clear();
        }
        for part in &parts[read.len()..] {
            expected = untouched.read(part)?;
        }
        distances.push((after, distance(&logits, &expected)));
        read = parts;
    }
    untouched.clear();
    untouched.read(&nonsense(u64::MAX, 100, model.vocab().size()))?;
    let of_wrong_kv = distance(&untouched.read(&read[read.len() - 1])?, &expected);
    let finding =
        |(after, distance)| Finding { after, difference: share_of_wrong(distance, of_wrong_kv) };
    Ok(Report { tier, findings: distances.into_iter().map(finding).collect() })
}

impl Trial {
    fn run(&mut self) -> Result<()> {
        let takes_drafts = self.context.try_drafts()?;
        let mut subject = Subject::default();
        let mut other = Subject { slot: 1, ..Subject::default() };
        for _ in 0..2 {
            self.read(&mut other, 70)?;
            self.read(&mut subject, 60)?;
        }
        self.predict("steps beside another sequence", &mut subject)?;

        self.resize(LARGE)?;
        self.read(&mut other, 500)?;
        self.predict("a growth", &mut subject)?;

        let saved = self.context.save_sequence(subject.slot, subject.length());
        self.context.clear(subject.slot);
        self.read(&mut other, 130)?;
        subject.slot = 2;
        self.context.load_sequence(subject.slot, &saved)?;
        self.predict("a save and a restore", &mut subject)?;

        if self.context.poll_packing(&[subject.slot], 1) {
            self.context.pack(&[subject.slot], 1, u64::MAX >> 16);
            self.predict("a packing", &mut subject)?;
        }

        let saved = self.context.save_sequence(subject.slot, subject.length());
        self.read(&mut subject.clone(), 20)?;
        self.context.truncate_rows(subject.slot, saved.length);
        self.context.resume(subject.slot, &saved)?;
        self.predict("a rollback to a checkpoint", &mut subject)?;

        if takes_drafts {
            self.keep_part_of_a_draft(&mut subject)?;
            self.predict("a rollback of a draft", &mut subject)?;
        }

        let saved = self.context.save_sequence(subject.slot, subject.length());
        let mut fork = Subject { slot: 0, ..subject.clone() };
        self.context.share_rows(subject.slot, fork.slot, saved.length);
        self.context.resume(fork.slot, &saved)?;
        self.read(&mut fork, 9)?;
        self.predict("a fork, in the original", &mut subject)?;
        self.predict("a fork, in the copy", &mut fork)?;

        self.context.clear(other.slot);
        self.context.clear(subject.slot);
        self.resize(SMALL)?;
        self.predict("a shrinking", &mut fork)
    }

    fn tokens(&mut self, count: usize) -> Vec<Token> {
        self.seed += 1;
        nonsense(self.seed, count, self.context.vocab_size())
    }

    fn read(&mut self, subject: &mut Subject, count: usize) -> Result<Vec<f32>> {
        let tokens = self.tokens(count);
        let logits =
            self.context.read(subject.slot, subject.length(), PromptCell::of_text(&tokens))?;
        subject.parts.push(tokens);
        Ok(logits)
    }

    fn predict(&mut self, after: &'static str, subject: &mut Subject) -> Result<()> {
        let logits = self.read(subject, 1).with_context(|| format!("no step follows {after}"))?;
        self.predictions.push(Prediction { after, parts: subject.parts.clone(), logits });
        Ok(())
    }

    fn resize(&mut self, shape: Shape) -> Result<()> {
        // The base tier keeps all its slots.
        let is_fast = self.context.kv_tier() == KvTier::Fast;
        let shape = if is_fast { shape } else { Shape { sequences: LARGE.sequences, ..shape } };
        self.context.resize(Allocation { shape, is_in_ram: false }, u64::MAX)?;
        self.context.reserve_compute()
    }

    fn keep_part_of_a_draft(&mut self, subject: &mut Subject) -> Result<()> {
        let count = 1 + self.context.longest_draft(&[subject.slot]).min(5);
        let mut tokens = self.tokens(count);
        let mut batch = Batch::default();
        batch.add(subject.slot, subject.length(), PromptCell::of_text(&tokens), count);
        batch.has_drafts = true;
        self.context.decode(batch)?;
        tokens.truncate(count.div_ceil(2));
        let kept = tokens.len();
        subject.parts.push(tokens);
        ensure!(
            self.context.keep_drafted(subject.slot, subject.length(), kept),
            "a draft cannot be taken back"
        );
        Ok(())
    }
}

impl Subject {
    fn length(&self) -> usize {
        self.parts.iter().map(Vec::len).sum()
    }
}
