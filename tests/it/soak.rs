//! Mixed requests from several clients, with disconnects, bad input and worker kills.
//! `LONGWICK_SOAK_REQUESTS=10000` makes it the long soak of docs/packaging.md.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::images::{about, png, url};
use crate::support::sound::*;
use crate::support::*;

const CLIENTS: u64 = 6;
const CHATS: u64 = 40;
const KILL_EVERY: u64 = 150;

fn request(chat_number: u64) -> Value {
    let question = letters(100 + chat_number, 20 + 9 * chat_number as usize);
    chat(&[&letters(chat_number % 3, 150), &question], 8)
}

fn dice(turn: u64) -> u64 {
    turn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}

fn assert_only_kills_were_fatal(server: &Server, kills: u64) {
    let log = server.log();
    let deaths: Vec<_> = log.lines().filter(|line| line.contains("process died")).collect();
    assert!((1..=kills).contains(&(deaths.len() as u64)), "{deaths:?}");
    assert!(deaths.iter().all(|line| line.contains("(it was killed")), "{deaths:?}");
}

#[test]
fn nothing_is_wrong_or_stuck_and_memory_stays_level() {
    let total = scale("LONGWICK_SOAK_REQUESTS", 400);
    let home = Home::with(&Tiny { layers: 3, ..Tiny::of(Family::Hybrid) });
    // The cap holds about half of the chats, so that entries are evicted throughout.
    let server = home.serve("--cache-size 2MB --parallel 4");
    let expected: Vec<_> = (0..CHATS).map(|number| cold(&server, &request(number))).collect();
    let [next, answered, lost, resumed] = [0; 4].map(AtomicU64::new);
    // They are checked when no more workers are killed, since that may take another request.
    let unchecked = Mutex::new(Vec::new());
    let kills_made = AtomicU64::new(0);
    let answer = |number: u64| match server.try_post(CHAT, &request(number)) {
        (200, reply) => {
            answered.fetch_add(1, Relaxed);
            resumed.fetch_add(u64::from(figures(&reply)["cache_disk_hit"] == true), Relaxed);
            unchecked.lock().unwrap().push((reply, number));
        }
        (_, failure) => {
            assert_eq!(failure["error"]["code"], "worker_died");
            lost.fetch_add(1, Relaxed);
        }
    };
    let serve_up_to = |end: u64, kills: bool| {
        let expect = |status: u16, path: &str, body: &Value| {
            let (actual, answer) = server.try_post(path, body);
            assert!(
                actual == status || answer.to_string().contains("it was killed"),
                "{path}: {answer}"
            );
        };
        at_once(0..CLIENTS, |_| {
            while let Ok(turn) =
                next.fetch_update(Relaxed, Relaxed, |turn| (turn < end).then_some(turn + 1))
            {
                let dice = dice(turn);
                let number = dice / 16 % CHATS;
                let endless = json!({"stream": true, "max_tokens": 9999});
                match dice % 16 {
                    _ if kills && turn % (KILL_EVERY * (1 + total / 2000)) == KILL_EVERY - 1 => {
                        kills_made.fetch_add(server.kill_workers() as u64, Relaxed);
                    }
                    0 => drop(server.send(CHAT, &with(request(number), endless).to_string())),
                    1 => assert_eq!(
                        server
                            .send(CHAT, &request(number).to_string()[..dice as usize % 500])
                            .status(),
                        400
                    ),
                    2 => expect(400, COMPLETIONS, &json!({"prompt": [1 << 30]})),
                    3 => expect(200, "/v1/messages", &request(number)),
                    4 => expect(200, "/api/embed", &json!({"input": "a"})),
                    _ => answer(number),
                }
            }
        });
        let replies = std::mem::take(&mut *unchecked.lock().unwrap());
        replies.iter().for_each(|(reply, number)| {
            server.assert_equivalent(reply, &expected[*number as usize])
        });
        server.private_kib()
    };
    // The worker lives through the second half, so that a leak in it would show.
    let memory = [
        serve_up_to(total / 2, true),
        serve_up_to(total * 3 / 4, false),
        serve_up_to(total, false),
    ];
    println!(
        "{total} requests: {answered:?} checked, {resumed:?} from disk, {lost:?} lost to kills; KiB {memory:?}"
    );
    assert!(answered.into_inner() > total / 2 && resumed.into_inner() > 0);
    assert!(memory[2] <= memory[1] + (8 << 10), "{memory:?}");

    assert_only_kills_were_fatal(&server, kills_made.into_inner());

    let fresh = request(CHATS);
    server.post(CHAT, &fresh);
    server.wait_until_saved();
    let restarts = server.log().matches("being restarted").count();
    server.kill_workers();
    wait_until("the death is noticed", || {
        server.log().matches("being restarted").count() > restarts
    });
    let again = server.post(CHAT, &fresh);
    assert_eq!(prompt_tokens(&again) - cached(&again), 11);
    server.stop();
    assert_has(&home.run("cache verify"), "faults: 0");
}

