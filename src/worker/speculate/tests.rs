//! The whole controller over a long reply, with costs and acceptance that the test decides.

use anyhow::bail;

use super::assistant::Predictor;
use super::*;
use crate::shared::llama::{Layout, Shape};
use crate::shared::protocol::PromptCell;
use crate::worker::kv::fake::{FakeContext, FakeModel};

const PROMPT: usize = 100;

/// The reply never repeats itself, unless the prompt holds it already.
fn token_at(position: usize) -> Token {
    position as Token
}

/// It drafts the right tokens from `right_from` on, and wrong ones before.
#[derive(Clone, Copy, Default)]
struct Oracle {
    right_from: usize,
    pass_ms: f64,
    backlog: usize,
    fails: bool,
}

impl Predictor<FakeContext> for Oracle {
    fn is_ready(&self, _: &DraftRequest, _: &FakeContext) -> bool {
        self.backlog == 0
    }

    fn predict(
        &mut self,
        requests: &[&DraftRequest],
        length: usize,
        _: &mut FakeContext,
    ) -> Result<Vec<Vec<Token>>> {
        if self.fails {
            bail!("it broke");
        }
        let guess = |position| if position >= self.right_from { token_at(position) } else { -5 };
        Ok(requests
            .iter()
            .map(|request| (request.cells.len()..).take(length).map(guess).collect())
            .collect())
    }

    fn measure(&mut self) -> Result<(f64, f64)> {
        Ok((self.pass_ms, 5.0))
    }

    fn backlog(&self, _: &DraftRequest, _: &FakeContext) -> usize {
        self.backlog
    }

    fn catch_up(&mut self, _: &DraftRequest, _: &FakeContext) -> Result<usize> {
        self.backlog = 0;
        Ok(0)
    }
}

/// Generates `length` tokens, in steps that cost 10 ms and 0.5 for each token. Returns how many were
/// drafted, and how many of those were accepted.
fn generate(oracle: Oracle, is_in_prompt: bool, length: usize) -> (usize, usize) {
    let model =
        FakeModel { layout: Layout::Plain, batch_limit: 64, window: 0, faults: Default::default() };
    let shape = Shape { cells: 256, sequences: 1 };
    let mut target = FakeContext::new(model, shape);
    let assistant = Box::new(Assistant::new(oracle).unwrap());
    let mut speculator = Speculator::new(vec![Box::new(Copier::new(true)), assistant], None);
    let mut tokens: Vec<_> =
        (0..PROMPT).map(|at| if is_in_prompt { token_at(at + PROMPT) } else { -9 }).collect();
    tokens.push(token_at(PROMPT));
    let mut drafted = 0;
    let mut accepted = 0;
    while let remaining @ 1.. = PROMPT + length - tokens.len() {
        let request = DraftRequest {
            slot: 0,
            cells: PromptCell::of_text(&tokens),
            reply: tokens.len() - PROMPT,
            opening: &[],
            max_length: 8.min(remaining - 1),
            remaining,
            expected: Vec::new(),
            guesser: Default::default(),
            partition: Default::default(),
            may_use_recent: false,
        };
        let bounds = Bounds { room: 64, depth: 0, even_up_to: None };
        let draft = speculator.propose(&[request], bounds, &mut target).pop();
        let draft = draft.map(|draft| draft.tokens).unwrap_or_default();
        let is_right = |&(&token, at): &(&Token, usize)| token == token_at(at);
        let right = draft.iter().zip(tokens.len()..).take_while(is_right).count();
        speculator.count_step(
            &mut target,
            0,
            1 + draft.len(),
            super::StepTime::whole(10.5 + 0.5 * draft.len() as f64),
        );
        speculator.count_draft(Default::default(), draft.len(), right);
        tokens.extend((tokens.len()..).take(right + 1).map(token_at));
        drafted += draft.len();
        accepted += right;
    }
    (drafted, accepted)
}

#[test]
fn a_drafter_that_is_right_and_cheap_drafts_most_of_the_reply() {
    let (drafted, accepted) = generate(Oracle::default(), false, 1000);
    assert!(accepted == drafted && accepted > 800, "{accepted} of {drafted}");
}

#[test]
fn one_that_is_wrong_is_only_probed_and_is_used_again_once_it_is_right() {
    let wrong_for = |count| Oracle { right_from: PROMPT + count, ..Oracle::default() };
    let (drafted, _) = generate(wrong_for(5000), false, 5000);
    assert!((1..100).contains(&drafted), "{drafted}");
    let (_, accepted) = generate(wrong_for(5000), false, 10_000);
    assert!(accepted > 3000, "{accepted}");
}

#[test]
fn one_as_slow_as_the_target_drafts_nothing() {
    assert_eq!(generate(Oracle { pass_ms: 11.0, ..Oracle::default() }, false, 1000), (0, 0));
}

#[test]
fn a_backlog_is_read_only_if_the_rest_of_the_reply_repays_it() {
    let behind = Oracle { backlog: 100, ..Oracle::default() };
    assert_eq!(generate(behind, false, 30), (0, 0));
    assert!(generate(behind, false, 1000).1 > 800);
}

#[test]
fn lookup_goes_on_when_the_other_drafter_fails_or_is_wrong() {
    let never = Oracle { right_from: usize::MAX, ..Oracle::default() };
    for oracle in [never, Oracle { fails: true, ..never }] {
        let (_, accepted) = generate(oracle, true, PROMPT);
        assert!(accepted > 70, "{accepted}");
    }
}

#[test]
fn lookup_continues_only_a_draft_that_it_agrees_with() {
    let foreseen = [(); 3].map(|()| Foreseen { tokens: (1..=9).collect(), chances: vec![0.9; 9] });
    let bounds = Bounds { room: 64, depth: 0, even_up_to: None };
    let mut drafts = [vec![1, 2], vec![1, 7], vec![]];
    go_on(&mut drafts, &foreseen, &Round { requests: &[], bounds, policy: Policy::Fixed(6) });
    assert_eq!(drafts, [vec![1, 2, 3, 4, 5, 6], vec![1, 7], vec![]]);
}
