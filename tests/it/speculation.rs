//! Drafts never change a reply. `--draft-length` makes the server draft whatever it costs, so that
//! these tests do not depend on timing.

use crate::support::*;

on_each_machine!(
    greedy_replies_and_their_logprobs_are_the_targets_own_across_growth_and_restore,
    a_model_is_nearly_always_right_about_itself,
    nothing_follows_the_end_of_a_reply_in_the_reply_or_in_the_cache,
    a_drafters_memory_is_in_the_plan_and_the_ledger,
    a_draft_model_keeps_within_a_small_batch,
    recurrent_state_takes_back_any_part_of_a_long_draft,
    eight_clients_get_the_plain_replies_for_their_seeds,
    a_head_that_is_right_by_construction_is_believed,
    a_heads_rows_are_shared_stored_and_restored_with_the_prompt,
);

fn drafts(reply: &Value) -> [u64; 2] {
    ["draft_tokens", "draft_tokens_accepted"].map(|key| number(&reply["usage"][key]))
}

/// Each drafter, for each family that can have it. `other.gguf` has other weights.
const DRAFTERS: [(Family, &str); 19] = [
    (Family::Plain, "--speculate lookup"),
    (Family::Window, "--speculate lookup"),
    (Family::Hybrid, "--speculate lookup"),
    (Family::Delta, "--speculate lookup"),
    (Family::Recurrent, "--speculate lookup"),
    (Family::Plain, "--draft tiny.gguf"),
    (Family::Plain, "--draft other.gguf"),
    (Family::Window, "--draft tiny.gguf"),
    (Family::Delta, "--draft tiny.gguf --speculate draft"),
    (Family::Delta, "--speculate mtp"),
    (Family::Delta, "--draft other.gguf"),
    (Family::Gemma4, "--speculate lookup"),
    (Family::Gemma4, "--draft assistant.gguf"),
    (Family::Plain, "--draft eagle.gguf"),
    (Family::Delta, "--draft dflash.gguf"),
    (Family::Gemma4, "--draft dflash.gguf"),
    (Family::Experts, "--draft eagle.gguf"),
    (Family::Experts, "--speculate lookup"),
    (Family::Experts, "--draft tiny.gguf"),
];

fn home(machine: Machine, family: Family) -> Home {
    let home = machine.of(family);
    Tiny { seed: 8, ..Tiny::of(family) }.write(&home.path("other.gguf"));
    write_heads(&home, &Tiny::of(family));
    home
}

fn write_heads(home: &Home, model: &Tiny) {
    model.assistant().write(&home.path("assistant.gguf"));
    heads::write_eagle(model, &home.path("eagle.gguf"));
    heads::write_dflash(model, &home.path("dflash.gguf"));
}

/// Among three letters any drafter is often right, and often wrong.
fn three_letters(request: Value) -> Value {
    let bias: Value = (b'a'..=b'c').map(|byte| (vocab::token(byte).to_string(), 100)).collect();
    with(request, json!({"logit_bias": bias}))
}

/// Keeps a random model from saying one letter for ever.
const PENALTY: f64 = 0.5;

/// With each chosen token's logprob as the sampler saw it, so that a near tie shows as one.
fn after_penalty(reply: &Value) -> Value {
    let mut reply = reply.clone();
    let mut seen = Vec::new();
    for token in reply["choices"][0]["logprobs"]["content"].as_array_mut().unwrap() {
        let repeats = seen.iter().filter(|&id| *id == token["id"]).count() as f64;
        token["logprob"] = json!(token["logprob"].as_f64().unwrap() - PENALTY * repeats);
        seen.push(token["id"].clone());
    }
    reply
}