#[test]
fn images_recordings_sweeps_and_unloads_mix_and_leave_nothing_behind() {
    const MODELS: [&str; 3] = ["eyes", "whisper", "t5"];
    let total = scale("LONGWICK_SOAK_REQUESTS", 400);
    let home = Home::with_every_kind();
    let server =
        Server::start(&home, &format!("{} --cache-size 2MB --parallel 2", MODELS.join(" ")));
    let look =
        |number: usize| with(about(&[url(&png(30 * number as u8))], "a"), json!({"model": "eyes"}));
    let listen = |number: usize| {
        server.send_form(TRANSCRIPTIONS, &form(&recording(FILES[number]), "model=whisper"))
    };
    let expected: Vec<_> =
        (0..FILES.len()).map(|number| (cold(&server, &look(number)), listen(number).1)).collect();
    let seen = Mutex::new(Vec::new());
    let [heard, misheard, kills] = [0; 3].map(AtomicU64::new);
    let has_succeeded = |status: u16, answer: &dyn std::fmt::Display| {
        let is_excused = status == 409 || answer.to_string().contains("it was killed");
        assert!(status == 200 || is_excused, "{answer}");
        status == 200
    };
    let post = |path: &str, body: Value| {
        let (status, answer) = server.try_post(path, &body);
        has_succeeded(status, &answer).then_some(answer)
    };
    at_once(0..CLIENTS, |client| {
        for turn in (client..total).step_by(CLIENTS as usize) {
            let number = (dice(turn) / 64) as usize % FILES.len();
            match dice(turn) % 64 {
                _ if turn < total / 2 && turn % KILL_EVERY == KILL_EVERY - 1 => {
                    kills.fetch_add(server.kill_workers() as u64, Relaxed);
                }
                0 => drop(post("/sweep", json!({"model": "eyes", "depth": 16, "gen_tokens": 1}))),
                1 => drop(server.delete("/sweep")),
                2 => drop(post(
                    "/api/generate",
                    json!({"model": MODELS[number % 3], "keep_alive": 0}),
                )),
                3..8 => ["/served", "/activity", "/kv"]
                    .into_iter()
                    .for_each(|path| assert!(server.get(path).is_object())),
                8..12 => drop(server.send(
                    CHAT,
                    &with(look(number), json!({"stream": true, "max_tokens": 999})).to_string(),
                )),
                12..20 => drop(post(COMPLETIONS, json!({"model": "t5", "prompt": "a b", "n": 2}))),
                20..40 => {
                    let reply = post(CHAT, look(number));
                    seen.lock().unwrap().extend(reply.map(|reply| (reply, number)));
                }
                _ => {
                    let (status, text) = listen(number);
                    if has_succeeded(status, &text) {
                        (if text == expected[number].1 { &heard } else { &misheard })
                            .fetch_add(1, Relaxed);
                    }
                }
            }
        }
    });
    let seen = seen.into_inner().unwrap();
    let heard = heard.into_inner();
    let misheard = misheard.into_inner();
    println!(
        "{total} requests: {} images seen, {heard} recordings heard, {misheard} otherwise",
        seen.len()
    );
    assert!(seen.len() as u64 > total / 5 && heard > total / 5);
    // In another batch, a near tie may fall the other way.
    assert!(misheard < heard / 20);
    for (reply, number) in &seen {
        assert_eq!(content(reply), content(&expected[*number].0));
    }
    assert_only_kills_were_fatal(&server, kills.into_inner());
    assert_eq!(home.uploads(), 0);
    server.stop();
    assert_has(&home.run("cache verify"), "faults: 0");
}
