//! Whisper: the real whisper-base where words matter, and a tiny one with windows of two seconds.

use std::io::Write;

use crate::smollm2::pulled;
use crate::support::card::Panel;
use crate::support::checkpoints::whisper_cpp_file;
use crate::support::sound::*;
use crate::support::*;

fn serve_base(home: &Home, flags: &str) -> Server {
    Server::start(home, &format!("{} {flags}", pulled("openai/whisper-base")))
}

fn noise(seconds: usize, loudness: i16) -> Vec<i16> {
    letters(1, seconds * RATE).bytes().map(|letter| (i16::from(letter) - 110) * loudness).collect()
}

#[test]
fn every_format_gives_the_text_of_transformers_at_any_rate_and_channel_count() {
    let home = Home::new();
    let server = serve_base(&home, "");
    // Three samples and six channels for each.
    let surround = Vec::from_iter(sentence(3).into_iter().flat_map(|sample| [sample; 18]));
    let files = FILES.map(recording).into_iter().chain([wav(&surround, 3 * RATE, 6)]);
    for reply in at_once(files, |file| server.transcribe(&file, "model=whisper-1")) {
        assert_eq!(reply["text"], SAID);
    }
    let german = recording("german.opus");
    let heard = server.transcribe(&german, "response_format=verbose_json");
    assert_eq!(heard["language"], "german");
    assert_has(heard["text"].as_str().unwrap(), "Guten Morgen");
    assert_has(
        &server.send_form("/v1/audio/translations", &form(&german, "language=de-AT")).1,
        "Good morning",
    );
    let shouted = server.transcribe(
        &recording(FILES[0]),
        "prompt=please write everything in small letters. ok so&language=English",
    );
    assert_has(shouted["text"].as_str().unwrap(), "please call me");
    assert_eq!(home.uploads(), 0);
}

#[test]
fn a_long_recording_has_its_sentences_at_their_times_and_a_draft_changes_no_word() {
    let home = Home::new();
    let file = wav(&[vec![0; 70 * RATE], sentence(40), sentence(29)].concat(), RATE, 1);
    let drafting =
        format!("--speculate draft --draft-length 3 --draft {}", pulled("openai/whisper-tiny"));
    let [plain, drafted] = ["--speculate off", &drafting].map(|flags| {
        let server = serve_base(&home, flags);
        let reply = server.transcribe(&file, "response_format=verbose_json");
        assert_eq!(number(&server.latest_usage()["draft_tokens_accepted"]) > 3, flags == drafting);
        reply
    });
    assert_eq!(
        (&plain["text"], &plain["duration"]),
        (&json!(format!("{SAID} {SAID}")), &json!(139.0))
    );
    assert_eq!(drafted["text"], plain["text"]);
    for (segment, start) in items(&plain["segments"]).iter().zip([70.0, 110.0]) {
        let [from, to] = ["start", "end"].map(|key| segment[key].as_f64().unwrap() - start);
        assert!((-1.0..0.5).contains(&from) && (1.5..4.0).contains(&to), "{segment}");
    }
}

#[test]
fn silence_and_noise_have_no_text_and_what_is_no_sound_is_a_400() {
    let home = Home::new();
    let server = serve_base(&home, "");
    for quiet in [vec![], vec![0; 40 * RATE], noise(5, 1), noise(5, 100)] {
        let reply = server.transcribe(&wav(&quiet, RATE, 1), "response_format=verbose_json");
        assert_eq!((&reply["text"], &reply["segments"]), (&json!(""), &json!([])));
    }
    let speech = recording(FILES[0]);
    let long_prompt = format!("prompt={}", "word ".repeat(300));
    let cases: [(&[u8], _, _); 8] = [
        (b"", "", "it is empty"),
        (b"no sound at all", "stream=true", "cannot be read as WAV"),
        (&wav(&[1; 9], 1, 1), "", "samples a second"),
        (&speech, "language=klingon", "does not know `klingon`"),
        (&speech, "temperature=nan", "from 0 to 1"),
        (&speech, "response_format=xml", "verbose_json"),
        (&speech, "timestamp_granularities[]=word", "only `segment`"),
        (&speech, &long_prompt, "224 tokens"),
    ];
    for (file, fields, cause) in cases {
        let (status, answer) = server.send_form(TRANSCRIPTIONS, &form(file, fields));
        assert_eq!(status, 400, "{answer}");
        assert_has(&answer, cause);
    }
    assert_has(&server.refusal(TRANSCRIPTIONS, &json!({}), 400).to_string(), "multipart");
    assert_has(&server.refusal(CHAT, &ask("a"), 400).to_string(), "/v1/audio/transcriptions");
    assert_eq!(home.uploads(), 0);
}

#[test]
fn the_command_prints_text_or_subtitles_of_a_file_or_of_piped_input() {
    let home = Home::new();
    let model = pulled("openai/whisper-base");
    home.write("memo.m4a", recording("speech.m4a"));
    assert_eq!(home.run(&format!("transcribe {model} memo.m4a --threads 1")), format!("{SAID}\n"));
    let mut piped = home.command(&format!("transcribe {model} - --format SRT --threads 1"));
    let subtitles =
        piped.stdin(std::fs::File::open(home.path("memo.m4a")).unwrap()).output().unwrap().stdout;
    let lines = Vec::from_iter(str::from_utf8(&subtitles).unwrap().lines());
    assert_eq!([lines[0], &lines[1][..23], lines[2]], ["1", "00:00:00,000 --> 00:00:", SAID]);
    assert_has(&home.fail(&format!("transcribe {model} absent.wav")), "absent.wav");
}

