//! How a batch's tokens are shared among the running sequences.

use crate::shared::protocol::PromptCell;
use crate::worker::kv::SlotId;

/// A running sequence's part in a step.
pub struct Part {
    pub slot: SlotId,
    /// What it has to compute anyway, followed by any draft and any padding.
    pub cells: Vec<PromptCell>,
    pub drafted: usize,
    pub padding: usize,
    /// For how many of the last tokens logits are needed.
    pub outputs: usize,
    pub is_decoding: bool,
}

impl Part {
    pub fn draft(&self) -> &[PromptCell] {
        &self.cells[self.cells.len() - self.padding - self.drafted..][..self.drafted]
    }
}

/// What a running sequence has still to compute.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    pub pending: usize,
    /// How many of them it can take in one go, before it must stop for a checkpoint.
    pub stride: usize,
    pub decoding: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Sequences that run at once.
    pub parallel: usize,
    /// Prompt tokens in a step that also decodes; it sets the pause between streamed tokens.
    pub prefill_beside_decode: usize,
    /// Rows of logits in a step beyond one for each sequence, for drafts and for scoring a prompt.
    pub spare_logit_rows: usize,
}

/// The tokens that each sequence gets, given their demands in order of admission. Every reply
/// advances. Prompts share the rest, shortest first, so that a quick question does not wait for a
/// long document; but the oldest keeps a share, so that a stream of questions cannot starve it.
pub fn share(demands: &[Demand], batch: usize, prefill_beside_decode: usize) -> Vec<usize> {
    let mut grants: Vec<_> = demands.iter().map(|demand| usize::from(demand.decoding)).collect();
    let mut room = match grants.iter().sum() {
        0 => batch,
        decoding => batch.saturating_sub(decoding).min(prefill_beside_decode),
    };
    let mut prompts: Vec<_> = (0..demands.len()).filter(|&at| !demands[at].decoding).collect();
    if let Some(&oldest) = prompts.first() {
        grants[oldest] = demands[oldest].stride.min(room.div_ceil(4));
        room -= grants[oldest];
    }
    prompts.sort_by_key(|&at| demands[at].pending);
    for at in prompts {
        let more = (demands[at].stride - grants[at]).min(room);
        grants[at] += more;
        room -= more;
    }
    grants
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DECODING: Demand = Demand { pending: 1, stride: 1, decoding: true };

    fn prompt(pending: usize) -> Demand {
        Demand { pending, stride: pending, decoding: false }
    }

    #[test]
    fn a_long_prompt_yields_to_replies_and_to_short_prompts() {
        assert_eq!(share(&[prompt(9000)], 512, 128), [512]);
        assert_eq!(share(&[prompt(9000), DECODING, prompt(28)], 512, 128), [100, 1, 28]);
    }

    #[test]
    fn short_prompts_leave_the_oldest_a_share() {
        assert_eq!(share(&[prompt(9000), prompt(300), prompt(200)], 512, 128), [128, 184, 200]);
    }

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(256))]

        #[test]
        fn a_step_makes_progress_within_its_limits(pending in prop::collection::vec(0..700usize, 1..9)) {
            let demand = |&pending: &usize| if pending % 3 == 0 { DECODING } else { prompt(pending) };
            let demands: Vec<_> = pending.iter().map(demand).collect();
            let grants = share(&demands, 512, 128);
            prop_assert!((1..=512).contains(&grants.iter().sum::<usize>()));
            for (demand, grant) in demands.iter().zip(grants) {
                prop_assert!(grant <= demand.stride && (grant == 1 || !demand.decoding));
            }
        }
    }
}
