//! Many requests at once, and requests or workers that end early.

use crate::support::*;

#[test]
fn eight_requests_at_once_each_match_their_solo_run() {
    for family in Family::MEMORIES {
        let home = Home::of(family);
        let server = home.serve("--parallel 9");
        let requests: Vec<_> =
            (0..8).map(|seed| chat(&["", &letters(seed, 40 + 30 * seed as usize)], 24)).collect();
        let alone: Vec<_> = requests.iter().map(|request| cold(&server, request)).collect();
        let _company = endless(&server, 99);
        let together = at_once(&requests, |request| server.post(CHAT, request));
        for (together, alone) in together.iter().zip(&alone) {
            server.assert_equivalent(together, alone);
            assert!(number(&figures(together)["physical_execution_width"]) > 1);
        }
    }
}

#[test]
fn a_long_prefill_runs_in_chunks_between_the_steps_of_others() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let _decoding = endless(&server, 0);
    let reply = server.post(CHAT, &chat(&["", &letters(1, 4000)], 1));
    assert!(number(&figures(&reply)["active_decode_prefill_chunks"]) >= 4000 / 128);
    assert_eq!(figures(&reply)["max_prefill_chunk_tokens"], 128);
}

#[test]
fn keep_alives_are_real_chunks_with_the_streams_id() {
    let home = Home::of(Family::Plain);
    let server = home.serve("--stream-keep-alive 0.001");
    let chunks: Vec<_> = server.stream(CHAT, &chat(&["", &letters(0, 2000)], 1)).collect();
    assert!(chunks.iter().take_while(|chunk| delta_text(chunk).is_empty()).count() > 2);
    assert!(
        chunks
            .iter()
            .all(|chunk| chunk["id"] == chunks[0]["id"] && chunk["choices"][0]["index"] == 0)
    );
}

#[test]
fn a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place() {
    let home = Home::of(Family::Plain);
    let server = home.serve("--parallel 1 --max-queue 1");
    let running = endless(&server, 0);
    let request = chat(&["a", "b"], 2);
    let waiting = server.stream(CHAT, &request);
    let refused = server.send(CHAT, &request.to_string());
    assert_eq!(refused.status(), 429);
    assert_eq!(refused.headers()["retry-after"], "2");

    drop(running);
    assert_eq!(waiting.last().unwrap()["usage"]["completion_tokens"], 2);
    assert_has(&server.text("/metrics"), r#"outcome="cancelled"} 1"#);
    assert!(
        items(&server.ledger()["sequences"]).iter().all(|sequence| sequence["state"] == "idle")
    );
}

#[test]
fn a_worker_that_dies_fails_its_requests_and_is_restarted() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    let stream = endless(&server, 0);
    server.kill_workers();
    assert_eq!(stream.last().unwrap()["error"]["code"], "worker_died");
    assert_eq!(content(&server.post(CHAT, &chat(&["a", "b"], 2))).len(), 2);
    assert_has(&server.text("/metrics"), r#"longwick_worker_restarts_total{model="tiny"} 1"#);
}