#[test]
#[cfg(target_os = "linux")]
fn an_hour_takes_no_more_memory_than_ten_minutes() {
    let home = Home::new();
    let server = Server::start(&home, &home.converted("whisper"));
    let [short, long] = [10, 60].map(|minutes| {
        let reply = server.transcribe(&wav(&sentence(30).repeat(2 * minutes), RATE, 1), "");
        assert_eq!(reply["usage"]["seconds"], 60 * minutes);
        let pids = server.worker_pids().into_iter().chain([server.pid()]);
        pids.map(|pid| status_kib(pid, "VmHWM:").unwrap()).sum::<u64>()
    });
    // The fifty minutes more are 94 MiB as they are sent, and twice that when decoded.
    assert!(long < short + (6 << 10), "{short} KiB, then {long}");
}

#[test]
fn a_file_of_whisper_cpp_gives_what_its_conversion_gives() {
    let home = Home::new();
    let converted = home.converted("whisper");
    home.write("ggml/ggml-tiny.bin", whisper_cpp_file());
    let [expected, actual] = [&converted, "ggml/ggml-tiny.bin"].map(|model| {
        let reply = Server::start(&home, model)
            .transcribe(&recording(FILES[0]), "response_format=verbose_json");
        Vec::from_iter(
            items(&reply["segments"])
                .iter()
                .map(|segment| [segment["tokens"].clone(), segment["text"].clone()]),
        )
    });
    assert!(!expected.is_empty() && actual == expected, "{actual:?} is not {expected:?}");
    assert_eq!(home.json("show ggml:tiny")["architecture"], "whisper");
    home.write("cut.bin", &whisper_cpp_file()[..90_000]);
    assert_has(&home.fail("plan cut.bin"), "damaged");
}

#[test]
fn it_shares_a_card_with_a_chat_model_and_leaves_nothing_there() {
    let home = Home::with(&Tiny::thin()).with_cards(&[CARD_MIB]);
    let server =
        Server::start(&home, &format!("tiny.gguf {} --parallel 1", home.converted("whisper")));
    let name = server.get("/v1/models")["data"][1]["id"].clone();
    let card = home.card(0);
    assert_ne!(server.transcribe(&recording(FILES[0]), "model=whisper-1")["text"], "");
    let (status, answer) = server.send_form(TRANSCRIPTIONS, &form(b"", "model=tiny"));
    assert!(status == 400 && answer.contains("cannot transcribe"), "{answer}");

    let plan = home.json("plan whisper:f16 --parallel 1");
    let held = server.get("/kv")["models"][1]["devices"][0].clone();
    let parts = ["weights_bytes", "compute_bytes", "kv_bytes"];
    assert_eq!(parts.map(|part| &held[part]), parts.map(|part| &plan[part]));
    let before = card.get(Panel::AllocatedBytes);
    home.run(&format!("stop {}", name.as_str().unwrap()));
    assert_eq!(server.worker_pids().len(), 1);
    assert!(number(&plan["devices"][0]["total_bytes"]) < before);
    assert_has(
        &home.json("plan whisper:f16 --vram 1MB --gpu-memory-utilization 0.1")["warning"]
            .to_string(),
        "on the CPU",
    );
}

#[test]
fn a_client_that_leaves_stops_its_recording_and_an_upload_that_stalls_is_dropped() {
    let home = Home::new();
    let server =
        Server::start(&home, &format!("{} --client-timeout 0.5", home.converted("whisper")));
    let open = |length: usize, sent: &[u8]| {
        let mut socket = std::net::TcpStream::connect(&server.url["http://".len()..]).unwrap();
        let kind = "Content-Type: multipart/form-data; boundary=cut-here";
        write!(socket, "POST {TRANSCRIPTIONS} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{kind}\r\nContent-Length: {length}\r\n\r\n").unwrap();
        socket.write_all(sent).map(|()| socket).unwrap()
    };
    let long = form(&wav(&noise(1, 1000).repeat(1000), 1000, 1), "");
    let socket = open(long.len(), &long);
    wait_until("it is under way", || number(&server.ledger()["generated_tokens"]) > 0);
    drop(socket);
    wait_until("it has stopped", || server.ledger()["sequences"] == json!([]));
    assert_has(&server.text("/metrics"), "outcome=\"cancelled\"} 1");
    for (length, sent, status) in [(long.len(), &long[..9000], " 408 "), (3 << 30, &[], " 413 ")] {
        assert_has(&std::io::read_to_string(open(length, sent)).unwrap(), status);
    }
    assert_eq!(home.uploads(), 0);
}

#[test]
fn bench_speculation_has_a_row_for_a_transcription_and_for_each_case_of_t5() {
    let home = Home::new();
    home.write("a.wav", recording(FILES[0]));
    for (family, flags, cases) in [
        ("whisper", "--audio a.wav", &["transcription"][..]),
        ("t5", "--ctx-size 2000", &["open", "summary"]),
    ] {
        let model = home.converted(family);
        let flags = format!(
            "{flags} --draft {model} --speculate draft --draft-length 2 --repeat 1 --threads 1"
        );
        let report = home.json(&format!("bench speculation {model} {flags}"));
        let rows = items(&report["rows"]);
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["case"])), Vec::from_iter(cases));
        assert!(rows.iter().all(|row| number(&row["draft_tokens"]) > 0), "{report}");
    }
}
