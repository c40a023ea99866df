//! KV that another build has stored is used only if this one would compute the same.

use rusqlite::Connection;

use crate::support::*;

const KEPT: &str = "the stored KV is kept";
const RETIRED: &str = "will be computed anew";

fn request() -> Value {
    chat(&["", &letters(0, 600)], 8)
}

/// Returns the reply, and the log.
fn ask_once(home: &Home, flags: &str) -> (Value, String) {
    let server = home.serve(flags);
    (server.post(CHAT, &request()), server.stop())
}

/// The index then knows the weights by the hash that they had, and no other file or program.
fn pass_for_an_upgrade(home: &Home, weights: &[u8]) {
    let hash_of = |bytes: &[u8]| {
        let mut key = [0; 16];
        let mut hasher = blake3::Hasher::new();
        hasher.update(&32u64.to_le_bytes()).update(blake3::hash(bytes).as_bytes());
        hasher.finalize_xof().fill(&mut key);
        key
    };
    let now = hash_of(&std::fs::read(home.path("tiny.gguf")).unwrap());
    let index = Connection::open(home.path("cache/v1/index.sqlite")).unwrap();
    index.execute("DELETE FROM weights WHERE hash != ?1", [now]).unwrap();
    let changed = index.execute("UPDATE weights SET hash = ?1", [hash_of(weights)]).unwrap();
    assert_eq!(changed, 1);
}

#[test]
fn stored_kv_is_checked_once_and_kept_on_another_device_and_with_other_kernels() {
    let families = Family::MEMORIES.map(|family| (family, ""));
    for (family, flags) in families.into_iter().chain([(Family::Plain, "--kv-tier base")]) {
        let home = Home::of(family);
        assert!(!ask_once(&home, flags).1.contains("stored KV"));
        pass_for_an_upgrade(&home, &Tiny::of(family).bytes());
        let home = home.with_cards(&[CARD_MIB]).set("LONGWICK_CPU_KERNELS", "ggml");
        for is_first in [true, false] {
            let (reply, log) = ask_once(&home, flags);
            assert!(cached(&reply) > 600 && log.contains(KEPT) == is_first, "{family:?}: {log}");
        }
    }
}

#[test]
fn stored_kv_of_another_rope_or_with_another_shape_is_computed_anew() {
    let changed_rope = |family| Tiny { rope_base: 1e5, ..Tiny::of(family) };
    for (family, upgraded, flags) in [
        (Family::Plain, changed_rope(Family::Plain), ""),
        (Family::Window, changed_rope(Family::Window), ""),
        (Family::Delta, changed_rope(Family::Delta), ""),
        (Family::Plain, changed_rope(Family::Plain), "--kv-tier base"),
        (Family::Plain, Tiny { layers: 7, ..Tiny::of(Family::Plain) }, ""),
    ] {
        let home = Home::of(family);
        ask_once(&home, flags);
        upgraded.write(&home.path("tiny.gguf"));
        let (expected, _) = ask_once(&home, "--cache-size 0");
        // This one only hashes the new file.
        home.serve(flags).stop();
        pass_for_an_upgrade(&home, &Tiny::of(family).bytes());

        let (reply, log) = ask_once(&home, flags);
        assert!(cached(&reply) == 0 && log.contains(RETIRED), "{family:?} {flags}: {log}");
        assert_same_reply(&reply, &expected);
        let (reply, log) = ask_once(&home, flags);
        assert!(cached(&reply) > 600 && !log.contains("stored KV"), "{log}");
    }
}