fn greedy_replies_and_their_logprobs_are_the_targets_own_across_growth_and_restore(
    machine: Machine,
) {
    for (family, drafter) in DRAFTERS {
        let home = home(machine, family);
        if family == Family::Experts {
            // Rounding would decide between two experts that nearly tie, and so move a logprob.
            Tiny { experts: (8, 8), ..Tiny::of(family) }.write(&home.path("tiny.gguf"));
        }
        let penalised = json!({"frequency_penalty": PENALTY});
        let request = |seed| with(chat(&["", &letters(seed, 150)], 200), penalised.clone());
        let plain = home.serve("--speculate off --cache-size 0");
        let expected = [0, 1, 2].map(|seed| plain.post(CHAT, &request(seed)));
        assert_eq!(drafts(&expected[0]), [0, 0]);
        for is_restart in [false, true] {
            let server = home.serve(&format!("{drafter} --draft-length 3 --kv-reserve 256"));
            let mut replies = vec![server.post(CHAT, &request(0))];
            replies.extend(at_once(1..3, |seed| server.post(CHAT, &request(seed))));
            for (reply, expected) in replies.iter().zip(&expected) {
                if part_at_a_tie(&after_penalty(reply), &after_penalty(expected)) {
                    server.assert_scores_the_same_afresh(reply);
                }
                assert!(drafts(reply)[0] > 100, "{family:?} {drafter}: {:?}", drafts(reply));
                assert_eq!(cached(reply) > 150, is_restart);
            }
            assert!(!server.stop().contains("WARN"));
        }
    }
}

fn recurrent_state_takes_back_any_part_of_a_long_draft(machine: Machine) {
    for family in [Family::Delta, Family::Hybrid, Family::Recurrent] {
        let home = home(machine, family);
        let request = three_letters(chat(&["", &letters(0, 150)], 200));
        let request = with(request, json!({"frequency_penalty": PENALTY}));
        let expected = home.serve("--speculate off --cache-size 0").post(CHAT, &request);
        let server = home.serve("--speculate lookup --draft-length 20 --cache-size 0");
        let reply = server.post(CHAT, &request);
        if part_at_a_tie(&after_penalty(&reply), &after_penalty(&expected)) {
            server.assert_scores_the_same_afresh(&reply);
        }
        let [drafted, accepted] = drafts(&reply);
        let steps = 200 - accepted;
        assert!(accepted > 20 && drafted > 8 * steps, "{family:?}: {accepted} of {drafted}");
        assert!(!server.stop().contains("WARN"));
    }
}

fn eight_clients_get_the_plain_replies_for_their_seeds(machine: Machine) {
    for (family, drafter) in DRAFTERS {
        let home = home(machine, family);
        let replies = |flags: &str| {
            let server = home.serve(&format!("{flags} --parallel 8 --kv-reserve 256"));
            let replies = at_once(0..8, |seed| {
                let request = three_letters(chat(&["", &letters(seed, 60)], 60));
                server.post(CHAT, &with(request, json!({"temperature": 0.8, "seed": seed})))
            });
            assert!(!server.stop().contains("WARN"));
            replies
        };
        let expected = replies("--speculate off");
        let drafted = replies(&format!("{drafter} --draft-length 5"));
        // Rounding differs with a step's width, and may decide a close draw.
        let same = drafted.iter().zip(&expected).filter(|(a, b)| content(a) == content(b)).count();
        let tokens: u64 = drafted.iter().map(|reply| drafts(reply)[0]).sum();
        assert!(same >= 6 && tokens > 100, "{family:?} {drafter}: {same} agree, {tokens} drafted");
    }
}

#[test]
fn a_drafter_that_thinks_as_the_model_does_is_right_at_any_temperature() {
    let home = Home::of(Family::Plain);
    let server = home.serve("--draft tiny.gguf --speculate draft --draft-length 3");
    let sampled =
        json!({"temperature": 1.5, "top_k": 40, "seed": 1, "max_tokens": 100, "ignore_eos": true});
    let [drafted, accepted] = drafts(&server.post(CHAT, &with(ask(&letters(0, 100)), sampled)));
    assert!(accepted > 60 && accepted * 10 > drafted * 8, "{accepted} of {drafted}");
}

fn a_model_is_nearly_always_right_about_itself(machine: Machine) {
    for (family, drafter) in DRAFTERS.into_iter().filter(|(_, drafter)| drafter.contains("tiny")) {
        let home = home(machine, family);
        let server = home.serve(&format!("{drafter} --draft-length 3"));
        // A request that holds the reply to letters would make the two differ.
        let request = with(
            ask(&letters(0, 100)),
            json!({"temperature": 0, "max_tokens": 100, "ignore_eos": true}),
        );
        let [drafted, accepted] = drafts(&server.post(CHAT, &request));
        assert!(
            accepted > 60 && accepted * 10 > drafted * 8,
            "{family:?}: {accepted} of {drafted}"
        );
    }
}

