//! Whatever happens to the cache's folder, the answer is right, the log says why, and it heals.

use std::fs;

use crate::support::*;

fn request() -> Value {
    chat(&[&letters(1, 200), &letters(2, 200)], 4)
}

/// Answers on a new server and stops it. Returns the reply and the log.
fn answer(home: &Home) -> (Value, String) {
    let server = home.serve("");
    (server.post(CHAT, &request()), server.stop())
}

#[track_caller]
fn assert_healed(home: &Home, expected: &Value) {
    let (reply, log) = answer(home);
    assert!(prompt_tokens(&reply) - cached(&reply) <= 11 && !log.contains("WARN"), "{log}");
    assert_same_reply(&reply, expected);
}

#[test]
fn any_file_emptied_halved_or_flipped() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [Damage; 3] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.iter_mut().skip(700).step_by(97).for_each(|byte| *byte ^= 0x55),
    ];
    for family in [Family::Plain, Family::Hybrid] {
        let home = Home::of(family);
        let (expected, _) = answer(&home);
        let files = home.entries().into_iter().chain([home.path("cache/v1/index.sqlite")]);
        for (file, damage) in files.flat_map(|file| damages.map(|damage| (file.clone(), damage))) {
            home.run("cache clear");
            answer(&home);
            let mut bytes = fs::read(&file).unwrap();
            damage(&mut bytes);
            fs::write(&file, bytes).unwrap();

            let (reply, log) = answer(&home);
            assert_same_reply(&reply, &expected);
            // Damage to an entry that this request has no use for is left for `verify` to find.
            if !log.contains("corrupt") {
                assert!(prompt_tokens(&reply) - cached(&reply) <= 11);
                assert_has(&home.fail("cache verify"), "damaged");
            }
            assert_healed(&home, &expected);
            assert_has(&home.run("cache verify"), "faults: 0");
        }
    }
}

#[test]
fn a_folder_deleted_under_a_running_server() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    let expected = cold(&server, &request());
    fs::remove_dir_all(home.path("cache")).unwrap();
    assert_same_reply(&server.post(CHAT, &request()), &expected);
    server.stop();
    assert_healed(&home, &expected);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    std::os::unix::fs::symlink("/dev/full", home.path("cache/v1/incoming")).unwrap();
    let expected = cold(&server, &request());
    assert_same_reply(&server.post(CHAT, &request()), &expected);
    server.wait_for_log("No space left on device");
    server.stop();
    answer(&home);
    assert_healed(&home, &expected);
}

/// Permissions do not bind root, but nobody can open a folder for writing.
#[test]
fn a_cache_that_cannot_be_written_is_still_read() {
    let home = Home::of(Family::Plain);
    let (expected, _) = answer(&home);
    let lock = home.path("cache/v1/lock");
    fs::remove_file(&lock).and_then(|()| fs::create_dir(&lock)).unwrap();
    let (reply, log) = answer(&home);
    assert_same_reply(&reply, &expected);
    assert_eq!(cached(&reply), prompt_tokens(&reply) - 1);
    assert_has(&log, "cannot write the prompt cache");

    let nowhere = home.serve("--cache-dir tiny.gguf/cache");
    assert_same_reply(&nowhere.post(CHAT, &request()), &expected);
    assert_has(&nowhere.log(), "cannot write the prompt cache");
}

#[test]
fn kill_9_in_the_middle_of_writing() {
    let home = Home::of(Family::Window);
    let long = chat(&["", &letters(0, 4000)], 2);
    for _ in 0..4 {
        let server = home.serve("");
        let before = home.entries().len();
        let _stream = server.stream(CHAT, &long);
        wait_until("it writes", || {
            home.path("cache/v1/incoming").exists() || home.entries().len() > before + 1
        });
    }
    home.write("cache/v1/incoming", "half an entry");
    let server = home.serve("");
    assert_same_reply(&server.post(CHAT, &long), &cold(&server, &long));
    server.stop();
    assert_has(&home.run("cache verify"), "faults: 0");
    assert!(!home.path("cache/v1/incoming").exists());
}

#[test]
fn a_request_finished_three_seconds_before_kill_9_is_cached() {
    let home = Home::of(Family::Hybrid);
    let server = home.serve("");
    let expected = server.post(CHAT, &request());
    std::thread::sleep(std::time::Duration::from_secs(3));
    drop(server);
    assert_healed(&home, &expected);
}
