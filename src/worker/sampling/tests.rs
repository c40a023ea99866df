//! The sampler against its definition, and a shortlist against the whole row.

use proptest::prelude::*;

use super::cuts::at_least;
use super::*;

fn uncut() -> Sampling {
    let temperature = Some(1.0);
    let top_p = Some(1.0);
    let min_p = Some(0.0);
    Sampling { temperature, top_k: Some(0), top_p, min_p, ..Sampling::default() }
}

/// The cuts as they are defined, by sorting everything.
fn naive_survivors(logits: &[f32], top_k: usize, top_p: f32, min_p: f32) -> Vec<Token> {
    let mut all: Vec<_> = at_least(logits, f32::NEG_INFINITY).collect();
    Candidate::sort(&mut all);
    all.truncate(if top_k == 0 { logits.len() } else { top_k });
    let weights: Vec<_> =
        all.iter().map(|candidate| (candidate.logit - all[0].logit).exp()).collect();
    let share_before = |at| weights[..at].iter().sum::<f32>() / weights.iter().sum::<f32>();
    let kept = |&at: &usize| {
        at == 0 || ((top_p == 1.0 || share_before(at) < top_p) && weights[at] >= min_p)
    };
    (0..all.len()).filter(kept).map(|at| all[at].token).collect()
}

proptest! {
    #![proptest_config(crate::shared::testing::seeded(512))]

    #[test]
    fn thresholds_keep_what_sorting_keeps(
        logits in prop::collection::vec(-8.0..8.0f32, 1..200),
        top_k in prop::sample::select(vec![0, 0, 1, 3, 40, 1000]),
        top_p in prop::sample::select(vec![0.0, 0.3, 0.9, 1.0]),
        min_p in prop::sample::select(vec![0.0, 0.05, 1.0]),
    ) {
        let sampling = Sampling { top_k: Some(top_k), top_p: Some(top_p), min_p: Some(min_p), ..uncut() };
        let kept = Sampler::new(sampling, vec![], 0).cuts.survivors(&logits);
        let mut kept: Vec<_> = kept.iter().map(|candidate| candidate.token).collect();
        let mut expected = naive_survivors(&logits, top_k, top_p, min_p);
        kept.sort_unstable();
        expected.sort_unstable();
        prop_assert_eq!(kept, expected);
    }

    #[test]
    fn a_shortlist_gives_the_tokens_that_the_whole_row_gives(
        // Coarse logits tie, at the end of the shortlist too.
        logits in prop::collection::vec((-40..40i8).prop_map(|step| f32::from(step) / 4.0), 40..120),
        temperature in prop::sample::select(vec![0.0, 0.7, 3.0]),
        top_k in prop::sample::select(vec![0, 1, 5, 15, 16, 40]),
        cuts in prop::sample::select(vec![(1.0, 0.0), (1.0, 0.2), (0.9, 0.05)]),
        penalty in prop::sample::select(vec![0.0, 0.5, -0.5]),
        xtc_probability in prop::sample::select(vec![0.0, 0.5]),
        bias in prop::sample::select(vec![0.0, 9.0, f32::NEG_INFINITY]),
    ) {
        let sampling = Sampling {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p: Some(cuts.0),
            min_p: Some(cuts.1),
            repeat_penalty: Some(1.0 + penalty),
            frequency_penalty: Some(penalty),
            dry_multiplier: Some(penalty),
            xtc_probability: Some(xtc_probability),
            ..Sampling::default()
        };
        // Of equals, a card may pick any.
        let mut shortlist: Vec<_> = at_least(&logits, f32::NEG_INFINITY).collect();
        shortlist.sort_by(|a, b| b.logit.total_cmp(&a.logit).then(b.token.cmp(&a.token)));
        shortlist.truncate(16);
        let reply = |row: Logits| {
            let mut sampler = Sampler::new(sampling, vec![(likeliest(&logits), bias), (3, bias)], 7);
            let mut history = vec![0];
            for _ in 0..24 {
                history.push(sampler.sample(&row, PromptCell::of_text(&history)).unwrap());
                sampler.accept(history[history.len() - 1]);
            }
            history
        };
        prop_assert_eq!(reply(Logits::new(shortlist, || &logits)), reply(logits[..].into()));
    }

    #[test]
    fn the_total_of_a_row_is_that_of_double_precision(
        logits in prop::collection::vec(-100.0..30.0f32, 1..3000),
    ) {
        let exact = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        prop_assert!((f64::from(log_sum_exp(&logits)) - exact).abs() < 1e-5);
    }
}