fn a_head_that_is_right_by_construction_is_believed(machine: Machine) {
    let text = letters(0, 240);
    for (family, drafter, length) in [
        (Family::Delta, "", 7),
        (Family::Gemma4, "--draft assistant.gguf", 7),
        (Family::Plain, "--draft eagle.gguf", 7),
        (Family::Delta, "--draft eagle.gguf", 7),
        (Family::Plain, "--draft dflash.gguf", 1),
    ] {
        let model = Tiny::reciting(&text).in_family(family);
        let home = machine.with(&model);
        write_heads(&home, &model);
        let flags = format!("{drafter} --speculate mtp --draft-length {length} --kv-reserve 256");
        for is_restart in [false, true] {
            let server = home.serve(&format!("{flags} --parallel 8"));
            let request = |seed| with(ask(&letters(seed, 200)), json!({"temperature": 0}));
            let mut replies = vec![server.post(CHAT, &request(8))];
            replies.extend(at_once(0..8, |seed| server.post(CHAT, &request(seed))));
            for reply in &replies {
                let [drafted, accepted] = drafts(reply);
                assert_eq!((content(reply), cached(reply) > 150), (&text[..], is_restart));
                // The last draft runs on past the end.
                assert!(
                    accepted > 40 && drafted <= accepted + 7,
                    "{family:?} {drafter}: {accepted} of {drafted}"
                );
            }
            assert!(!server.stop().contains("WARN"));
        }
    }
}

#[test]
fn on_a_card_a_head_drafts_rare_tokens_once_the_conversation_has_them() {
    // Its first pieces lie beyond the 256 rows of the draft vocabulary.
    let pieces = (0..800).map(|at| format!("<{at}>").into_bytes()).collect();
    let model = Tiny::with_pieces(pieces).in_family(Family::Delta);
    let quoted = &vocab::script_tokens(&model.script, None)[..41];
    let missed = |machine: Machine, prompt: Vec<usize>| {
        let home = machine.with(&model);
        let server = home.serve("--speculate mtp --draft-length 3");
        let request = json!({"prompt": prompt, "temperature": 0, "max_tokens": 41});
        let reply = server.post(COMPLETIONS, &request);
        assert_has(reply["choices"][0]["text"].as_str().unwrap(), "<39><40>");
        let [drafted, accepted] = drafts(&reply);
        assert!(accepted >= 20, "{accepted} of {drafted}");
        drafted - accepted
    };
    let common = vec![vocab::token(b'a'); 200];
    assert_eq!(missed(Machine::Cpu, common.clone()), 0);
    assert_eq!(missed(Machine::OneCard, [quoted, &common].concat()), 0);
    // It turns to the whole vocabulary after a few tokens that were new.
    assert!((15..30).contains(&missed(Machine::OneCard, common)));
}

/// A head that had lost its KV would attend over fewer cells.
#[test]
fn an_mtp_head_keeps_its_kv_across_growth() {
    let home = home(Machine::OneCard, Family::Delta);
    let [grown, fixed] = [1024, 2048].map(|reserved| {
        let server = home.serve(&format!(
            "--speculate mtp --draft-length 1 --cache-size 0 --kv-reserve {reserved}"
        ));
        let request = three_letters(chat(&["", &letters(0, 500)], 900));
        let card = home.card(0);
        let mut reply = Value::Null;
        let [cells] =
            card.count([card::Panel::AttendedCells], || reply = server.post(CHAT, &request));
        assert!(drafts(&reply)[0] > 400, "{:?}", drafts(&reply));
        cells
    });
    assert_within(0.02, grown, fixed);
}

