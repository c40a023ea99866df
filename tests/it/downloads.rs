//! `pull`, `list` and `rm`, against a mock of the hub; and local files.

use std::fs;

use crate::support::hub::{COMMIT, Hub};
use crate::support::*;

fn gguf() -> Vec<u8> {
    fs::read(Home::with(&Tiny::reciting("Hello there.")).path("tiny.gguf")).unwrap()
}

fn installed(home: &Home) -> Vec<Value> {
    let all = home.json("list");
    items(&all)
        .iter()
        .filter(|model| model["status"] == "installed")
        .map(|model| model["name"].clone())
        .collect()
}

#[test]
fn a_model_is_fetched_once_into_the_shared_cache_and_can_be_removed() {
    let hub = Hub::with([
        ("m-Q4_0.gguf", gguf()),
        ("mmproj-m-Q4_0.gguf", vec![1]),
        ("m-Q8_0.gguf", vec![2]),
    ]);
    let home = hub.home();
    let file = home.path(&format!("hub/models--owner--repo/snapshots/{COMMIT}/m-Q4_0.gguf"));
    assert_eq!(home.run("pull owner/repo:Q4_0").trim(), file.to_str().unwrap());
    assert_eq!(hub.state().requests.len(), 3);

    assert_eq!(home.run("run Owner/Repo:q4_0 hi --threads 1"), "Hello there.\n");
    assert_eq!((installed(&home), hub.state().requests.len()), (vec![json!("owner/repo:q4_0")], 3));

    // Another home finds it in the shared cache, and does not delete what it did not fetch.
    let other = Home::new().set("HF_HUB_CACHE", home.path("hub").to_str().unwrap());
    other.run("pull owner/repo:Q4_0");
    other.run("rm owner/repo");
    assert!(file.exists());
    home.run("rm owner/repo");
    assert!(!file.exists() && installed(&home).is_empty());
}

#[test]
fn a_broken_download_resumes_and_a_corrupt_one_is_refused() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    let home = hub.home();
    hub.state().corrupts = true;
    assert_has(&home.fail("pull owner/repo"), "wrong checksum");

    hub.state().corrupts = false;
    hub.state().breaks_at = Some(5000);
    assert_has(&home.fail("pull owner/repo"), "cannot download m-Q4_0.gguf");
    assert!(installed(&home).is_empty());

    hub.state().breaks_at = None;
    assert_eq!(fs::read(home.run("pull owner/repo").trim()).unwrap(), gguf());
    assert_eq!(hub.state().requests.last().unwrap().1, 5000);
}

#[test]
fn a_gated_repository_needs_the_token() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    hub.state().token = Some("sesame".into());
    assert_has(&hub.home().fail("pull owner/repo"), "HF_TOKEN");
    assert_has(&hub.home().set("HF_TOKEN", "sesame").run("pull owner/repo"), "m-Q4_0.gguf");
}

#[test]
fn a_listing_cannot_write_outside_the_cache() {
    for name in ["../../m-Q4_0.gguf", "/m-Q4_0.gguf"] {
        assert_has(&Hub::with([(name, gguf())]).home().fail("pull owner/repo"), "unsafe file");
    }
}

#[test]
fn the_users_own_catalogue_adds_names_however_it_was_saved() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    let home = hub.home();
    home.write(
        "models.toml",
        "\u{feff}[[model]]\r\nname = \"Mine\"\r\nrepo = \"owner/repo\"\r\nquant = \"q4_0\"\r\n",
    );
    home.run("pull mine");
    assert_eq!(installed(&home), ["Mine"]);
    home.write("models.toml", "[[model]]\nname = \"mine\"\nrepository = \"owner/repo\"\n");
    assert_has(&home.fail("list"), "unknown field `repository`");
}

#[test]
fn a_split_file_is_used_in_place_by_the_name_of_any_part() {
    let home = Home::new();
    Tiny::reciting("Both halves.").write_split(&home.path(""), "m");
    assert_eq!(home.run("run m-00002-of-00002.gguf hi --threads 1"), "Both halves.\n");
    fs::remove_file(home.path("m-00002-of-00002.gguf")).unwrap();
    assert_has(&home.fail("run m-00001-of-00002.gguf hi"), "missing: m-00002-of-00002.gguf");
}

#[test]
fn a_truncated_or_malformed_file_is_a_one_line_error_that_names_it() {
    let (home, whole) = (Home::new(), gguf());
    for content in [&[][..], b"not a model", &whole[..100], &whole[..whole.len() - 100]] {
        home.write("bad.gguf", content);
        let error = home.fail("serve bad.gguf --port 0");
        assert_has(&error, "bad.gguf");
        assert_eq!(error.lines().count(), 1);
    }
}
