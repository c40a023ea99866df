//! `pull`, `list` and `rm`, against a mock of the hub; and local files.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::support::hub::{COMMIT, Hub};
use crate::support::*;

fn gguf() -> Vec<u8> {
    Tiny::reciting("Hello there.").bytes()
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
    assert_eq!(hub.state().requests.len(), 4);

    assert_eq!(home.run("run Owner/Repo:q4_0 hi --threads 1"), "Hello there.\n");
    assert_eq!((installed(&home), hub.state().requests.len()), (vec![json!("owner/repo:q4_0")], 4));

    // Another home finds it in the shared cache, and does not delete what it did not fetch.
    let other = Home::new().set("HF_HUB_CACHE", home.path("hub").to_str().unwrap());
    other.run("pull owner/repo:Q4_0");
    other.run("rm owner/repo");
    hub.state().throttled = 6;
    other.set("HF_ENDPOINT", &hub.url).set("HF_HUB_OFFLINE", "0").run("pull owner/repo:Q4_0");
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
    assert_has(&hub.home().fail("pull owner/repo"), "it is gated: accept its terms");
    assert_has(
        &hub.home().set("HF_TOKEN", "old").fail("pull owner/repo"),
        "in HF_TOKEN is not valid",
    );
    let saved = hub.home().set("HF_TOKEN_PATH", "~/secret");
    saved.write("secret", "\u{feff}sesame\r\n");
    saved.run("pull owner/repo");
    assert_has(&hub.home().set("HF_TOKEN", "sesame").run("pull owner/repo"), "m-Q4_0.gguf");
}

#[test]
fn a_stale_token_and_a_rate_limit_do_not_stop_a_pull() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    hub.state().throttled = 2;
    assert_has(&hub.home().set("HF_TOKEN", "old").run("pull owner/repo"), "m-Q4_0.gguf");
    hub.state().throttled = 6;
    assert_has(&hub.home().fail("pull owner/repo"), "limits the rate");
}

#[test]
fn a_disk_that_is_too_small_is_named_before_the_download() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    hub.state().size = Some(1 << 60);
    assert_has(&hub.home().fail("pull owner/repo"), "needs 1.0 EiB of disk space");
    assert_eq!(hub.state().requests.len(), 2);
}

#[test]
fn a_socks_proxy_carries_the_download() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("socks5h://{}", proxy.local_addr().unwrap());
    let home = hub
        .home()
        .set("all_proxy", &address)
        .set("no_proxy", "none")
        .set("http_proxy", "")
        .set("HTTP_PROXY", "");
    let target = hub.url.replace("http://", "");
    let carrier = std::thread::spawn(move || {
        for mut client in proxy.incoming().take(3).map(Result::unwrap) {
            for answer in [&[5, 0][..], &[5, 0, 0, 1, 127, 0, 0, 1, 0, 0]] {
                assert!(client.read(&mut [0; 512]).unwrap() > 0);
                client.write_all(answer).unwrap();
            }
            let mut hub = TcpStream::connect(&target).unwrap();
            let mut from = client.try_clone().unwrap();
            let mut to = hub.try_clone().unwrap();
            std::thread::spawn(move || io::copy(&mut from, &mut to));
            io::copy(&mut hub, &mut client).unwrap();
        }
    });
    home.run("pull owner/repo");
    wait_until("the proxy has carried every request", || carrier.is_finished());
    assert_has(&home.fail("pull owner/other"), "through the proxy 127.0.0.1");
}

#[test]
fn pull_follows_the_repository_and_fetches_only_what_has_changed() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    let home = hub.home();
    let first = home.run("pull owner/repo");
    hub.state().commit = Some("1".repeat(40));
    hub.state().files.insert("Q4_0.gguf".into(), b"another model".into());
    assert_eq!(home.run("pull owner/repo"), first.replace(COMMIT, &"1".repeat(40)));
    assert_eq!(hub.state().requests.len(), 5);

    hub.state().commit = Some("2".repeat(40));
    hub.state().files.insert("m-Q4_0.gguf".into(), Tiny::reciting("News.").bytes());
    assert_eq!(home.run("run owner/repo hi --threads 1"), "Hello there.\n");
    home.run("pull owner/repo");
    assert_eq!(home.run("run owner/repo hi --threads 1"), "News.\n");
    assert_eq!(fs::read_dir(home.path("hub/models--owner--repo/blobs")).unwrap().count(), 1);
    hub.state().throttled = 6;
    assert_ne!(home.run("pull owner/repo"), first);
}