#[test]
fn sampling_keeps_its_distribution() {
    const REPLIES: usize = 4 * 128;
    let home = home(Machine::Cpu, Family::Plain);
    // How often each letter follows each, with other seeds on each side.
    let pairs = |flags: &str, first_seed: u64| {
        let server = home.serve(flags);
        let mut counts = [0.0f64; 9];
        let mut accepted = 0;
        for seed in (first_seed..).step_by(128).take(REPLIES / 128) {
            let sampling = json!({"prompt": "abcabcaabbcc", "n": 128, "seed": seed, "temperature": 1.5, "top_p": 1, "min_p": 0, "max_tokens": 12});
            let reply = server.post(COMPLETIONS, &three_letters(sampling));
            accepted += drafts(&reply)[1];
            for choice in items(&reply["choices"]) {
                for pair in choice["text"].as_str().unwrap().as_bytes().windows(2) {
                    counts[usize::from((pair[0] - b'a') * 3 + pair[1] - b'a')] += 1.0;
                }
            }
        }
        (counts, accepted)
    };
    let (plain, _) = pairs("--speculate off", 0);
    let (assisted, accepted) = pairs("--draft-length 3", 10_000);
    assert!(accepted > REPLIES as u64);
    let chi_square: f64 = plain.iter().zip(assisted).map(|(a, b)| (a - b).powi(2) / (a + b)).sum();
    // The 99.9th percentile for eight degrees of freedom.
    assert!(chi_square < 26.1, "{plain:?} against {assisted:?}");
}

fn nothing_follows_the_end_of_a_reply_in_the_reply_or_in_the_cache(machine: Machine) {
    const TEXT: &str = "One two three four five six seven eight.";
    let model = Tiny::reciting(TEXT);
    let whole = model.script.len() as u64 + 1;
    for (more, text, tokens) in [
        (json!({}), TEXT, whole),
        (json!({"max_tokens": 5}), "One two th", 5),
        (json!({"stop": "three"}), "One two ", 7),
    ] {
        let home = machine.with(&model);
        let server = home.serve("--draft tiny.gguf --draft-length 8");
        let reply = server.post(CHAT, &with(ask("go"), with(more, json!({"temperature": 0}))));
        assert_eq!((content(&reply), number(&reply["usage"]["completion_tokens"])), (text, tokens));
        assert!(drafts(&reply)[1] > 0);
        server.stop();
        assert_eq!(home.json("cache list")[0]["tokens"], prompt_tokens(&reply) + tokens - 1);
    }
}

#[test]
fn lookup_draws_on_recent_replies_unless_cache_prompt_is_false() {
    let home = Home::with(&Tiny::reciting("No piece of this sentence comes twice."));
    let server = home.serve("--draft-length 8");
    let accepted = |cache_prompt| {
        drafts(&server.post(CHAT, &with(ask("go"), json!({"cache_prompt": cache_prompt}))))[1]
    };
    assert_eq!(
        [false, true, true, false].map(|caches| accepted(caches) > 10),
        [false, false, true, false]
    );
}

fn a_drafters_memory_is_in_the_plan_and_the_ledger(machine: Machine) {
    for (family, drafter) in [
        (Family::Plain, "--draft other.gguf"),
        (Family::Delta, ""),
        (Family::Delta, "--draft other.gguf"),
        (Family::Gemma4, "--draft assistant.gguf"),
        (Family::Plain, "--draft eagle.gguf"),
        (Family::Plain, "--draft dflash.gguf"),
    ] {
        let home = home(machine, family);
        let flags = format!("{drafter} --ctx-size 512");
        let planned = number(&home.json(&format!("plan tiny.gguf {flags}"))["draft_bytes"]);
        assert!(planned > 0);
        let ledger = home.serve(&flags).ledger();
        let held = items(&ledger["devices"]).iter().map(|device| number(&device["draft_bytes"]));
        // llama.cpp sizes no buffer for the hidden states that a DFlash reads, until they come.
        assert_within(if drafter.contains("dflash") { 0.1 } else { 0.05 }, held.sum(), planned);
    }
}

#[test]
fn what_cannot_draft_says_why() {
    let home = Home::of(Family::Recurrent);
    Tiny::reciting(&letters(0, 1000)).write(&home.path("other.gguf"));
    heads::write_eagle(&Tiny::of(Family::Recurrent), &home.path("eagle.gguf"));
    heads::write_dflash(&Tiny::thin(), &home.path("dflash.gguf"));
    for (flags, cause) in [
        ("--draft eagle.gguf", "does not show its layers"),
        ("--draft dflash.gguf", "is a head for another model"),
        ("--draft other.gguf", "vocabularies differ"),
        ("--speculate draft", "needs --draft"),
        ("--speculate mtp", "needs a model with an MTP head"),
    ] {
        assert_has(&home.fail(&format!("serve tiny.gguf --port 0 {flags}")), cause);
    }
}