#[test]
fn the_usual_settings_need_only_the_shortlist() {
    let logits: Vec<_> = (0..1000).map(|token| token as f32 / 100.0).collect();
    let row = Logits::new(Candidate::top(&logits, 64), || panic!("the whole row was fetched"));
    let qwens = Sampling { top_k: Some(20), presence_penalty: Some(1.5), ..Sampling::USUAL };
    for sampling in [Sampling::USUAL, qwens, Sampling { temperature: Some(0.0), ..uncut() }] {
        let mut sampler = Sampler::new(sampling, vec![(999, f32::NEG_INFINITY)], 0);
        sampler.accept(998);
        assert!((958..999).contains(&sampler.sample(&row, &[]).unwrap()));
    }
}

#[test]
fn draws_follow_the_tempered_distribution() {
    let mut sampler = Sampler::new(Sampling { temperature: Some(0.5), ..uncut() }, vec![], 1);
    let logits = [1.0f32, 3.0, 2.0].map(f32::ln);
    let mut counts = [0i32; 3];
    for position in 0..14_000 {
        counts[sampler.sample_at(&logits[..].into(), position).unwrap() as usize] += 1;
    }
    let off_by =
        counts.iter().zip([1000, 9000, 4000]).map(|(count, expected)| (count - expected).abs());
    assert!(off_by.max() < Some(200), "{counts:?}");
}

#[test]
fn penalties_and_bias_move_the_greedy_choice() {
    let greedy = Sampling { temperature: Some(0.0), ..Sampling::default() };
    let picks = |sampling, bias| {
        let mut sampler = Sampler::new(sampling, bias, 0);
        [0; 4].map(|_| {
            sampler
                .sample(&[3.0, 2.5, 0.0][..].into(), PromptCell::of_text(&[0, 0]))
                .inspect(|&token| sampler.accept(token))
                .unwrap()
        })
    };
    assert_eq!(picks(greedy, vec![(2, 4.0)]), [2; 4]);
    assert_eq!(picks(Sampling { repeat_penalty: Some(1.15), ..greedy }, vec![]), [0; 4]);
    assert_eq!(picks(Sampling { repeat_penalty: Some(1.3), ..greedy }, vec![]), [1; 4]);
    assert_eq!(picks(Sampling { presence_penalty: Some(1.0), ..greedy }, vec![]), [0, 1, 0, 0]);
    assert_eq!(picks(Sampling { frequency_penalty: Some(1.0), ..greedy }, vec![]), [0, 1, 0, 1]);
}

#[test]
fn xtc_leaves_the_least_likely_of_the_top_choices() {
    let pick = |threshold| {
        let xtc =
            Sampling { xtc_probability: Some(1.0), xtc_threshold: Some(threshold), ..uncut() };
        Sampler::new(Sampling { temperature: Some(0.0), ..xtc }, vec![], 0)
            .sample(&[0.3f32, 0.5, 0.05, 0.15].map(f32::ln)[..].into(), &[])
    };
    assert_eq!([0.1, 0.2, 0.6].map(pick), [3, 0, 1].map(Some));
}

#[test]
fn logits_that_are_not_numbers_give_no_token() {
    for sampling in [uncut(), Sampling::default()] {
        assert_eq!(Sampler::new(sampling, vec![], 0).sample(&[f32::NAN; 40][..].into(), &[]), None);
    }
}

#[test]
fn a_guess_from_like_logits_agrees_with_the_draw_far_more_often_than_a_greedy_one() {
    let mut sampler = Sampler::new(uncut(), vec![], 5);
    let own = [0.3f32, 0.3, 0.2, 0.2].map(f32::ln);
    let like = [0.35f32, 0.25, 0.2, 0.2].map(f32::ln);
    let shared = sampler.guesser();
    let mut agreements = |guesser: Guesser, logits: &[f32]| {
        let agrees = |&position: &usize| {
            sampler.sample_at(&own[..].into(), position)
                == Some(guesser.pick(Logits::from(logits).likeliest(), position))
        };
        (0..1000).filter(agrees).count()
    };
    assert_eq!(agreements(shared, &own), 1000);
    assert!(agreements(shared, &like) > 880 && agreements(Guesser::default(), &like) < 350);
}
