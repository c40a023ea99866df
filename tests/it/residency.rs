//! How long a conversation stays on its device, what it costs the others, and who may take its place.

use crate::support::card::Panel::*;
use crate::support::*;

on_each_machine!(conversations_that_take_turns_stay_live_and_answer_as_they_would_alone);

fn is_restored(reply: &Value) -> bool {
    figures(reply)["cache_disk_hit"] == true
}

/// Their rows are moved past each other at every turn.
fn conversations_that_take_turns_stay_live_and_answer_as_they_would_alone(machine: Machine) {
    let setups = Family::MEMORIES.map(|family| (family, ""));
    for (family, flags) in setups
        .into_iter()
        .chain([(Family::Window, "--flash-attn off"), (Family::Plain, "--kv-type q8_0")])
    {
        let home = machine.of(family);
        let server = home.serve(flags);
        let alone = Home::of(family);
        let alone = alone.serve(flags);
        let mut chats = [1, 2].map(|seed| vec![letters(seed, 1100)]);
        for turn in 0..4 {
            let turns = &mut chats[turn % 2];
            turns.push(letters(10 + turn as u64, 100));
            let request = chat(&turns.iter().map(String::as_str).collect::<Vec<_>>(), 10);
            let reply = server.post(CHAT, &request);
            assert!(
                !is_restored(&reply) && (turn < 2 || cached(&reply) > 1200),
                "{family:?} {flags}"
            );
            // Quantised KV rounds what the order of the cells has changed a little.
            let tolerance = if flags.contains("q8_0") { 0.2 } else { TOLERANCE };
            alone.assert_equivalent_within(tolerance, &reply, &cold(&alone, &request));
            turns.push(content(&reply).to_owned());
        }
    }
}

#[test]
fn a_request_attends_over_no_idle_conversation_whichever_came_first() {
    for family in [Family::Plain, Family::Window, Family::Delta] {
        let home = Machine::OneCard.with(&Tiny { window: 1024, ..Tiny::of(family) });
        let attended = |server: &Server, request: &Value| {
            home.card(0).count([AttendedCells], || _ = server.post(CHAT, request))[0]
        };
        let [long, short] =
            [4000, 1100].map(|length| chat(&[&letters(length as u64, length), "?"], 100));
        let flags = "--cache-size 0 --speculate off";
        let alone = [&long, &short].map(|request| {
            let server = home.serve(flags);
            [attended(&server, request), attended(&server, request)]
        });
        let server = home.serve(flags);
        for (turn, alone) in
            [alone[0][0], alone[1][0], alone[0][1], alone[1][1]].into_iter().enumerate()
        {
            let beside = attended(&server, [&long, &short][turn % 2]);
            assert!(
                beside <= alone + alone / 4,
                "{family:?}, turn {turn}: {beside} against {alone}"
            );
        }
    }
}

#[test]
fn a_conversation_outlasts_a_long_pause_and_leaves_when_another_program_wants_the_card() {
    let home = Machine::OneCard.of(Family::Window);
    let server = home.serve("");
    let card = home.card(0);
    let request = chat(&["", &letters(0, 3000)], 4);
    server.post(CHAT, &request);
    std::thread::sleep(std::time::Duration::from_secs(scale("LONGWICK_PAUSE", 5)));
    assert!(!is_restored(&server.post(CHAT, &request)));

    card.set(NeighbourBytes, (CARD_MIB << 20) - card.get(AllocatedBytes));
    server.wait_for_log("another program seems to want it");
    assert_eq!(server.ledger()["kv_allocated_tokens"], 512);
    card.set(NeighbourBytes, 0);
    let again = server.post(CHAT, &request);
    assert!(is_restored(&again) && cached(&again) > 3000);
}

#[test]
fn the_context_grows_between_turns_so_that_the_next_one_finds_room() {
    let home = Machine::OneCard.of(Family::Plain);
    let server = home.serve("--kv-reserve 2048");
    let first = letters(0, 1700);
    let reply = server.post(CHAT, &chat(&["", &first], 4));
    wait_until("it has grown", || server.ledger()["kv_allocated_tokens"] == 2816);
    let next = chat(&["", &first, content(&reply), &letters(1, 400)], 4);
    assert_eq!(home.card(0).count([InnerCopies], || _ = server.post(CHAT, &next)), [0]);
}

/// A card holds the weights of both, but a long conversation of only one.
fn two_models_on_a_small_card() -> Home {
    let home = Home::new().with_cards(&[16]);
    for (name, seed) in [("a.gguf", 1), ("b.gguf", 2)] {
        Tiny { seed, context: 6144, ..Tiny::of(Family::Plain) }.write(&home.path(name));
    }
    home
}

fn loaded(server: &Server) -> usize {
    items(&server.get("/kv")["models"]).len()
}

#[test]
fn a_model_that_needs_the_card_gets_it_from_an_idle_one() {
    let home = two_models_on_a_small_card();
    let server = Server::start(&home, "a.gguf b.gguf --ubatch-size 32");
    let ask = |model, length| {
        server.post(CHAT, &with(chat(&["", &letters(0, length)], 2), json!({"model": model})))
    };
    assert_eq!(loaded(&server), 2);
    ask("a", 4500);
    ask("b", 4500);
    assert_eq!(loaded(&server), 2, "it had only to give back its conversation");
    assert!(cached(&ask("a", 4500)) > 4500);
    assert!(!server.stop().contains("moved to RAM"));
}

#[test]
fn no_two_models_are_promised_the_same_memory() {
    let home = two_models_on_a_small_card();
    for (tokens, together) in [(2048, 2), (6144, 1)] {
        let server =
            Server::start(&home, &format!("a.gguf b.gguf --ubatch-size 32 --ctx-size {tokens}"));
        let request = chat(&["", &letters(0, tokens - 100)], 2);
        at_once(["a", "b"], |model| {
            server.post(CHAT, &with(request.clone(), json!({"model": model})))
        });
        assert_eq!((loaded(&server), home.card(0).get(Refusals)), (together, 0), "{tokens} tokens");
        assert!(!server.stop().contains("moved to RAM"));
    }
}