#[test]
fn the_benchmarks_cover_each_drafter_and_count_drafted_tokens() {
    let home = home(Machine::Cpu, Family::Delta);
    let report = home.json("bench speculation tiny.gguf --threads 1 --repeat 1 --gen-tokens 8 --cases open,list-edit --gpu-layers 0,all");
    let rows = items(&report["rows"]);
    assert_eq!(rows.len(), 2 * 3 * 2);
    assert_eq!([0, 2, 4].map(|at| &rows[at]["drafter"]), ["lookup", "mtp", "auto"]);

    let sweep = home.json("serve tiny.gguf --threads 1 --bench-ctx 64,128 --gen-tokens 32 --speculate lookup --draft-length 3");
    assert_eq!([&sweep["rows"][1]["prefill_tokens"], &sweep["rows"][1]["gen_tokens"]], [64, 32]);
}

fn a_draft_model_keeps_within_a_small_batch(machine: Machine) {
    let home = home(machine, Family::Plain);
    let server = home.serve("--draft other.gguf --draft-length 7 --batch-size 32");
    let _decoding = [0, 1, 2, 3].map(|seed| endless(&server, seed));
    for length in (10..200).step_by(7) {
        assert_eq!(
            content(&server.post(CHAT, &chat(&["", &letters(length as u64, length)], 3))).len(),
            3
        );
    }
}

/// This DFlash counts on from the furthest piece that it has seen, so one in the prompt misleads it.
fn a_heads_rows_are_shared_stored_and_restored_with_the_prompt(machine: Machine) {
    let model = Tiny::reciting(&letters(0, 120)).in_family(Family::Plain);
    let home = machine.with(&model);
    write_heads(&home, &model);
    let mut other = std::fs::read(home.path("dflash.gguf")).unwrap();
    other.extend([0; 32]);
    home.write("other.gguf", other);
    let serve = |head| home.serve(&format!("--draft {head} --speculate mtp --draft-length 1"));
    let misleading = vocab::script_tokens(&model.script, None)[30];
    let is_misled = |server: &Server, last: u8| {
        let filler = [vocab::token(b'.'); 300];
        let prompt = [&filler[..], &[misleading], &filler, &[vocab::token(last); 400]].concat();
        let request = json!({"prompt": prompt, "temperature": 0, "max_tokens": 50});
        let reply = server.post(COMPLETIONS, &request);
        let [drafted, accepted] = drafts(&reply);
        assert!(drafted > 20, "{drafted}");
        (accepted < drafted / 2, cached(&reply))
    };
    let server = serve("dflash.gguf");
    assert_eq!([b'0', b'1'].map(|last| is_misled(&server, last)), [(true, 0), (true, 601)]);
    server.stop();
    assert_eq!(is_misled(&serve("dflash.gguf"), b'2'), (true, 601));
    assert_eq!(is_misled(&serve("other.gguf"), b'3'), (false, 601));
    // That has stored the end of its prompt with rows of its own, which leave the first head a gap.
    assert_eq!(is_misled(&serve("dflash.gguf"), b'3'), (true, 1000));
}

#[test]
fn after_a_restart_a_head_attends_over_as_much_as_before() {
    for (family, drafter) in [(Family::Delta, ""), (Family::Plain, "--draft eagle.gguf")] {
        let home = home(Machine::OneCard, family);
        let attended = |expected_cached| {
            let server = home.serve(&format!("{drafter} --speculate mtp --draft-length 4"));
            let request = |tokens| three_letters(chat(&["", &letters(0, 2100)], tokens));
            assert_eq!(cached(&server.post(CHAT, &request(1))) > 2000, expected_cached);
            let count = [card::Panel::AttendedCells];
            let [cells] = home.card(0).count(count, || drop(server.post(CHAT, &request(60))));
            server.stop();
            cells
        };
        assert_within(0.02, attended(false), attended(true));
    }
}
