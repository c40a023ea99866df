//! Top-k, top-p and min-p. Each is first turned into a threshold on the logits, so the vocabulary is
//! scanned but not sorted.

use super::log_sum_exp;
use crate::shared::protocol::Candidate;

#[derive(Clone, Copy, Default)]
pub struct Cuts {
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

impl Cuts {
    /// Whether they depend on the weight of the whole vocabulary.
    pub fn weigh_all(&self) -> bool {
        self.top_k == 0 && self.top_p < 1.0
    }

    /// The survivors among `candidates`, as if there were no other tokens. There is at least one.
    pub fn survivors_among(&self, mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        Candidate::sort(&mut candidates);
        if self.top_k > 0 {
            candidates.truncate(self.top_k);
        }
        self.cut_top_k(candidates)
    }

    /// The survivors of a whole row, if it is enough to know that `sure` are all above `floor`.
    pub fn survivors_above(&self, floor: f32, mut sure: Vec<Candidate>) -> Option<Vec<Candidate>> {
        if (1..=sure.len()).contains(&self.top_k) {
            return Some(self.survivors_among(sure));
        }
        Candidate::sort(&mut sure);
        let best = *sure.first()?;
        let min_p_floor = best.logit + self.min_p.ln();
        if self.top_k > 0 || self.top_p < 1.0 || min_p_floor <= floor {
            return None;
        }
        sure.retain(|candidate| candidate.logit >= min_p_floor || *candidate == best);
        sure[1..].sort_by_key(|candidate| candidate.token);
        Some(sure)
    }

    /// The tokens that survive the cuts, with the likeliest first.
    pub fn survivors(&self, logits: &[f32]) -> Vec<Candidate> {
        let mut kept = Candidate::top(logits, self.top_k.clamp(1, logits.len()));
        let Some(&best) = kept.first() else { return kept };
        let min_p_floor = best.logit + self.min_p.ln();
        if self.top_k > 0 {
            return self.cut_top_k(kept);
        }
        if self.top_p >= 1.0 {
            kept.extend(at_least(logits, min_p_floor).filter(|other| other.token != best.token));
            return kept;
        }
        let total = (log_sum_exp(logits) - best.logit).exp();
        // Tokens below this cannot reach the nucleus even if the whole vocabulary is there.
        let floor = best.logit + ((1.0 - self.top_p) * total / logits.len() as f32).ln().min(0.0);
        kept = at_least(logits, floor.max(min_p_floor).min(best.logit)).collect();
        Candidate::sort(&mut kept);
        self.cut(kept, total)
    }

    fn cut_top_k(&self, kept: Vec<Candidate>) -> Vec<Candidate> {
        let total = kept.iter().map(|candidate| (candidate.logit - kept[0].logit).exp()).sum();
        self.cut(kept, total)
    }

    /// Top-p and min-p, on candidates in order. `total` is the weight of all, if the first has one.
    fn cut(&self, mut kept: Vec<Candidate>, total: f32) -> Vec<Candidate> {
        let best = kept[0];
        let min_p_floor = best.logit + self.min_p.ln();
        let mut mass = 0.0;
        let survives = |candidate: &&Candidate| {
            let in_nucleus = self.top_p >= 1.0 || mass < self.top_p * total;
            mass += (candidate.logit - best.logit).exp();
            in_nucleus && candidate.logit >= min_p_floor
        };
        kept.truncate(kept.iter().take_while(survives).count().max(1));
        kept
    }
}

pub(super) fn at_least(logits: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let all = (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit });
    all.filter(move |candidate| candidate.logit >= floor)
}
