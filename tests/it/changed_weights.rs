//! A model's file, or what its KV means, changes under the same name.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

fn two_models() -> Home {
    let home = Home::of(Family::Plain);
    fs::copy(home.path("tiny.gguf"), home.path("first.gguf")).unwrap();
    Tiny { seed: 8, ..Tiny::of(Family::Plain) }.write(&home.path("second.gguf"));
    home
}

#[test]
fn a_file_that_is_overwritten_while_it_is_served_is_loaded_again_and_poisons_nothing() {
    let home = two_models();
    let request = chat(&["", &letters(0, 600)], 8);
    let [first, second] =
        ["first.gguf", "second.gguf"].map(|file| cold(&Server::start(&home, file), &request));
    let server = home.serve_capped("tiny.gguf");
    for (file, expected) in
        [("second.gguf", &second), ("first.gguf", &first), ("second.gguf", &second)]
    {
        fs::copy(home.path(file), home.path("tiny.gguf")).unwrap();
        server.assert_equivalent(&server.post(CHAT, &request), expected);
        server.wait_until_saved();
    }
    assert_has(&server.stop(), "tiny.gguf has changed");
    let server = Server::start(&home, "first.gguf");
    let again = server.post(CHAT, &request);
    assert!(cached(&again) > 600);
    server.assert_equivalent(&again, &first);
}

#[test]
fn a_reply_under_way_fails_and_nothing_more_is_saved() {
    let home = two_models();
    let server = home.serve_capped("tiny.gguf");
    let stream = endless(&server, 0);
    let mut file = fs::File::options().write(true).open(home.path("tiny.gguf")).unwrap();
    std::io::Write::write_all(&mut file, &fs::read(home.path("second.gguf")).unwrap()).unwrap();
    let chunks: Vec<_> = stream.collect();
    assert_has(chunks.last().unwrap()["error"]["message"].as_str().unwrap(), "has changed");
    server.stop();
    let stored = home.json("cache list")[0]["tokens"].as_u64().unwrap_or(0);
    assert!(stored.is_multiple_of(256) && stored <= 40 + chunks.len() as u64, "{stored}");
}

#[test]
fn a_file_that_is_deleted_or_replaced_whole_goes_on_being_served() {
    let home = two_models();
    let server = home.serve("");
    let request = chat(&["", "hello"], 8);
    let expected = server.post(CHAT, &request);
    fs::rename(home.path("second.gguf"), home.path("tiny.gguf")).unwrap();
    assert_same_reply(&cold(&server, &request), &expected);
    assert!(!server.stop().contains("has changed"));
}

#[test]
fn quantised_kv_is_not_reused_with_its_rotation_turned_off() {
    let mut home = Home::of(Family::Plain);
    let runs = [
        ("q8_0", "0"),
        ("q8_0", "1"),
        ("q8_0", " +02x"),
        ("q8_0", "no"),
        ("f16", "0"),
        ("f16", "1"),
    ];
    let mut reused = Vec::new();
    for (kv_type, variable) in runs {
        home = home.set("LLAMA_ATTN_ROT_DISABLE", variable);
        let server = home.serve(&format!("--kv-type {kv_type}"));
        reused.push(cached(&server.post(CHAT, &chat(&["", &letters(0, 300)], 1))) > 0);
        server.stop();
    }
    assert_eq!(reused, [false, false, true, true, false, true]);
}

#[test]
fn a_file_that_is_only_touched_or_given_other_rights_fails_no_reply() {
    for flags in ["", "--cache-size 0"] {
        let home = two_models();
        let server = home.serve(flags);
        let mut stream = endless(&server, 0);
        let file = fs::File::open(home.path("tiny.gguf")).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        server.post(CHAT, &chat(&["", "a"], 2));
        file.set_permissions(fs::Permissions::from_mode(0o400)).unwrap();
        server.post(CHAT, &chat(&["", "b"], 2));
        assert!(stream.by_ref().take(50).all(|chunk| chunk["error"].is_null()));
        drop(stream);
        assert!(!server.stop().contains("has changed"));
    }
}
