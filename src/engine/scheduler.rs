//! Who runs next, and how many tokens each gets. Bookkeeping only.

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
    pub batch: usize,
    /// Prompt tokens in a step that also decodes; it sets the pause between streamed tokens.
    pub prefill_beside_decode: usize,
}

/// The tokens that each sequence gets in the next step. Every reply advances; prompts share the
/// rest, shortest first, so that a quick question does not wait for a long document.
pub fn plan(demands: &[Demand], limits: Limits) -> Vec<usize> {
    let mut grants = vec![0; demands.len()];
    let mut order: Vec<_> = (0..demands.len()).collect();
    order.sort_by_key(|&at| (!demands[at].decoding, demands[at].pending));

    let mut room = limits.batch;
    let any_decoding = demands.iter().any(|demand| demand.decoding);
    let mut prefill_room = if any_decoding { limits.prefill_beside_decode } else { room };
    for at in order {
        let Demand { stride, decoding, .. } = demands[at];
        grants[at] = stride.min(if decoding { room } else { room.min(prefill_room) });
        room -= grants[at];
        prefill_room -= if decoding { 0 } else { grants[at] };
    }
    grants
}

/// The order in which to try the waiting requests, given each one's client: the client with the
/// fewest running goes first, and each client's own requests stay in order.
pub fn admission_order(waiting: &[&str], running: &[&str]) -> Vec<usize> {
    let mut order: Vec<_> = (0..waiting.len()).collect();
    order.sort_by_key(|&at| running.iter().filter(|&&client| client == waiting[at]).count());
    order
}

/// Which running request to park: the newest one of the client that has the most.
pub fn to_park(running: &[&str]) -> Option<usize> {
    (0..running.len())
        .max_by_key(|&at| running.iter().filter(|&&client| client == running[at]).count())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIMITS: Limits = Limits { batch: 512, prefill_beside_decode: 128 };
    const DECODING: Demand = Demand { pending: 1, stride: 1, decoding: true };

    fn prompt(pending: usize) -> Demand {
        Demand { pending, stride: pending, decoding: false }
    }

    #[test]
    fn a_long_prompt_yields_to_replies_and_to_short_prompts() {
        assert_eq!(plan(&[prompt(9000)], LIMITS), [512]);
        assert_eq!(plan(&[prompt(9000), DECODING, prompt(28)], LIMITS), [100, 1, 28]);
    }

    #[test]
    fn a_busy_client_neither_blocks_nor_parks_a_quiet_one() {
        assert_eq!(admission_order(&["busy", "busy", "quiet"], &["busy"]), [2, 0, 1]);
        assert_eq!(to_park(&["busy", "busy", "quiet"]), Some(1));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_step_makes_progress_within_its_limits(pending in prop::collection::vec(0..700usize, 1..9)) {
            let demand = |&pending: &usize| if pending % 3 == 0 { DECODING } else { prompt(pending) };
            let demands: Vec<_> = pending.iter().map(demand).collect();
            let grants = plan(&demands, LIMITS);
            prop_assert!((1..=LIMITS.batch).contains(&grants.iter().sum()));
            for (demand, grant) in demands.iter().zip(grants) {
                prop_assert!(grant <= demand.stride && (grant == 1 || !demand.decoding));
            }
        }
    }
}