#[test]
fn a_bare_name_keeps_its_meaning_when_another_quant_is_pulled() {
    let hub =
        Hub::with([("m-Q8_0.gguf", gguf()), ("m-Q4_K_M.gguf", Tiny::reciting("Other.").bytes())]);
    let home = hub.home();
    let first = home.run("pull owner/repo:q8_0");
    home.run("pull owner/repo:q4_k_m");
    assert_eq!(home.run("pull owner/repo"), first);
    assert_eq!(home.run("run owner/repo hi --threads 1"), "Hello there.\n");
}

#[test]
fn an_address_or_a_revision_names_a_model() {
    let hub = Hub::with([
        ("x_q4_0-it.gguf", gguf()),
        ("MTP/x-Q4_0.gguf", vec![1]),
        ("new/x_q4_0-it.gguf", vec![2]),
    ]);
    assert_has(&hub.home().run("pull hf.co/owner/repo/new/x_q4_0-it.gguf"), "new/x_q4_0");
    hub.state().commit = Some("1".repeat(40));
    let page = "https://huggingface.co/owner/repo/blob/main/x_q4_0-it.gguf";
    for (name, commit) in
        [("hf.co/owner/repo:Q4_0", "1111"), (page, "1111"), ("owner/repo@old", COMMIT)]
    {
        let file = hub.home().run(&format!("pull {name}"));
        assert!(
            file.contains(&format!("snapshots/{commit}")) && file.ends_with("x_q4_0-it.gguf\n"),
            "{file}"
        );
    }
}

#[test]
fn rm_leaves_no_link_or_ref_that_leads_nowhere() {
    let hub = Hub::with([("m-Q4_0.gguf", gguf())]);
    hub.state().commit = Some("1".repeat(40));
    let home = hub.home();
    let repo = home.path("hub/models--owner--repo");
    let ours = home.run("pull owner/repo");
    let theirs = repo.join("snapshots").join("2".repeat(40)).join("m-Q4_0.gguf");
    fs::create_dir(theirs.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(fs::read_link(ours.trim()).unwrap(), &theirs).unwrap();
    home.run("rm owner/repo");
    assert!(theirs.exists() && !repo.join("refs/main").exists());

    fs::remove_dir_all(theirs.parent().unwrap()).unwrap();
    home.run("pull owner/repo owner/repo@old");
    home.run("rm owner/repo@old");
    assert_eq!(home.run("run owner/repo hi --threads 1"), "Hello there.\n");
    home.run("rm owner/repo");
    assert!(!repo.exists());
}

#[test]
fn a_plan_fetches_only_headers_and_is_that_of_the_whole_model() {
    let source = Home::new();
    Tiny { width: 512, feed_forward: 1024, ..Tiny::of(Family::Plain) }
        .write_split(&source.path(""), "m");
    let parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let hub = Hub::with(parts.map(|part| (part, fs::read(source.path(part)).unwrap())));
    let home = hub.home();
    let plan = "plan owner/repo --vram 8GB --ram-budget 1GB";
    let early = home.json(plan);
    assert!(hub.state().sent_bytes < 600_000 && !home.path("hub").exists());
    home.run("pull owner/repo");
    assert_eq!(early, home.json(plan));
    assert_has(&home.fail("plan owner/repo --vram 12"), "give a unit, such as 12GB");
    assert_has(&home.fail("plan smollm-135m"), "did you mean smollm2-135m");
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
    assert_has(&home.fail("list"), "line 3: unknown field `repository`");
    assert_has(&home.run("doctor"), "models.toml: line 3");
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
    let home = Home::new();
    let whole = gguf();
    for content in [&[][..], b"not a model", &whole[..100], &whole[..whole.len() - 100]] {
        home.write("bad.gguf", content);
        let error = home.fail("serve bad.gguf --port 0");
        assert_has(&error, "bad.gguf");
        assert_eq!(error.lines().count(), 1);
    }
}

#[test]
fn of_dynamic_quants_the_one_of_four_bits_is_pulled_though_the_listing_breaks() {
    let hub = Hub::with([
        ("m-UD-Q2_K_XL.gguf", vec![1]),
        ("m-UD-Q4_K_XL.gguf", gguf()),
        ("m-UD-Q8_K_XL.gguf", vec![2]),
    ]);
    hub.state().dropped_listings = 2;
    assert_has(&hub.home().run("pull owner/repo"), "m-UD-Q4_K_XL.gguf");
}
